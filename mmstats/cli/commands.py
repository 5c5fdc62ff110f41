"""The command line: ``mmstats fit`` and ``mmstats predict``."""

import argparse
import errno
import os
import re
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NoReturn

import pandas as pd
import pyarrow as pa

from mmstats._version import __version__
from mmstats.api import fit
from mmstats.checks import is_between
from mmstats.cli.datafiles.output import check_format, write_table
from mmstats.cli.datafiles.sheet import Format
from mmstats.cli.datafiles.tables import read_for_evaluation, read_for_fit, read_for_model
from mmstats.display.characters import printable
from mmstats.display.numbers import count_of
from mmstats.encoding import KMeans
from mmstats.encoding.search import Search
from mmstats.errors import DataError, MMStatsError, MMStatsWarning, OptionError
from mmstats.files import check_writable, explain
from mmstats.formula.lexer import spelt
from mmstats.options import COLUMN_ROLES, KEYWORDS, Keyword
from mmstats.report.writing import check_report, report
from mmstats.results.loading import load

_ALARMED = 3
_MODEL = "a file from 'mmstats fit --save' or result.save"
_FLAGS = {name: keyword for name, keyword in KEYWORDS.items() if keyword.metavar is not None}
# The library's advice is in Python's terms, such as unseen='pooled' or Control(restarts=20).
_KEYWORD = re.compile(rf"""(?<![\w(-])({"|".join(_FLAGS)}|groups|unseen)=(?:['"]([\w()]+)['"]|(False))?""")
_CONTROL = re.compile(r"(?:control=)?(?:mmstats\.)?Control\((\w+=[^(),]+)\)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, 1 for an error, 2 for a mistake in the arguments, or 3 for an
    alarm that was to fail."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", MMStatsWarning)
            notes = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (MMStatsError, MemoryError) as error:
        _tell("error", str(error) or "There is not enough memory.")
        return 1
    except OSError as error:
        # Closing drops what could not be written, on which Python's own flush at exit would fail again.
        if error.errno in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            with suppress(OSError):
                sys.stdout.close()
        if isinstance(error, BrokenPipeError):
            # The reader has left, as `head` does.
            return 141
        _tell("error", explain(error))
        return 1
    for note in notes:
        _tell("note", note)
    for text in dict.fromkeys(str(warning.message) for warning in caught):
        _tell("warning", text)
    return arguments.status


