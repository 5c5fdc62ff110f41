"""Fit again: with a changed call, or plainly, with all that the response chose frozen.

The design of a fit's final model: its kept terms as they were learned, and its segments as a factor.
"""

import math
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.api import fit
from mmstats.arrays import Ints
from mmstats.data.expressions import read_labels
from mmstats.data.frames import as_frame, is_array, is_dask_frame
from mmstats.data.rows import ColumnType, FrameRows
from mmstats.design.design import Design
from mmstats.design.groupings import Grouping, numbered_clusters
from mmstats.design.layout import Layout
from mmstats.design.sample import Sample
from mmstats.engine.basis import Span
from mmstats.errors import (
    MAX_DUMMIES,
    DataError,
    MMStatsWarning,
    OptionError,
    UnavailableError,
    check_columns,
)
from mmstats.fitting.problem import term_key
from mmstats.fitting.stages import fit_rows, memory_rows
from mmstats.fitting.update import updated
from mmstats.formula.contrasts import LevelCoding
from mmstats.formula.expansion import expand, parse
from mmstats.formula.lexer import Source
from mmstats.formula.names import Scope
from mmstats.options import LIMITS, Options
from mmstats.records.record import Record
from mmstats.records.several import MultilevelRecord
from mmstats.records.shared_rows import seem_shared
from mmstats.records.training import needs_rows
from mmstats.results.base import Result
from mmstats.tables.coefficients import relevance_table
from mmstats.terms.base import Factor, subject
from mmstats.terms.bins import Binning


def frozen_design(
    design: Design, kept: Collection[str], models: Ints, sets: Ints, varying: Collection[str]
) -> Design:
    """One model of the terms ``kept``. If the groups have several ``models``, each has its intercept; and
    each of their slope ``sets`` has its own coefficients of the ``varying`` terms."""
    chosen = {t for t, term in enumerate(design.spans) if term.name in kept or term.name == "Intercept"}
    layout = design.layout.subset(sorted(chosen.union(*(design.spans[t].parents for t in chosen))))
    types = dict(design.types)
    if design.grouping is not None and models.any():
        segment = _segments(design.grouping, models, "segment")
        slopes = segment if len(set(sets)) == len(set(models)) else _segments(design.grouping, sets, "slopes")
        own = [t for t, term in enumerate(layout.spans) if term.name in varying and term.name != "Intercept"]
        for term, factor in [(0, segment)] * ("Intercept" in layout.columns) + [(t, slopes) for t in own]:
            layout = _crossed(layout, term, factor)
        types.setdefault(segment.expression.columns[0], ColumnType("label"))
    coded = {code: factor for code, factor in design.coded.items() if factor.expression.name in kept}
    names = [term.name for term in layout.spans if term.name != "Intercept"] + [
        each.expression.name for each in coded.values()
    ]
    names = (
        ["0"] * ("Intercept" not in layout.columns)
        + names
        + [f"offset({each.name})" for each in design.offsets]
    )
    found = replace(
        design,
        formula=f"{design.response} ~ {' + '.join(names or '1')}",
        layout=layout,
        coded=coded,
        grouping=None,
        response_means=None,
    )
    read = {name for each in (*design.outcome.parts, *found.expressions) for name in each.columns}
    return replace(found, types={name: kind for name, kind in types.items() if name in read})


def _segments(grouping: Grouping, members: Ints, title: str) -> Factor:
    if (rule := grouping.rule) is not None and rule.binning is not None:
        expression, binning = rule.expression, rule.binning.merged(members[list(rule.binning.members)], 0)
    elif len(grouping.columns) == 1 and not is_array(grouping.columns[0], "groups"):
        expression = Scope(grouping.columns, {}).expression(Source.of_column(grouping.columns[0]))
        binning = Binning(
            None, grouping.values, tuple(members.tolist()), len(members), grouping.ordered, False
        )
    else:
        raise UnavailableError(
            "refit() makes the segments a factor, so they must be one column of the data. Add such a "
            "column, and pass it as groups=."
        )
    if members.max() >= MAX_DUMMIES:
        raise UnavailableError(
            f"refit() takes at most {MAX_DUMMIES:,} intercepts, not {members.max() + 1:,}. Merge the groups."
        )
    name = f"{title}({grouping.names[0]})"
    if binning.cuts is None and len(binning.members) == binning.missing_cell:
        return Factor(replace(expression, name=name)).binned(binning)
    # Levels or intervals may have joined the missing values, which the labels of bins cannot say.
    labels = tuple(binning.condition(grouping.names[0], {each}) for each in range(members.max() + 1))
    return Factor(replace(expression, name=name), levels=labels, binning=binning)


