"""Learn a design in passes over partitions, each of which sends back only a small summary.

A pandas frame is the case of one partition, whose mask is then worked out only once.

Which factors are held as codes and which as columns, before and after the bins are chosen.

Read partitions under column types that hold in all of them, without a pass to find those first.

Whether the rows that a fit dropped differ in their response from the rest, and how to keep them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.data.expressions import (
    Inputs,
    RowCounts,
    UsedRows,
    checked_values,
    defined_rows,
    explained,
    merge_counts,
    read_role,
    summarise,
)
from mmstats.data.frames import Arguments, as_frame, is_polars_frame
from mmstats.data.labels import count_rows
from mmstats.data.response import Response, response_sums, settle_response, summed_offset, survey_response
from mmstats.data.rows import ColumnType, FrameRows, merge_types
from mmstats.design.design import Design
from mmstats.design.groupings import (
    KMeansGroups,
    Pieces,
    find_segments,
    numbered_clusters,
    settle_groups,
    survey_groups,
)
from mmstats.design.layout import Layout, each_factor, lay_out
from mmstats.design.plan import Plan, make_plan
from mmstats.design.sample import Recipe, Sample
from mmstats.errors import MAX_LOG_OFFSET_RANGE, DataError, OptionError
from mmstats.families import Family, resolve_family
from mmstats.formula.expression import Expression
from mmstats.formula.lexer import spelt
from mmstats.formula.names import Feature
from mmstats.formula.tree import Builtin, walk
from mmstats.options import Control
from mmstats.runtime.lazy import Lazy
from mmstats.runtime.resources import threads_for
from mmstats.terms.base import Shaping, Term
from mmstats.terms.bins import Bins, BinsCall
from mmstats.terms.factor import Factor
from mmstats.terms.learning import learn_candidate, learn_term, survey_term

# Up to this many levels, a factor has a coefficient and a test for each.
MOST_LEVELS_IN_COLUMNS = 100

# Given a draft in which the fine bins are coded factors, and their arguments: those factors with their bins.
BinChooser = Callable[[Design, Mapping[str, BinsCall]], Mapping[str, Term]]


def left_to_evidence(plan: Plan) -> list[str]:
    """The features that are a term of the model by themselves, and that no option concerns."""
    terms = plan.terms["model"]
    if plan.in_columns is None:
        return []
    uses, named = Counter(code for term in terms for code in term), set(map(_stem, plan.in_columns))
    return [
        code
        for code, feature in plan.features.items()
        if uses[code] == 1
        and (code,) in terms
        and named.isdisjoint([_stem(feature.expression.name), _stem(feature.expression.column or "")])
    ]


def large_factors(plan: Plan, terms: Mapping[str, Term]) -> dict[str, Factor]:
    """The factors to hold as codes: those with many levels that stand alone in a model with an intercept."""
    if () not in plan.terms["model"]:
        return {}
    return {
        code: term
        for code in left_to_evidence(plan)
        if isinstance(term := terms[code], Factor)
        and len(term.levels) > MOST_LEVELS_IN_COLUMNS
        and plan.features[code].contrast is None
        and not term.is_binned
    }


def model_layout(plan: Plan, factors: Mapping[str, Term], coded: Mapping[str, Term]) -> Layout:
    terms = [term for term in plan.terms["model"] if coded.keys().isdisjoint(term)]
    return lay_out(list(dict.fromkeys([()] * bool(coded) + terms)), plan.features, factors)


def with_bins(
    plan: Plan, terms: Mapping[str, Term], outline: Callable[[Layout], Design], choose: BinChooser
) -> dict[str, Term]:
    """The terms, once the response has chosen their bins. ``outline`` makes a design of a layout."""
    if not (fine := {code: term for code, term in terms.items() if isinstance(term, Bins)}):
        return dict(terms)
    calls = {code: call for code in fine if isinstance(call := plan.features[code].call, BinsCall)}
    coded = fine | large_factors(plan, terms)
    draft = replace(outline(model_layout(plan, terms, coded)), coded=coded)
    return {**terms, **choose(draft, calls)}


def _stem(name: str) -> str:
    """A term's name, given its own or one of its columns'."""
    return "".join(name.split()).partition("[")[0]


T = TypeVar("T")


class TypedPartitions:
    """In the first pass each partition goes by its own types. Only if those differ is that pass made again.

    ``each`` runs a function on every frame. ``columns`` is as for `with_own_types`.
    """

    def __init__(
        self,
        each: Callable[[Callable[[pd.DataFrame], Any]], list[Any]],
        inputs: Inputs,
        columns: Mapping[str, bool],
    ) -> None:
        self._each, self._inputs, self._columns = each, inputs, columns
        self.types: Mapping[str, ColumnType] = {}

    def map(self, fn: Callable[[UsedRows], T]) -> list[T]:
        """What the function gives for the rows used of each partition."""
        if not self.types:
            tried = self._each(partial(_attempt, self._inputs, self._columns, fn))
            self.types = {name: merge_types([own[name] for own, _ in tried]) for name in self._columns}
            if all(values and own == self.types for own, values in tried):
                return [values[0] for _, values in tried]
        return self._each(partial(_apply, replace(self._inputs, types=self.types), fn))


def with_own_types(rows: FrameRows, columns: Mapping[str, bool]) -> FrameRows:
    """The rows with the types that they suggest. ``columns`` says of each whether its categories matter."""
    return replace(rows, types={name: rows.column_type(name, computed) for name, computed in columns.items()})


def _attempt(
    inputs: Inputs, columns: Mapping[str, bool], fn: Callable[[UsedRows], T], frame: pd.DataFrame
) -> tuple[Mapping[str, ColumnType], list[T]]:
    rows = with_own_types(FrameRows(as_frame(frame)), columns)
    # The error may be due to these types. If it is not, it comes again under the right ones.
    with suppress(Exception):
        return rows.types, [fn(replace(inputs, types=rows.types).select(rows))]
    return rows.types, []


def _apply(inputs: Inputs, fn: Callable[[UsedRows], T], frame: pd.DataFrame) -> T:
    return fn(inputs.select(FrameRows(as_frame(frame), inputs.types)))


# A smaller share can move a fit little, and the saved mean of fewer rows could give one away.
_LEAST_SHARE, _FEWEST_ROWS = 0.05, 10
# The means must differ by this many standard errors (p < 0.001), and by this many of the response's SDs.
_CLEAR, _SIZEABLE = 3.3, 0.1


def with_response_means(design: Design, over: Callable[[Callable[[FrameRows], Any]], list[Any]]) -> Design:
    """The design, with its ``response_means`` if they call for a warning.

    ``over`` runs a function on the rows used of every partition, even if there are none.
    """
    counts = design.counts
    lost = sum(count for reason, count in counts.dropped.items() if not reason.startswith("zero"))
    if lost < max(_FEWEST_ROWS, _LEAST_SHARE * counts.total):
        return design
    parts = over(partial(_sums, design.outcome, design.role_columns))
    lines, rows, weight, total, square = np.sum(parts, axis=0).T
    if lines[1] < max(_FEWEST_ROWS, _LEAST_SHARE * counts.total) or not weight.all():
        return design
    means = total / weight
    scatter = max(square.sum() - total.sum() ** 2 / weight.sum(), 1e-12 * square.sum())
    least = max(_CLEAR**2 * scatter / rows.sum() * (1 / weight).sum(), _SIZEABLE**2 * scatter / weight.sum())
    return replace(design, response_means=tuple(means.tolist())) if np.ptp(means) ** 2 > least else design


def _sums(outcome: Response, roles: Mapping[str, str], used: FrameRows) -> Floats:
    """A row of sums for the rows used, and one for the others."""
    others = replace(used, chosen=np.delete(np.arange(len(used.frame)), used.positions))
    try:
        dropped = _sums_of(outcome, roles, defined_rows(outcome.parts, others).remaining())
    except DataError:
        # A row that the fit does not use may hold anything.
        dropped = np.zeros(5)
    return np.array([_sums_of(outcome, roles, used), dropped])


def _sums_of(outcome: Response, roles: Mapping[str, str], rows: FrameRows) -> Floats:
    """Of the rows whose response counts: lines, rows, and the weighted sums of 1, y and y²."""
    y, trials = outcome.read(rows)
    frequency, precision, exposure, trials = (
        np.ones(len(y)) if values is None else values
        for values in (
            *(
                read_role(rows, roles, role) if role in roles else None
                for role in ("freq_weights", "var_weights", "exposure")
            ),
            trials,
        )
    )
    exposure = np.ones(len(y)) if outcome.family.has_trials else exposure
    weight = frequency * trials * precision * exposure
    good = (weight > 0) & ~np.isnan(y)
    weight, y = weight[good], y[good] / exposure[good]
    return np.array([len(y), (frequency * trials)[good].sum(), weight.sum(), weight @ y, weight @ y**2])


def how_to_keep(design: Design) -> str:
    """Advice for the number and the label that are missing most often."""
    worst = sorted(design.counts.dropped, key=design.counts.dropped.__getitem__, reverse=True)
    names = [name for reason in worst if (name := reason.removeprefix("missing ")) in design.variables]
    examples: dict[bool, str] = {}
    for name in (name for name in names if design.types[name].kind != "time"):
        x, numeric = spelt(name), design.types[name].numeric
        filled = f"{x}.fillna({x}.median()) + {x}.isna()" if numeric else f"{x}.astype(str).fillna('missing')"
        examples.setdefault(numeric, f"{filled} in place of {x}")
    if not examples:
        return f"To keep them, fill in or correct the data; the commonest reason is {worst[0]!r}."
    more = ", and so on for each column with gaps" * (len(names) > len(examples))
    return f"To keep them, write {', and '.join(examples.values())}{more}."


# Runs a function on the rows used of each partition that has any.
Pass = Callable[[Callable[[FrameRows], Any]], list[Any]]
Weigh = Callable[[FrameRows], Floats]
# A `BinChooser` that is first given the draft's sample.
SampleChooser = Callable[[Sample, Design, Mapping[str, BinsCall]], Mapping[str, Term]]


class Partitions(Protocol):
    """Rows that are held as several frames with the same columns."""

    columns: list[str]

    def open(self, columns: Collection[str]) -> None:
        """Name the only columns that the frames need have."""

    def later(self, call: Callable[[], T]) -> Callable[[], T]:
        """What gives the call's value. Its passes may be shared with those of other calls."""

    def map(self, fn: Callable[[pd.DataFrame], T]) -> list[T]:
        """``fn(frame)`` for each partition. ``fn`` pickles if the formula's own functions do."""


