"""How much of a fit survives a change of rows.

What `stability` returns.
"""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mmstats.analysis.validation.methods import Origin, Procedure
from mmstats.analysis.validation.splits import Subsampler
from mmstats.analysis.validation.summary import STABILITY_PLOTS, StabilityDraws
from mmstats.arrays import Floats, Ints
from mmstats.display.blocks import Element, Paragraph, Table
from mmstats.display.numbers import count_of, format_group, format_number
from mmstats.display.plots.canvas import choose
from mmstats.display.summary import Summary
from mmstats.engine.moments import Moments
from mmstats.engine.problem import Problem
from mmstats.errors import (
    DataError,
    MMStatsError,
    MMStatsWarning,
    OptionError,
    require_probability,
    require_whole,
)
from mmstats.records.record import Record
from mmstats.results.base import Result
from mmstats.runtime.parallel import parallel_map

_MOST_TERMS_SHOWN = 40
_MOST_PAIRS_SHOWN = 10


class Stability(StabilityDraws):
    """The repeats of a fit on subsamples. Each ``*_draws`` has a row a subsample.

    Attributes
    ----------
    relevance, estimates
        The full fit's terms and weights.
    kept_draws, precision_draws
        A column a term. A dropped term has an infinite precision.
    weight_draws
        A column a coefficient: of each group for a multilevel fit, and of each model for a mixture. NaN marks
        a group or level that the subsample lacked.
    assignment_draws
        For a multilevel fit, the number of each group's model within that repeat; −1 if it was not drawn.
    failures
        The number of subsamples that could not be fitted, and have no row.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> found = mmstats.stability(mmstats.fit("bad ~ duration_months + age", credit), 10)
    >>> found.weight_draws.shape
    (10, 3)
    """

    def __repr__(self) -> str:
        return str(self.summary())

    def summary(self) -> Summary:
        """The terms kept most often, and for several models their number and the least settled pairs."""
        about = f"{count_of(len(self.kept_draws), 'subsample')}, each of {self.fraction:.0%} of the rows."
        blocks: list[Element] = [Paragraph(about + f" {self.failures} more failed." * bool(self.failures))]
        if len(self.relevance):
            blocks.append(self._term_table())
        if isinstance(self.estimates.index, pd.MultiIndex):
            shares = ", ".join(f"{count} in {share:.0%}" for count, share in self.n_models.items())
            blocks.append(Paragraph(f"Number of models: {shares}."))
        else:
            blocks.append(self._weight_table())
        if self.assignment_draws is not None:
            blocks += self._pair_tables()
        return Summary("Stability under resampling", blocks)

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw "frequency" (the default), "weights" or "together", and return its axes."""
        return choose(STABILITY_PLOTS, self, kind, ax=ax, **options)

    def _term_table(self) -> Table:
        table = self.terms.sort_values("frequency", ascending=False, kind="stable")
        rows = [
            [name, "kept" if kept else "dropped", f"{share:.0%}", *map(format_number, precisions)]
            for name, kept, share, *precisions in table.head(_MOST_TERMS_SHOWN).itertuples()
        ]
        titles = ["", "Full fit", "Kept in", *table.columns[2:].str.replace("precision_", "Precision ")]
        notes = ["A useless term can be kept often too, strongly shrunken: look at its precision."]
        notes += [f"{len(table) - len(rows):,} more are in .terms."] * (len(table) > len(rows))
        return Table("Terms", titles, rows, "ll" + "r" * (len(titles) - 2), notes)

    def _weight_table(self) -> Table:
        table = self.weights
        most = (self.weight_draws.dropna(axis=1, how="all") != 0).mean().nlargest(_MOST_TERMS_SHOWN).index
        rows = [
            [name, *map(format_number, values)]
            for name, *values in table[table.index.isin(most)].itertuples()
        ]
        notes = [f"{len(table) - len(rows):,} more are in .weights."] * (len(table) > len(rows))
        titles = ["", "Estimate", "SD", *table.columns[2:]]
        return Table("Weights", titles, rows, "l" + "r" * (len(titles) - 1), notes)

    def _pair_tables(self) -> list[Element]:
        groups = list(map(format_group, self.together.index))
        first, second = np.triu_indices(len(groups), 1)
        shares = self.together.to_numpy()[first, second]
        rows = [
            [groups[first[pair]], groups[second[pair]], f"{shares[pair]:.0%}"]
            for pair in np.argsort(np.abs(shares - 0.5), kind="stable")[:_MOST_PAIRS_SHOWN]
            if not np.isnan(shares[pair])
        ]
        notes = [
            "A subsample has less power to part two groups than the full fit. All pairs are in .together."
        ]
        return (
            [Table("Least settled pairs", ["Group", "Group", "Together in"], rows, "llr", notes)]
            if rows
            else []
        )


def stability(
    result: Result,
    resamples: int = 100,
    *,
    fraction: float = 0.5,
    quantiles: Any = (0.05, 0.5, 0.95),
    random_state: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
) -> Stability:
    """Repeat the whole fit on random subsamples, and see which terms, weights and merges hold.

    Rows are drawn without replacement, since repeated rows would make equal groups look different. Each group
    gives its share, and clusters stay whole.

    Parameters
    ----------
    result
        What `fit` returned, with its rows.
    resamples
        The number of subsamples.
    fraction
        The share of the rows in each. Halves scatter about the full fit as far as that lies from the truth,
        but have less power to keep a term or to part two groups. The note takes 90 rows of 103.
    quantiles
        The levels to report for the weights and precisions.
    random_state
        The seed of the subsamples. The answer does not depend on ``n_jobs``.
    n_jobs
        The number of processes; -1 means one a core.
    progress
        Whether to show a progress bar. By default, as the fit's control says.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> found = mmstats.stability(mmstats.fit("bad ~ duration_months + age", credit), 20)
    >>> float(found.frequency["duration_months"])
    1.0
    """
    levels = _check(result, resamples, fraction, quantiles)
    control = replace(result.options, random_state=random_state).control
    procedure = Procedure.of(result, "stability()")
    sample = result._sample("stability()")
    finds_groups = procedure.specification.plan.finds_groups
    problem = result._training("stability()").problem
    reference = _Reference.of(result.record, problem, sample.groups if finds_groups else None)
    known_groups = None if finds_groups else sample.groups
    repeats = sample.freq_weights if "freq_weights" in result.design.roles else None
    subsampler = Subsampler.of(len(sample.y), fraction, known_groups, sample.clusters, repeats)
    outcomes = parallel_map(
        partial(_repeat, procedure, subsampler, reference),
        np.random.SeedSequence(random_state).spawn(resamples),
        n_jobs=n_jobs,
        control=control if progress is None else replace(control, progress=progress),
        description="Resampling",
    )
    draws = {number: draw for number, draw in enumerate(outcomes) if isinstance(draw, _Draw)}
    if failures := [outcome for outcome in outcomes if isinstance(outcome, str)]:
        message = (
            f"{len(failures)} of {resamples} subsamples could not be fitted. Raise fraction. {failures[0]}"
        )
        if not draws:
            raise DataError(message)
        warnings.warn(message, MMStatsWarning, stacklevel=2)
    return _collect(result, reference, draws, fraction, levels, len(failures))


@dataclass(frozen=True)
class _Reference:
    """The full fit, by which a repeat's models are recognised.

    A *unit* is a group, a mixture's component, or the one model. ``coefs`` has a row for each. ``groups``
    has each row's group, if the fit found them. A mixture has the ``moments`` of the columns.
    """

    columns: pd.Index
    aliased: tuple[int, ...]
    units: pd.Index | None
    coefs: Floats
    groups: Ints | None = None
    moments: Moments | None = None

    @classmethod
    def of(cls, record: Record, problem: Problem, groups: Ints | None) -> "_Reference":
        """``groups`` has each row's, if the fit found them itself."""
        known, scoring = partial(cls, pd.Index(record.design.columns), record.columns.aliased), record.scoring
        if scoring.is_single:
            return known(None, scoring.coefs)
        if scoring.assignment is None:
            return known(pd.Index(scoring.labels, name="model"), scoring.coefs, moments=problem.moments)
        return known(record.design.group_labels, scoring.coefs[scoring.assignment], groups)

    def match(self, procedure: Procedure, repeat: Result, coefs: Floats) -> Ints:
        """For each unit, its model in the repeat, or −1 if the subsample lacked it."""
        if self.units is None:
            return np.zeros(1, dtype=np.intp)
        if self.moments is not None:
            # Components come in any order, so take the one with the nearest linear predictor.
            gaps = self.coefs[:, None] - np.nan_to_num(coefs)
            return np.argmin(
                (gaps @ self.moments.mean) ** 2 + np.vecdot(gaps @ self.moments.cov, gaps), axis=1
            )
        scoring = repeat.record.scoring
        if self.groups is not None:
            # A repeat draws new segments, so take the model that gets most of each old segment's rows.
            labels = repeat.augment(procedure.frame, "nan", **procedure.arguments(repeat))[".model"]
            models = pd.Index(scoring.labels).get_indexer(labels)
            return pd.crosstab(self.groups, models).idxmax(axis=1).to_numpy()
        return np.append(scoring.assignment, -1)[scoring.design.group_labels.get_indexer(self.units)]