def _crossed(layout: Layout, t: int, factor: Factor) -> Layout:
    """With one more term: how term ``t`` differs at each later level of the factor from that at its first."""
    term, name, levels = layout.spans[t], factor.expression.name, factor.points
    stem = "" if term.name == "Intercept" else f"{term.name}:"
    columns = list(layout.columns)
    start = term.start
    products = [{**product, name: LevelCoding(len(levels), 0)} for product in layout.term_products[t]]
    for product in layout.term_products[t]:
        own = layout.columns[start : (start := start + math.prod(layout.widths(product)))]
        columns += [
            f"{column}:" * bool(stem) + f"{name}[T.{level}]" for level in levels[1:] for column in own
        ]
    check_columns(len(columns), "The refit")
    parents = (
        _marginal(layout, [term.name, *(layout.spans[p].name for p in term.parents)], name) if stem else ()
    )
    variables = tuple(dict.fromkeys(term.variables + factor.expression.columns))
    added = Span(stem + name, len(layout.columns), len(columns), parents, variables, False)
    return Layout(
        tuple(columns),
        (*layout.spans, added),
        {**layout.factors, name: factor},
        (*layout.products, *products),
    )


def _marginal(layout: Layout, names: Sequence[str], factor: str) -> tuple[int, ...]:
    wanted = {*names, factor, *(f"{name}:{factor}" for name in names)}
    return tuple(t for t, term in enumerate(layout.spans) if term.name in wanted)


_OF_GROUPS = ("vary", "intercepts", *LIMITS)
_SHAPED = re.compile(r"(?:s|bins)\((`[^`]*`|[^,()]*)[,)]")


def update(
    result: Result, formula: str | None, data: Any, namespace: Mapping[str, Any], changes: Mapping[str, Any]
) -> Result:
    """`Result.update`. ``namespace`` is the caller's."""
    design, sample = result.design, result.training.sample if result.training else None
    _require_whole(result, "update()")
    if design.refitted:
        raise UnavailableError("The formula of a refit names frozen terms. Update the fit that it came from.")
    if data is None and sample is None:
        raise needs_rows("update() without data=")
    rows = sample.data() if data is None and sample else data
    own = {
        name: value
        for each in (*design.outcome.parts, *design.expressions)
        for name, value in (*each.constants.items(), *each.functions.items())
    }
    call: dict[str, Any] = result.options.changed() | {"namespace": {**namespace, **own}}
    if formula is not None:
        response = {name for each in (*design.outcome.parts, *design.offsets) for name in each.columns}
        columns = dict.fromkeys(map(str, rows.columns if hasattr(rows, "columns") else rows))
        formula = updated(
            design.formula,
            formula,
            columns,
            [name for name in columns if name in design.types and name not in response],
        )
        call |= _named_terms(result, _terms_of(formula, columns))
    same_response = (
        formula is None or formula.partition("~")[0].strip() == design.formula.partition("~")[0].strip()
    )
    call["family"] = None if design.family_guessed and not same_response else design.family
    if call.get("cov_type") == "cluster":
        del call["cov_type"]
    if changes.get("groups", True) is None:
        call = {name: value for name, value in call.items() if name not in _OF_GROUPS}
    arrays = sample.arrays if sample and data is None else {}
    call |= {
        role: _argument(role, name, arrays)
        for role, name in design.role_columns.items()
        if role not in changes
    }
    call |= changes
    groups = call.pop("groups") if "groups" in call else _groups(result.record, sample, arrays)
    return fit(formula or design.formula, rows, groups, **call)


def _terms_of(formula: str, columns: Collection[str]) -> list[str]:
    side = expand(parse(formula, columns), columns, [])
    return [":".join(side.sources[code].name for code in term) for term in side.terms]


def _named_terms(result: Result, terms: Collection[str]) -> dict[str, Any]:
    """The options that name terms, with only what they say of these."""
    design, options, present = result.design, result.options, set(map(term_key, [*terms, "Intercept"]))
    owners = {
        term_key(column): term_key(term.name)
        for term in design.spans
        for column in design.columns[term.start : term.stop]
    }
    # signs= may also name a coefficient, or the data column of a curve or of bins, whether new or old.
    shaped = {term_key(found[1].strip("`")) for term in terms if (found := _SHAPED.match(term))}
    shaped |= {
        term_key(factor.expression.column)
        for factor in design.layout.factors.values()
        if factor.is_shaped and factor.expression.column and term_key(factor.expression.name) in present
    }
    signs = {
        name: sign
        for name, sign in options.signs.items()
        if owners.get(term_key(name)) in present or term_key(name) in present | shaped
    }
    vary = options.vary and (tuple(name for name in options.vary if term_key(name) in present) or "Intercept")
    return {
        "keep": [name for name in options.keep if term_key(name) in present],
        "precision": {name: value for name, value in options.precision.items() if term_key(name) in present},
        "signs": signs,
        "vary": vary,
    }


