"""Learn a design in passes over partitions, each of which sends back only a small summary.

A pandas frame is the case of one partition, whose mask is then worked out only once.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.encoding.arguments import Arguments
from mmstats.encoding.design import Design, summed_offset
from mmstats.encoding.expressions import Expression
from mmstats.encoding.factors import checked_values, settle, survey
from mmstats.encoding.frames import as_frame
from mmstats.encoding.grouping import Grouping, numbered_clusters, settle_groups, survey_groups
from mmstats.encoding.kmeans import Pieces, find_segments
from mmstats.encoding.labels import count_rows
from mmstats.encoding.layout import Layout, each_factor, lay_out
from mmstats.encoding.names import Feature
from mmstats.encoding.planning import Plan, make_plan
from mmstats.encoding.response import Response, settle_response, survey_response
from mmstats.encoding.rows import Inputs, RowCounts, UsedRows, merge_counts, read_role
from mmstats.encoding.sample import Recipe, Sample
from mmstats.encoding.table import ColumnType, FrameRows, merge_types
from mmstats.errors import DataError, OptionError
from mmstats.formula.limits import MAX_LOG_OFFSET_RANGE

T = TypeVar("T")
# Runs a function on the rows used of each partition that has any.
Pass = Callable[[Callable[[FrameRows], Any]], list[Any]]
Weigh = Callable[[FrameRows], Floats]


class Partitions(Protocol):
    """Rows that are held as several frames with the same columns."""

    columns: list[str]

    def open(self, columns: Collection[str]) -> None:
        """Called once, before any pass, with the only columns that the frames need have."""

    def map(self, fn: Callable[[pd.DataFrame], T]) -> list[T]:
        """``fn(frame)`` for each partition. ``fn`` pickles if the formula's own functions do."""


def learn(
    formula: str,
    data: Any,
    *,
    family: Any = None,
    groups: Any = None,
    freq_weights: Any = None,
    var_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    clusters: Any = None,
    gating: Any = None,
    namespace: Mapping[str, Any] | None = None,
    random_state: int = 0,
) -> tuple[Design, Sample]:
    """Learn the encoding of a formula from a frame, and find the rows to fit.

    >>> design, sample = learn("sold ~ log(price)", {"sold": ["no", "yes", "no"], "price": [1, 2, None]})
    >>> design.event, design.columns, design.counts.dropped
    ('sold = yes', ('Intercept', 'log(price)'), {'missing price': 1})
    >>> sample.matrix().round(2)
    array([[1.  , 0.  ],
           [1.  , 0.69]])
    """
    frame = as_frame(data)
    arguments = Arguments(dict.fromkeys(frame.columns.tolist()), frame)
    roles = _roles(freq_weights, var_weights, offset, exposure, clusters)
    plan = make_plan(formula, arguments, roles, family, groups, gating, namespace, random_state)
    table = FrameRows(frame, columns=dict(arguments.arrays))
    design, sample = learn_table(plan, replace(table, types=_column_types(_typed_columns(plan), table)))
    return design, replace(sample, plan=plan.with_functions({}), arrays=arguments.arrays)


def learn_table(plan: Plan, table: FrameRows) -> tuple[Design, Sample]:
    """The second half of ``learn``, for a table whose column types are known."""
    rows = _inputs(plan, table.types).select(table)
    design = _learn(plan, table.types, rows.counts, lambda fn: [fn(rows.table)])
    return design, design.sample_of(rows, numbered_clusters)