@dataclass(frozen=True)
class _Draw:
    """One repeat: ``coefs`` and ``models`` have an entry for each unit."""

    relevance: pd.DataFrame
    coefs: Floats
    models: Ints
    n_models: int


def _check(result: Any, resamples: Any, fraction: Any, quantiles: Any) -> tuple[float, ...]:
    if not isinstance(result, Result):
        raise OptionError(f"stability takes a result of mmstats.fit, not {type(result).__name__}.")
    require_whole("resamples", resamples, 2)
    require_probability("fraction", fraction)
    levels = list(quantiles) if pd.api.types.is_list_like(quantiles) else [quantiles]
    if not levels or not all(isinstance(level, Real) and 0 <= float(level) <= 1 for level in levels):
        raise OptionError(f"quantiles must be numbers from 0 to 1, not {quantiles!r}.")
    return tuple(sorted(set(map(float, levels))))


def _repeat(
    procedure: Procedure, subsampler: Subsampler, reference: _Reference, seed: np.random.SeedSequence
) -> _Draw | str:
    """One repeat, or the reason why it failed."""
    rows, freq_weights = subsampler.draw(np.random.default_rng(seed))
    try:
        repeat = procedure.fit(rows, freq_weights=freq_weights)
    except MMStatsError as error:
        return str(error)
    params = pd.DataFrame(repeat.params, copy=True)
    params.iloc[_undetermined(repeat.record, reference.aliased)] = np.nan
    coefs = params.reindex(reference.columns).to_numpy().T
    models = reference.match(procedure, repeat, coefs)
    own = np.where(models[:, None] >= 0, coefs[models], np.nan)
    return _Draw(repeat.relevance[["kept", "precision"]], own, models, len(coefs))