def _tell(kind: str, message: str) -> None:
    message = _with_flags(message).replace("first at index", "first at line")
    print(f"mmstats: {kind}: " + "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _with_flags(text: str) -> str:
    def spelled(match: re.Match[str]) -> str:
        return f"{_flag(match[1])} {'none' if match[3] else match[2] or ''}".strip()

    text = _KEYWORD.sub(spelled, _CONTROL.sub(r"--control \1", text))
    return text.replace("--shrink none", "--no-shrink")


def _fit(arguments: argparse.Namespace) -> list[str]:
    _check_outputs({"report": arguments.report, "model file": arguments.save}, [arguments.file])
    if arguments.report:
        check_report(arguments.report)
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    if "control" in options:
        options["control"] = dict(options["control"])
    groups, candidates = arguments.groups or [], list(filter(None, arguments.search or ()))
    searched = list(map(spelt, candidates)) or ["."] * bool(arguments.search)
    table = read_for_fit(
        arguments.file,
        _format(arguments),
        " + ".join([arguments.formula, *filter(None, [arguments.gating]), *searched]),
        codes=[*groups, *filter(None, [arguments.clusters])],
        numbers=[options[name] for name in COLUMN_ROLES if name in options and name != "clusters"],
    )
    if arguments.kmeans is not None:
        options["groups"] = KMeans(arguments.kmeans)
    elif arguments.search:
        options["groups"] = Search(candidates or None)
    elif groups:
        options["groups"] = groups if len(groups) > 1 else groups[0]
    # The file's text would otherwise stay in memory throughout the fit.
    data, notes = table.data, list(table.notes)
    del table
    pa.default_memory_pool().release_unused()
    result = fit(arguments.formula, data, namespace={}, **options)
    if arguments.save:
        result.save(arguments.save)
    if arguments.report:
        report(result, arguments.report, validation=not arguments.no_validation)
    _show(result.summary())
    return notes


def _predict(arguments: argparse.Namespace) -> list[str]:
    output = None if arguments.output == "-" else arguments.output
    _check_outputs({"output file": output}, [arguments.file, arguments.model])
    check_format(output or "")
    result = load(arguments.model)
    table = read_for_model(
        arguments.file, _format(arguments), result.record.scoring, arguments.interval is not None
    )
    name = arguments.column
    added = pd.DataFrame({name: result.predict(table.data, arguments.unseen)})
    if arguments.interval is not None:
        ends = result.get_prediction(table.data, arguments.unseen).conf_int(1 - arguments.interval)
        added[[f"{name}_low", f"{name}_high"]] = ends
    if taken := added.columns.intersection(table.cells.columns.str.strip()).tolist():
        raise DataError(f"The data already have a column {taken[0]!r}. Choose another name with --column.")
    write_table(table, added, output)
    lacking = added.index[added[name].isna()]
    if lacking.empty:
        return list(table.notes)
    where = f"the first at {lacking.name} {lacking[0]:,}"
    return [
        *table.notes,
        f"No prediction for {count_of(len(lacking), 'row')}, {where}: a value is missing or unseen.",
    ]


def _evaluate(arguments: argparse.Namespace) -> list[str]:
    _check_outputs({"report": arguments.report}, [arguments.file, arguments.model])
    if arguments.report:
        check_report(arguments.report)
    result = load(arguments.model)
    table = read_for_evaluation(arguments.file, _format(arguments), result.record.scoring, arguments.by)
    found = result.evaluate(table.data, arguments.by)
    if arguments.report:
        report(found, arguments.report)
    _show(found.summary())
    arguments.status = _ALARMED * bool(arguments.fail_on_alarm and found.alarms)
    return list(table.notes)


def _sql(arguments: argparse.Namespace) -> list[str]:
    print(
        load(arguments.model).to_sql(arguments.table, arguments.dialect, arguments.column, arguments.unseen)
    )
    return []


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
    return Format(**{name: value for name, value in vars(arguments).items() if name in names})


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"mmstats: error: {printable(message)}. See '{self.prog} --help'.\n")