def _argument(role: str, column: str, arrays: Mapping[str, pd.Series]) -> Any:
    if is_array(column, role) and column not in arrays:
        raise OptionError(
            f"The fit had {role} as an array, which does not describe other rows. Pass {role}= too."
        )
    return arrays.get(column, column)


def _groups(record: Record, sample: Sample | None, arrays: Mapping[str, pd.Series]) -> Any:
    if (grouping := record.design.grouping) is None:
        return None
    if grouping.columns:
        found = [_argument("groups", column, arrays) for column in grouping.columns]
        return [
            each if isinstance(each, str) else each.rename(name)
            for each, name in zip(found, grouping.names, strict=True)
        ]
    if sample is None or sample.plan is None:
        raise OptionError("This result does not keep how its segments were looked for. Pass groups= too.")
    return sample.plan.search or sample.plan.kmeans


def refit(result: Result, data: Any) -> Result:
    """`Result.refit`."""
    record = result.record
    _require_whole(result, "refit()")
    if result.options.components is not None:
        raise UnavailableError(
            "A mixture's rows belong to no known segment, so it has no plain fit. See its unpruned "
            "estimates in tidy()."
        )
    if is_dask_frame(data):
        raise OptionError("refit() takes rows in memory. Pass a sample, as data.sample(frac=0.1).compute().")
    design, own = _frozen(record), result.training.sample if result.training else None
    if data is None:
        own = result._sample("refit() without data")
        rows = FrameRows(own.frame, design.types, dict(own.arrays))
    else:
        for role, column in design.role_columns.items():
            _argument(role, column, {})
        rows = FrameRows(as_frame(data, design.columns_read, copy=True), design.types)
    used = design.select(rows)
    design = replace(
        design,
        counts=used.counts,
        refitted="same" if data is None or seem_shared(result, rows.frame) else "other",
    )
    if not used.counts.used:
        raise OptionError("No rows are left to fit: each lacks the response or a feature.")
    _refuse_new_levels(design, used.rows)
    sample = replace(
        design.sample_of(used, numbered_clusters), arrays=own.arrays if data is None and own else {}
    )
    options = _plain(result, design)
    found = fit_rows(design, memory_rows(design, sample, options.control), options, sample)
    if found.warnings:
        warnings.warn(" ".join(found.warnings), MMStatsWarning, stacklevel=3)
    return found


def _frozen(record: Record) -> Design:
    table, scoring, design = relevance_table(record), record.scoring, record.design
    differs = (scoring.coefs != scoring.coefs[0]).any(axis=0)
    varying = {term.name for term in design.spans if differs[term.start : term.stop].any()}
    models = sets = np.zeros(1, dtype=np.intp)
    if isinstance(record, MultilevelRecord):
        sets = record.sets[record.assignment]
        models = record.assignment if scoring.shifts is None else np.arange(len(sets))
    return frozen_design(design, {*table.index[table["kept"]], *varying}, models, sets, varying)


def _refuse_new_levels(design: Design, rows: FrameRows) -> None:
    remedy = "A refit keeps the levels as they were: drop those rows, or call update(data=...) to fit afresh."
    for factor in design.factors.values():
        if factor.labels is not None and (new := factor.cells(rows, "nan") < 0).any():
            levels = read_labels(factor.expression, rows.where(new)).describe(new[new])
            raise DataError(f"{subject(factor.expression)} has {levels}, which the fit never saw. {remedy}")


def _plain(result: Result, design: Design) -> Options:
    """No shrinkage, with the same covariance and signs."""
    options, terms = result.options, tuple(term.name for term in design.spans if term.name != "Intercept")
    select = "laplace" if options.select else False
    return Options(
        select=select,
        keep=terms * bool(select),
        combine=False,
        signs=_named_terms(result, terms)["signs"],
        cov_type=options.cov_type,
        alpha=options.alpha,
        control=options.control,
    )


def _require_whole(result: Result, what: str) -> None:
    if result.record.is_one_of_several:
        raise OptionError(f"{what} takes the whole result, not one of its models.")
