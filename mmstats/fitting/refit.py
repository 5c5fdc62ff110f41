"""The final model to document: one plain fit of the kept terms, with all that the response chose frozen.

Knots, bins and levels stay as they were learned. The segments become a factor, which is crossed with the
terms whose coefficients differ between them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Ints
from mmstats.data.expressions import read_labels, subject
from mmstats.data.frames import as_frame, is_array, is_dask_frame
from mmstats.data.rows import ColumnType, FrameRows
from mmstats.design.design import Design
from mmstats.design.groupings import Grouping, SearchedGroups, numbered_clusters
from mmstats.design.layout import Layout
from mmstats.engine.basis import Span
from mmstats.errors import MAX_DUMMIES, DataError, OptionError, UnavailableError, check_columns
from mmstats.fitting.call import options_of_terms, role_argument
from mmstats.fitting.specification import FinishedFit, needs_rows
from mmstats.fitting.stages import fit_rows, memory_rows
from mmstats.formula.contrasts import LevelCoding
from mmstats.formula.lexer import Source
from mmstats.formula.names import Scope
from mmstats.options import Options
from mmstats.records.record import Record
from mmstats.records.several import MultilevelRecord
from mmstats.terms.bins import Binning, binned
from mmstats.terms.factor import Factor

# Independent samples can agree in a few entries of a table. They do not agree in this many values by chance.
FEWEST_AGREEMENTS = 12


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
    coded = {code: factor for code, factor in design.coded.items() if factor.name in kept}
    names = [term.name for term in layout.spans if term.name != "Intercept"] + [
        each.name for each in coded.values()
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
    if isinstance(grouping, SearchedGroups) and (rule := grouping.rule):
        expression, binning = rule.expression, rule.binning.merged(members[list(rule.binning.members)], 0)
    elif len(grouping.columns) == 1 and not is_array(grouping.columns[0], "groups"):
        expression = Scope(grouping.columns, {}).expression(Source.of_column(grouping.columns[0]))
        binning = Binning(
            None,
            grouping.values,
            tuple(members.tolist()),
            len(members),
            grouping.ordered,
            chosen=False,
            direction=0,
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
    expression = replace(expression, name=f"{title}({grouping.names[0]})")
    if binning.cuts is None and len(binning.members) == binning.missing_cell:
        return binned(expression, binning)
    # Levels or intervals may have joined the missing values, which the labels of bins cannot say.
    rules = (binning.condition(grouping.names[0], {each}) for each in range(members.max() + 1))
    return binned(expression, binning, tuple(rules))


def _crossed(layout: Layout, t: int, factor: Factor) -> Layout:
    """With one more term: how term ``t`` differs at each later level of the factor from that at its first."""
    term, name, levels = layout.spans[t], factor.name, factor.points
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
        {**layout.terms, name: factor},
        (*layout.products, *products),
    )


def _marginal(layout: Layout, names: Sequence[str], factor: str) -> tuple[int, ...]:
    wanted = {*names, factor, *(f"{name}:{factor}" for name in names)}
    return tuple(t for t, term in enumerate(layout.spans) if term.name in wanted)


def refit(old: FinishedFit, data: Any) -> FinishedFit:
    """Refit to ``data`` or, if that is None, to the fit's own rows."""
    record = old.record
    record.require_whole("refit()")
    if record.options.components is not None:
        raise UnavailableError(
            "A mixture's rows belong to no known segment, so it has no plain fit. See its unpruned "
            "estimates in tidy()."
        )
    if is_dask_frame(data):
        raise OptionError("refit() takes rows in memory. Pass a sample, as data.sample(frac=0.1).compute().")
    design = _frozen(record)
    arrays: Mapping[str, pd.Series] = {}
    if data is not None:
        for role, column in design.role_columns.items():
            role_argument(role, column, arrays)
        frame = as_frame(data, design.columns_read, copy=True)
    elif old.sample is None:
        raise needs_rows("refit() without data")
    else:
        frame, arrays = old.sample.frame, old.sample.arrays
    used = design.select(FrameRows(frame, design.types, dict(arrays)))
    if not used.counts.used:
        raise OptionError("No rows are left to fit: each lacks the response or a feature.")
    is_same = data is None or _seem_shared(old, frame)
    design = replace(design, counts=used.counts, refitted="same" if is_same else "other")
    _refuse_new_levels(design, used.rows)
    sample = replace(design.sample_of(used, numbered_clusters), arrays=arrays)
    options = _plain(record, design)
    return fit_rows(design, memory_rows(design, sample, options.control), options, sample)


def _frozen(record: Record) -> Design:
    scoring, design = record.scoring, record.design
    differs = (scoring.coefs != scoring.coefs[0]).any(axis=0)
    varying = {term.name for term in design.spans if differs[term.start : term.stop].any()}
    kept = [name for name, relevance in record.term_relevance().items() if relevance.kept]
    models = sets = np.zeros(1, dtype=np.intp)
    if isinstance(record, MultilevelRecord):
        sets = record.sets[record.assignment]
        models = record.assignment if scoring.shifts is None else np.arange(len(sets))
    return frozen_design(design, {*kept, *varying}, models, sets, varying)


def _refuse_new_levels(design: Design, rows: FrameRows) -> None:
    remedy = "A refit keeps the levels as they were: drop those rows, or call update(data=...) to fit afresh."
    for factor in design.terms.values():
        if factor.labels is not None and (new := factor.cells(rows, "nan") < 0).any():
            levels = read_labels(factor.expression, rows.where(new)).describe(new[new])
            raise DataError(f"{subject(factor.expression)} has {levels}, which the fit never saw. {remedy}")


def _plain(record: Record, design: Design) -> Options:
    """No shrinkage, with the same covariance and signs."""
    options, terms = record.options, tuple(term.name for term in design.spans if term.name != "Intercept")
    shaped = [factor.expression.column for factor in design.layout.terms.values() if factor.is_shaped]
    select = "laplace" if options.select else False
    return Options(
        select=select,
        keep=terms if select else (),
        combine=False,
        signs=options_of_terms(record, terms, shaped)["signs"],
        cov_type=options.cov_type,
        alpha=options.alpha,
        control=options.control,
    )


def _seem_shared(fit: FinishedFit, frame: pd.DataFrame) -> bool:
    """Whether a frame seems to hold rows of a fit: by their values or, if those repeat anyway, by their
    labels too. Without the fit's rows, only their number tells."""
    if fit.sample is None:
        return len(frame) == fit.record.design.counts.total
    old = fit.sample.frame
    names = [name for name in fit.record.design.columns_read if name in frame and name in old]
    mine, theirs = (pd.util.hash_pandas_object(each[names], index=False) for each in (old, frame))
    if (repeated := mine.duplicated().mean()) < 0.01:
        return bool(theirs.isin(mine).mean() > 0.01 + 3 * repeated)
    if np.array_equal(np.sort(mine), np.sort(theirs)):
        return True
    mine, theirs = (each[~each.index.duplicated()] for each in (mine, theirs))
    both = mine.index.intersection(theirs.index)
    return len(both) >= FEWEST_AGREEMENTS and bool((mine[both] == theirs[both]).all())
