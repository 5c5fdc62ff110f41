"""What each command does. It returns its notes."""

import argparse
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace

import pandas as pd
import pyarrow as pa

from mmstats.api import fit
from mmstats.cli.datafiles.output import check_format, write_tables
from mmstats.cli.datafiles.sheet import Format
from mmstats.cli.datafiles.tables import DataFile, read_for_evaluation, read_for_fit, read_for_model
from mmstats.cli.parser import ALARMED, FLAGS
from mmstats.display.numbers import count_of
from mmstats.encoding import KMeans
from mmstats.encoding.search import Search
from mmstats.errors import DataError, OptionError
from mmstats.files import check_writable
from mmstats.formula.lexer import spelt
from mmstats.keywords import COLUMN_ROLES
from mmstats.records.training import development_of
from mmstats.reporting.writing import check_report, report
from mmstats.results.loading import AnyResult, load


def _fit(arguments: argparse.Namespace) -> list[str]:
    _check_outputs({"report": arguments.report, "model file": arguments.save}, [arguments.file])
    if arguments.report:
        check_report(arguments.report)
    options = {name: value for name in FLAGS if (value := getattr(arguments, name)) is not None}
    if "control" in options:
        options["control"] = dict(options["control"])
    groups, candidates = arguments.groups or [], list(filter(None, arguments.search or ()))
    searched = list(map(spelt, candidates)) or ["."] * bool(arguments.search)
    data, notes = _without_text(
        read_for_fit(
            arguments.file,
            _format(arguments),
            " + ".join([arguments.formula, *filter(None, [arguments.gating]), *searched]),
            codes=[*groups, *filter(None, [arguments.clusters])],
            numbers=[options[name] for name in COLUMN_ROLES if name in options and name != "clusters"],
        )
    )
    if arguments.kmeans is not None:
        options["groups"] = KMeans(arguments.kmeans)
    elif arguments.search:
        options["groups"] = Search(candidates or None)
    elif groups:
        options["groups"] = groups if len(groups) > 1 else groups[0]
    result = fit(arguments.formula, data, namespace={}, **options)
    summary = result.summary()
    if arguments.save and not arguments.report and result.training and (sample := result.training.sample):
        # Saving scores the rows afresh, and takes as much memory as the design matrix, which can go first.
        kind, record = type(result), result.complete()
        del result
        result = kind(replace(record, development=development_of(record.scoring, sample)))
    if arguments.save:
        result.save(arguments.save)
    if arguments.report:
        report(result, arguments.report, validation=not arguments.no_validation)
    _show(summary)
    return notes


def _predict(arguments: argparse.Namespace) -> list[str]:
    output = None if arguments.output == "-" else arguments.output
    _check_outputs({"output file": output}, [arguments.file, arguments.model])
    check_format(output or "")
    result = load(arguments.model)
    notes: list[str] = []
    lacking, first = 0, ""

    def scored(table: DataFile) -> DataFile:
        nonlocal lacking, first
        added = _predictions(result, table, arguments)
        lines = added.index[added[arguments.column].isna()]
        lacking, first = lacking + len(lines), first or "".join(f"{lines.name} {at:,}" for at in lines[:1])
        notes[:] = table.notes
        return replace(table, cells=pd.concat([table.cells, added], axis=1))

    tables = read_for_model(
        arguments.file, _format(arguments), result.record.scoring, arguments.interval is not None
    )
    write_tables(map(scored, tables), output)
    if lacking:
        notes.append(
            f"No prediction for {count_of(lacking, 'row')}, the first at {first}: a value is missing or "
            "unseen."
        )
    return notes


def _predictions(result: AnyResult, table: DataFile, arguments: argparse.Namespace) -> pd.DataFrame:
    name, lines = arguments.column, table.data.index
    try:
        added = pd.DataFrame({name: result.predict(table.data, arguments.unseen)})
        if arguments.interval is not None:
            ends = result.get_prediction(table.data, arguments.unseen).conf_int(1 - arguments.interval)
            added[[f"{name}_low", f"{name}_high"]] = ends
    except DataError as error:
        if len(lines) and re.search(r"\d rows?\b", str(error)):
            raise DataError(f"{error} The file was checked as far as {lines.name} {lines[-1]:,}.") from error
        raise
    if taken := added.columns.intersection(table.cells.columns.str.strip()).tolist():
        raise DataError(f"The data already have a column {taken[0]!r}. Choose another name with --column.")
    return added


def _evaluate(arguments: argparse.Namespace) -> list[str]:
    _check_outputs({"report": arguments.report}, [arguments.file, arguments.model])
    if arguments.report:
        check_report(arguments.report)
    result = load(arguments.model)
    data, notes = _without_text(
        read_for_evaluation(arguments.file, _format(arguments), result.record.scoring, arguments.by)
    )
    found = result.evaluate(data, arguments.by)
    if arguments.report:
        report(found, arguments.report)
    _show(found.summary())
    arguments.status = ALARMED * bool(arguments.fail_on_alarm and found.alarms)
    return notes


def _sql(arguments: argparse.Namespace) -> list[str]:
    print(
        load(arguments.model).to_sql(arguments.table, arguments.dialect, arguments.column, arguments.unseen)
    )
    return []


def _without_text(table: DataFile) -> tuple[pd.DataFrame, list[str]]:
    """The data and the notes. The file's text would otherwise stay in memory throughout the work."""
    data, notes = table.data, list(table.notes)
    del table
    pa.default_memory_pool().release_unused()
    return data, notes


def _show(summary: object) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(str(summary).encode(encoding, "backslashreplace").decode(encoding))


def _check_outputs(outputs: Mapping[str, str | None], inputs: Sequence[str]) -> None:
    used = [os.path.realpath(path) for path in inputs if path != "-"]
    for what, path in outputs.items():
        if path is not None:
            target = check_writable(path, what)
            if str(target) in used or any(
                target.exists() and os.path.exists(p) and target.samefile(p) for p in used
            ):
                raise OptionError(
                    f"The {what} {path!r} would replace a file that this command uses. Choose another."
                )
            used.append(str(target))


def _format(arguments: argparse.Namespace) -> Format:
    names = {field.name for field in fields(Format)}
    return Format(
        **{name: value for name, value in vars(arguments).items() if name in names and value is not None}
    )


COMMANDS = {"fit": _fit, "predict": _predict, "evaluate": _evaluate, "sql": _sql}