@dataclass(frozen=True, eq=False)
class InputTable:
    """Rows in memory. ``arrays`` are the arguments that were not columns. ``unread`` has the columns of a
    polars frame that no formula reads, and that were therefore not converted."""

    rows: FrameRows
    arrays: Mapping[str, pd.Series] = field(default_factory=dict)
    unread: Any = None


def read_table(formula: str, data: Any, control: Control, **arguments: Any) -> tuple[Plan, InputTable]:
    """Resolve the names in a call against a frame, and read the columns that it uses. The arguments are those
    of `make_plan`.

    >>> data = {"sold": ["no", "yes", "no"], "price": [1, 2, None]}
    >>> design, sample = learn_table(*read_table("sold ~ log(price)", data, Control()))
    >>> design.event, design.columns, design.counts.dropped
    ('sold = yes', ('Intercept', 'log(price)'), {'missing price': 1})
    >>> sample.matrix().round(2)
    array([[1.  , 0.  ],
           [1.  , 0.69]])
    """
    frame, unread = as_frame(data, wanted=(), copy=True), None
    given = Arguments(dict.fromkeys(frame.columns.tolist()), frame)
    plan = make_plan(formula, given, **arguments)
    if is_polars_frame(data):
        wanted = _columns_read(plan)
        frame = as_frame(data, wanted, copy=True)
        if others := [name for name in data.columns if name not in wanted]:
            unread = data[others]
    rows = with_own_types(FrameRows(frame, columns=dict(given.arrays)), _typed_columns(plan))
    rows.scan(threads_for(len(rows), control))
    return plan, InputTable(rows, given.arrays, unread)