def learn_partitions(
    formula: str,
    partitions: Partitions,
    *,
    family: Any = None,
    groups: Any = None,
    freq_weights: str | None = None,
    var_weights: str | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    clusters: str | None = None,
    gating: Any = None,
    namespace: Mapping[str, Any] | None = None,
    random_state: int = 0,
) -> Design:
    """Learn the design that ``learn`` would from all the rows. ``design.sample`` then reads a partition."""
    roles = _roles(freq_weights, var_weights, offset, exposure, clusters)
    arguments = Arguments(dict.fromkeys(partitions.columns), None)
    plan = make_plan(formula, arguments, roles, family, groups, gating, namespace, random_state)
    partitions.open({*_typed_columns(plan), *plan.roles.values(), *plan.group_columns})
    found = partitions.map(partial(_types_in, _typed_columns(plan)))
    inputs = _inputs(plan, {name: merge_types([part[name] for part in found]) for name in found[0]})
    counts = merge_counts(partitions.map(partial(_counts_in, inputs)))

    def over(fn: Callable[[FrameRows], Any]) -> list[Any]:
        return [result for part in partitions.map(partial(_on_rows, inputs, fn)) for result in part]

    return _learn(plan, inputs.types, counts, over)


def _roles(*values: Any) -> dict[str, Any]:
    return dict(zip(("freq_weights", "var_weights", "offset", "exposure", "clusters"), values, strict=True))


def _typed_columns(plan: Plan) -> dict[str, bool]:
    """The columns that expressions read, and whether any computes with them and so needs their categories."""
    computed: dict[str, bool] = {}
    for item in (*plan.responses, *plan.offsets, *(feature.expression for feature in plan.features.values())):
        for name in item.columns:
            computed[name] = computed.get(name, False) or item.column is None
    return computed


def _column_types(columns: Mapping[str, bool], table: FrameRows) -> dict[str, ColumnType]:
    return {name: table.column_type(name, computed) for name, computed in columns.items()}


def _types_in(columns: Mapping[str, bool], frame: pd.DataFrame) -> dict[str, ColumnType]:
    return _column_types(columns, FrameRows(as_frame(frame)))


def _inputs(plan: Plan, types: Mapping[str, ColumnType]) -> Inputs:
    features = (feature.expression for feature in plan.features.values())
    return Inputs(types, plan.responses, (*features, *plan.offsets), plan.roles, plan.group_columns)


def _select(inputs: Inputs, frame: pd.DataFrame) -> UsedRows:
    return inputs.select(FrameRows(as_frame(frame), inputs.types))


def _counts_in(inputs: Inputs, frame: pd.DataFrame) -> RowCounts:
    return _select(inputs, frame).counts


def _on_rows(inputs: Inputs, fn: Callable[[FrameRows], T], frame: pd.DataFrame) -> list[T]:
    table = _select(inputs, frame).table
    return [fn(table)] if len(table) else []


def _learn(plan: Plan, types: Mapping[str, ColumnType], counts: RowCounts, over: Pass) -> Design:
    _require_rows(counts)
    responses = _learn_steps(plan.responses, over, partial(_weights, plan.roles, None))
    surveys = over(partial(survey_response, responses))
    outcome = settle_response(
        plan.response_name, responses, surveys, plan.family, "var_weights" in plan.roles
    )
    if "exposure" in plan.roles and not outcome.family.link.takes_exposure:
        raise OptionError(
            f"exposure needs a log link, but this is a {outcome.family.name} model with the "
            f"{outcome.family.link} link. Pass family='poisson', or use offset= instead."
        )
    weigh = partial(_weights, plan.roles, outcome)
    expressions = [*plan.offsets, *(feature.expression for feature in plan.features.values())]
    learned = _learn_steps(expressions, over, weigh)
    offsets = learned[: len(plan.offsets)]
    features = {
        code: replace(feature, expression=expression) if expression.steps else feature
        for (code, feature), expression in zip(plan.features.items(), learned[len(offsets) :], strict=True)
    }
    portable = [replace(item, contrast=None) if item.categorical else item for item in features.values()]
    sizes, groups, found = zip(
        *over(partial(_survey, portable, offsets, plan.group_columns, weigh)), strict=True
    )
    if outcome.family.link.is_multiplicative and (offsets or "offset" in plan.roles):
        _check_log_offset(np.array(over(partial(_offset_ends, plan.roles, offsets))))
    observations = max(sum(sizes), counts.used)
    factors = {
        code: settle(feature, [part[at] for part in found], observations)
        for at, (code, feature) in enumerate(features.items())
    }
    layouts = {purpose: lay_out(terms, features, factors) for purpose, terms in plan.terms.items()}
    grouping = (
        Grouping(plan.group_names, settle_groups(groups), plan.group_columns) if plan.group_columns else None
    )
    if plan.kmeans is not None:
        space, k = each_factor(layouts.get("segments", layouts["model"])), int(plan.kmeans.k)
        read = partial(_weighted_matrix, space, weigh)
        matrices = Pieces(over, single=len(sizes) == 1).then(read)
        is_level = np.array([not term.numeric for term in space.terms for _ in range(term.start, term.stop)])
        segments = find_segments(matrices, is_level, k, plan.random_state)
        grouping = Grouping(("segment",), tuple(range(k)), segments=segments, layout=space)
    return Design(
        plan.formula,
        counts,
        types,
        outcome,
        layouts["model"],
        offsets,
        plan.roles,
        grouping,
        layouts.get("gating"),
    )