def _undetermined(record: Record, always: tuple[int, ...]) -> Ints:
    """The columns whose coefficients mean something else in a subsample: it may lack some level, and has its
    own knots and bins."""
    term_of = record.per_column(record.term_names)
    lost = np.isin(np.arange(len(term_of)), list(set(record.columns.aliased) - set(always)))
    # Without its reference level, a factor's other levels and the intercept all shift.
    if len(shifted := term_of[lost & (record.columns.mean != 0)]):
        lost |= np.isin(term_of, [*shifted, "Intercept"])
    layout = record.design.layout
    if shaped := layout.columns_of({code for code, factor in layout.terms.items() if factor.is_shaped}):
        lost[list(shaped)], lost[term_of == "Intercept"] = True, True
    return np.flatnonzero(lost)


def _collect(
    result: Result,
    reference: _Reference,
    draws: dict[int, _Draw],
    fraction: float,
    levels: tuple[float, ...],
    failures: int,
) -> Stability:
    index = pd.Index(list(draws), name="resample")
    relevance = result.relevance.drop(index="Intercept", errors="ignore")

    def by_term(name: str) -> pd.DataFrame:
        return pd.DataFrame([draw.relevance[name] for draw in draws.values()], index)[relevance.index]

    columns, assignments = reference.columns.rename("column"), None
    if reference.units is not None:
        units = reference.units.to_flat_index()
        columns = pd.MultiIndex.from_product([units, columns], names=[units.name or "group", "column"])
        if reference.moments is None:
            assignments = pd.DataFrame([draw.models for draw in draws.values()], index, reference.units)
    return Stability(
        relevance=relevance,
        estimates=pd.Series(reference.coefs.ravel(), columns),
        kept_draws=by_term("kept"),
        precision_draws=by_term("precision"),
        weight_draws=pd.DataFrame(np.array([draw.coefs.ravel() for draw in draws.values()]), index, columns),
        n_models_draws=pd.Series([draw.n_models for draw in draws.values()], index, name="n_models"),
        assignment_draws=assignments,
        fraction=fraction,
        quantiles=levels,
        failures=failures,
        origin=Origin.of(result),
    )