def learn_table(plan: Plan, table: InputTable, choose: SampleChooser | None = None) -> tuple[Design, Sample]:
    """Learn the design, and find the rows to fit. Without ``choose``, bins() keeps its fine bins."""
    rows = table.rows
    used = _inputs(plan, rows.types).select(rows)

    def choose_bins(draft: Design, shapings: Mapping[str, BinsCall]) -> Mapping[str, Term]:
        return choose(draft.sample_of(used, numbered_clusters), draft, shapings) if choose else {}

    design = _learn(
        plan, lambda: rows.types, lambda: used.counts, lambda fn: [fn(used.rows)], choose_bins, Lazy
    )
    design = with_response_means(design, lambda fn: [fn(used.rows)])
    return design, replace(
        design.sample_of(used, numbered_clusters), arrays=table.arrays, unread=table.unread
    )


def learn_partitions(plan: Plan, partitions: Partitions, choose: BinChooser = lambda *_: {}) -> Design:
    """Learn the design that `learn_table` would from all the rows. ``design.sample`` then reads a
    partition."""
    partitions.open(_columns_read(plan))
    typed = TypedPartitions(partitions.map, _inputs(plan, {}), _typed_columns(plan))

    def over(fn: Callable[[FrameRows], Any]) -> list[Any]:
        return [result for part in typed.map(partial(_on_rows, fn)) for result in part]

    def count() -> RowCounts:
        return merge_counts(typed.map(attrgetter("counts")))

    design = _learn(plan, lambda: typed.types, count, over, choose, partitions.later)
    return with_response_means(design, lambda fn: typed.map(partial(_on_any_rows, fn)))