def _require_rows(counts: RowCounts) -> None:
    if not counts.total:
        raise DataError("The data have no rows.")
    if not counts.used:
        worst = sorted(counts.dropped.items(), key=lambda item: -item[1])[:5]
        reasons = ", ".join(f"{reason} ({count_rows(count)})" for reason, count in worst)
        raise DataError(f"No rows are left to fit: {reasons}. Fill in those values, or leave the column out.")


def _weights(roles: Mapping[str, str], outcome: Response | None, table: FrameRows) -> Floats:
    """How many rows each row stands for: its frequency weight times its trials."""
    weights = read_role(table, roles, "freq_weights")
    trials = None
    if outcome is not None and outcome.proportion:
        trials = read_role(table, roles, "var_weights")
    elif outcome is not None and len(outcome.parts) == 2:
        trials = outcome.read(table)[1]
    weights = np.ones(len(table)) if weights is None else weights
    return weights if trials is None else weights * trials


def _learn_steps(expressions: Sequence[Expression], over: Pass, weigh: Weigh) -> tuple[Expression, ...]:
    """Each pass teaches every expression its next step, from the inside out."""
    learned = list(expressions)
    for done in range(max((len(item.steps) for item in learned), default=0)):
        waiting = {at: item for at, item in enumerate(learned) if len(item.steps) > done}
        parts = over(partial(_summarise, waiting, weigh))
        for at, item in waiting.items():
            if summaries := [part[at] for part in parts if part[at] is not None]:
                learned[at] = item.learned(summaries[0][0], [summary for _, summary in summaries])
    return tuple(learned)


def _summarise(expressions: Mapping[int, Expression], weigh: Weigh, table: FrameRows) -> dict[int, Any]:
    weights = weigh(table)
    return {at: item.summarise(table, weights) for at, item in expressions.items()}


def _survey(
    features: Sequence[Feature],
    offsets: Sequence[Expression],
    groups: Sequence[str],
    weigh: Weigh,
    table: FrameRows,
) -> tuple[float, Any, list[Any]]:
    for offset in offsets:
        checked_values(offset, table, as_labels=False)
    found = [survey(feature, table) for feature in features]
    return float(weigh(table).sum()), survey_groups(groups, table) if groups else None, found


def _offset_ends(
    roles: Mapping[str, str], terms: Sequence[Expression], table: FrameRows
) -> tuple[float, float]:
    offset = summed_offset(table, roles, terms)
    assert offset is not None
    return offset.min(), offset.max()


def _check_log_offset(ends: Floats) -> None:
    if np.ptp(ends) > MAX_LOG_OFFSET_RANGE:
        raise DataError(
            f"The offset runs from {ends.min():g} to {ends.max():g}, but it is added to the logarithm of "
            "the mean. If it is a time or a size, pass it as exposure= instead."
        )


def _weighted_matrix(layout: Layout, weigh: Weigh, table: FrameRows) -> tuple[Floats, Floats]:
    return Recipe.prepare(layout, table).build(table.frame, table.positions, None), weigh(table)