def _value(text: str) -> Any:
    """A word or a number as `fit` takes it."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"none": False, "false": False, "true": True}.get(text.lower(), text)


def _pair(text: str) -> tuple[str, Any]:
    # A term may hold an equals sign of its own, as bs(x, df=4) does.
    name, _, value = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"give a name, an equals sign and a value, not {text!r}")
    return name, _value(value)


def _delimiter(text: str) -> str:
    text = "\t" if text in ("tab", r"\t") else text
    if len(text) != 1 or text in '"\r\n':
        raise argparse.ArgumentTypeError("give one character, such as ';', or the word tab")
    return text


def _level(text: str) -> float:
    if not is_between(level := _value(text), 0, 1):
        raise argparse.ArgumentTypeError("give a level between 0 and 1, such as 0.95")
    return level


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mmstats", description="Find which segments need their own models.")
    parser.add_argument("--version", action="version", version=f"mmstats {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose, run, add_arguments in (
        ("fit", "fit a model and print its summary", _fit, _add_fit),
        ("predict", "write every row of a file with its prediction", _predict, _add_predict),
        ("evaluate", "check a saved model on the rows of a file", _evaluate, _add_evaluate),
        ("sql", "print a saved model as one SELECT", _sql, _add_sql),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        command.set_defaults(run=run, status=0)
        add_arguments(command)
        if name == "sql":
            continue
        command.add_argument(
            "file", metavar="FILE", help="CSV, Excel, Parquet, Stata, SAS or SPSS; - is standard input"
        )
        add = command.add_argument_group("reading the file").add_argument
        add(
            "--delimiter",
            type=_delimiter,
            help="by default the one of , ; tab | space that shows the columns",
        )
        add("--decimal", choices=[".", ","], metavar="MARK", help=". or , where the numbers do not show it")
        add("--dates", choices=["day-first", "month-first"], help="where the dates do not show their order")
        add("--sheet", metavar="NAME", help="by default the workbook's sheet that has the columns")
        add("--encoding", default=Format.encoding, help="by default UTF-8")
        add(
            "--missing",
            action="append",
            default=[],
            metavar="VALUE",
            help="a cell that means missing; repeatable",
        )
        if name == "fit":
            add(
                "--text", action="append", default=[], metavar="COLUMN", help="a column of labels; repeatable"
            )
    return parser


def _add_fit(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("formula", metavar="FORMULA", help="such as 'bad ~ age + log(amount)'")
    segments = command.add_mutually_exclusive_group().add_argument
    segments("--groups", action="append", metavar="COLUMN", help="the segments; repeat it to cross columns")
    segments(
        "--search",
        action="append",
        nargs="?",
        metavar="COLUMN",
        help="search for the segments: among all columns, or repeat it to name them",
    )
    segments("--kmeans", type=int, metavar="K", help="segment the rows by k-means")
    for name, keyword in _FLAGS.items():
        flag = _flag(f"no_{name}" if keyword.type is bool else name)
        (segments if name == "components" else add)(flag, dest=name, **_parsing(keyword))
    add("--report", metavar="PATH", help="write a report: .html, .md or .tex")
    add("--no-validation", action="store_true", help="leave the cross-validation out of the report")
    add("--save", metavar="PATH", help="save the model as JSON")


def _parsing(keyword: Keyword) -> dict[str, Any]:
    """How argparse is to read and describe a keyword of `fit`. Its type decides."""
    text = _with_flags(keyword.help.replace("`", "")).replace("False", "none").replace("%", "%%")
    text = text.replace(" or an array", "").replace(", or a statsmodels family", "")
    if keyword.type is bool:
        return {"action": "store_false", "help": text}
    if "=" in str(keyword.metavar) or keyword.metavar == "TERM":
        read: Any = _pair if "=" in str(keyword.metavar) else str
        return {"action": "append", "type": read, "metavar": keyword.metavar, "help": f"{text} Repeatable."}
    read = {int: int, int | None: int, float: float, str: str, str | None: str}.get(keyword.type, _value)
    default = "" if keyword.default is None else f" Default: {keyword.default}."
    return {"type": read, "metavar": keyword.metavar, "help": text + default}


def _add_predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("-o", "--output", metavar="PATH", help=".csv, .csv.gz or .parquet; by default standard output")
    add("--column", default="prediction", metavar="NAME", help="the new column's name (default prediction)")
    add("--interval", type=_level, metavar="LEVEL", help="also write limits for the mean, such as at 0.95")
    add(
        "--unseen",
        choices=["error", "pooled", "nan"],
        default="error",
        help="for a group or level that is new",
    )


def _add_evaluate(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--by", metavar="COLUMN", help="show the trend over this column, such as a quarter")
    add("--report", metavar="PATH", help="write a monitoring report: .html, .md or .tex")
    add("--fail-on-alarm", action="store_true", help=f"exit with the status {_ALARMED} if there is an alarm")


def _add_sql(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help=_MODEL)
    add("--table", default="data", metavar="NAME", help="the table to score (default data)")
    add(
        "--dialect",
        default="duckdb",
        metavar="NAME",
        help="duckdb (the default), postgres, sqlite, snowflake, bigquery, ...",
    )
    add("--column", default="prediction", metavar="NAME", help="the new column's name (default prediction)")
    add(
        "--unseen",
        choices=["nan", "pooled"],
        default="nan",
        help="a new group or level gives NULL (nan), or is pooled",
    )