def _columns_read(plan: Plan) -> set[str]:
    return {*_typed_columns(plan), *plan.roles.values(), *plan.group_columns}


def _typed_columns(plan: Plan) -> dict[str, bool]:
    """The columns that expressions read, and whether any computes with them and so needs their categories."""
    computed: dict[str, bool] = {}
    for item in (*plan.responses, *plan.offsets, *(feature.expression for feature in plan.features.values())):
        for name in item.columns:
            computed[name] = computed.get(name, False) or item.column is None
    return computed


def _inputs(plan: Plan, types: Mapping[str, ColumnType]) -> Inputs:
    """A search's candidates have no say in which rows are used."""
    features = (each.expression for code, each in plan.features.items() if code not in plan.candidates)
    return Inputs(types, plan.responses, (*features, *plan.offsets), plan.roles, plan.group_columns)


def _on_rows(fn: Callable[[FrameRows], T], used: UsedRows) -> list[T]:
    return [fn(used.rows)] if len(used.rows) else []


def _on_any_rows(fn: Callable[[FrameRows], T], used: UsedRows) -> T:
    return fn(used.rows)


def _learn_response(plan: Plan, over: Pass) -> Response:
    responses = _learn_steps(plan.responses, over, partial(_weights, plan.roles, None))
    surveys = over(partial(survey_response, responses))
    outcome = settle_response(
        plan.response_name, responses, surveys, plan.family, "var_weights" in plan.roles
    )
    guessed_linear = outcome.guessed and outcome.family.is_linear
    if guessed_linear and (plan.offsets or "offset" in plan.roles) and all(over(partial(_is_count, outcome))):
        outcome = replace(outcome, family=_family_of_counts(plan))
    if "exposure" in plan.roles and not outcome.family.link.takes_exposure:
        raise OptionError(
            f"exposure needs a log link, but this is a {outcome.family.name} model with the "
            f"{outcome.family.link} link. Pass family='poisson', or use offset= instead."
        )
    return outcome


def _survey(plan: Plan, over: Pass, outcome: Response | None) -> tuple[Any, ...]:
    """The features and the offsets with their steps learned, and then each part of `_Survey.run` by
    partition."""
    learned = _learn_steps(plan.expressions, over, partial(_weights, plan.roles, outcome))
    offsets = learned[len(plan.features) :]
    features = {
        code: replace(feature, expression=expression) if expression.steps else feature
        for (code, feature), expression in zip(plan.features.items(), learned, strict=False)
    }
    # A contrast of the caller's may not pickle, and the survey does not need it.
    portable = {
        code: replace(item, contrast=None) if item.categorical else item for code, item in features.items()
    }
    # A value that one cluster has would seem a spike, and take that cluster's residual away.
    spiky = [] if "clusters" in plan.roles else left_to_evidence(plan)
    asked = _Survey(portable, offsets, plan.group_columns, plan.roles, outcome, spiky, plan.optional)
    return features, offsets, *zip(*over(asked.run), strict=True)


def _learn(
    plan: Plan,
    types: Callable[[], Mapping[str, ColumnType]],
    count: Callable[[], RowCounts],
    over: Pass,
    choose: BinChooser,
    later: Callable[[Callable[[], Any]], Callable[[], Any]],
) -> Design:
    # Only trials and curves make the survey of the features wait for the response.
    waits = (
        len(plan.responses) > 1
        or "var_weights" in plan.roles
        or any(each.call for each in plan.features.values())
    )
    counted, response = later(count), later(partial(_learn_response, plan, over))
    surveyed = later(lambda: _survey(plan, over, response() if waits else None))
    counts, outcome = _with_rows(counted()), response()
    features, offsets, sizes, groups, found = surveyed()
    weigh = partial(_weights, plan.roles, outcome)
    grouping = settle_groups(plan.group_names, plan.group_columns, groups) if plan.group_columns else None
    if outcome.family.link.is_multiplicative and (offsets or "offset" in plan.roles):
        _check_log_offset(np.array(over(partial(_offset_ends, plan.roles, offsets))))
    observations = max(sum(sizes), counts.used)
    learn = partial(learn_term, family=outcome.family, n_groups=len(grouping.values) if grouping else 0)
    factors = {
        code: learn(feature, [part[at] for part in found], observations)
        for at, (code, feature) in enumerate(features.items())
        if code not in plan.candidates
    }
    candidates = {
        feature.expression.columns[0]: learn_candidate(
            feature, [part[at] for part in found], observations, code in plan.optional
        )
        for at, (code, feature) in enumerate(features.items())
        if code in plan.candidates
    }

    def outline(model: Layout) -> Design:
        return Design(plan.formula, counts, types(), outcome, model, offsets, plan.roles, grouping, None)

    factors = with_bins(plan, factors, outline, choose)
    coded = large_factors(plan, factors)
    model = model_layout(plan, factors, coded)
    layouts = {
        purpose: lay_out(terms, features, factors)
        for purpose, terms in plan.terms.items()
        if purpose != "model"
    }
    if plan.kmeans is not None:
        space, k = each_factor(layouts.get("segments", model)), int(plan.kmeans.k)
        read = partial(_weighted_matrix, space, weigh)
        matrices = Pieces(over, single=len(sizes) == 1).then(read)
        is_level = np.array([not term.numeric for term in space.spans for _ in range(term.start, term.stop)])
        segments = find_segments(matrices, is_level, k, plan.random_state)
        grouping = KMeansGroups.of(segments, space)
    return replace(
        outline(model),
        gating_layout=layouts.get("gating"),
        coded=coded,
        search=plan.search,
        candidates=candidates,
    )


def _is_count(outcome: Response, rows: FrameRows) -> bool:
    y = outcome.read(rows)[0]
    return bool((y == np.abs(np.rint(y))).all())


def _family_of_counts(plan: Plan) -> Family:
    """An offset is on the scale of the link, so only one that shows its logarithm settles the family."""
    nodes = walk(*(offset.tree for offset in plan.offsets))
    if not any(node in (Builtin("log"), Builtin("np.log")) for node in nodes):
        raise OptionError(
            f"{plan.response_name} holds counts, and the meaning of the offset depends on the family. Pass "
            "family='poisson' if it is the log of an exposure, or family='gaussian' to add it to the mean."
        )
    return resolve_family("poisson")


def _with_rows(counts: RowCounts) -> RowCounts:
    if not counts.total:
        raise DataError("The data have no rows.")
    if not counts.used:
        worst = sorted(counts.dropped.items(), key=lambda item: -item[1])[:5]
        reasons = ", ".join(f"{reason} ({count_rows(count)})" for reason, count in worst)
        raise DataError(f"No rows are left to fit: {reasons}. Fill in those values, or leave the column out.")
    return counts


def _weights(roles: Mapping[str, str], outcome: Response | None, rows: FrameRows) -> Floats:
    """How many rows each row stands for: its frequency weight times its trials."""
    weights = read_role(rows, roles, "freq_weights") if "freq_weights" in roles else None
    trials = None
    if outcome is not None and outcome.proportion:
        trials = read_role(rows, roles, "var_weights")
    elif outcome is not None and len(outcome.parts) == 2:
        trials = outcome.read(rows)[1]
    weights = np.ones(len(rows)) if weights is None else weights
    return weights if trials is None else weights * trials


def _learn_steps(expressions: Sequence[Expression], over: Pass, weigh: Weigh) -> tuple[Expression, ...]:
    """Each pass teaches every expression its next step, from the inside out."""
    learned = list(expressions)
    for done in range(max((len(item.steps) for item in learned), default=0)):
        waiting = {at: item for at, item in enumerate(learned) if len(item.steps) > done}
        parts = over(partial(_summarise, waiting, weigh))
        for at, item in waiting.items():
            if summaries := [part[at] for part in parts if part[at] is not None]:
                with explained(item):
                    learned[at] = item.learn(summaries[0][0], [summary for _, summary in summaries])
    return tuple(learned)


def _summarise(expressions: Mapping[int, Expression], weigh: Weigh, rows: FrameRows) -> dict[int, Any]:
    weights = weigh(rows)
    return {at: summarise(item, rows, weights) for at, item in expressions.items()}


@dataclass(frozen=True)
class _Survey:
    """What one pass learns of the features and the groups. Curves of the ``spiky`` features may have
    spikes. An ``optional`` one that cannot be read shows None."""

    features: Mapping[str, Feature]
    offsets: Sequence[Expression]
    groups: Sequence[str]
    roles: Mapping[str, str]
    outcome: Response | None
    spiky: Collection[str]
    optional: Collection[str]

    def run(self, rows: FrameRows) -> tuple[float, Any, list[Any]]:
        """A partition's number of cases, its groups, and what it shows of each feature."""
        for offset in self.offsets:
            checked_values(offset, rows, as_labels=False)
        weights, sums, found = _weights(self.roles, self.outcome, rows), None, list[Any]()
        for code, feature in self.features.items():
            spiky = (
                code in self.spiky and isinstance(feature.call, Shaping) and feature.call.looks_at_response
            )
            if spiky and sums is None and self.outcome:
                sums = response_sums(self.outcome, self.roles, self.offsets, rows)
            try:
                found.append(survey_term(feature, rows, weights, sums if spiky else None))
            except DataError:
                if code not in self.optional:
                    raise
                found.append(None)
        size = len(rows) if "sampling_weights" in self.roles else weights.sum()
        return float(size), survey_groups(self.groups, rows) if self.groups else None, found


def _offset_ends(
    roles: Mapping[str, str], terms: Sequence[Expression], rows: FrameRows
) -> tuple[float, float]:
    offset = summed_offset(rows, roles, terms)
    assert offset is not None
    return offset.min(), offset.max()


def _check_log_offset(ends: Floats) -> None:
    if np.ptp(ends) > MAX_LOG_OFFSET_RANGE:
        raise DataError(
            f"The offset runs from {ends.min():g} to {ends.max():g}, but it is added to the logarithm of "
            "the mean. If it is a time or a size, pass it as exposure= instead."
        )


def _weighted_matrix(layout: Layout, weigh: Weigh, rows: FrameRows) -> tuple[Floats, Floats]:
    return Recipe.prepare(layout, rows).build(rows.frame, rows.positions, None), weigh(rows)
