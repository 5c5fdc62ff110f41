"""How much of a fit survives a change of rows."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.checks import require_probability, require_whole
from mmstats.encoding import Sample
from mmstats.engine.moments import Moments
from mmstats.errors import DataError, MMStatsError, MMStatsWarning, OptionError
from mmstats.parallel import parallel_map
from mmstats.records.record import Record
from mmstats.records.training import Training
from mmstats.results.base import Result
from mmstats.validation.origin import Origin
from mmstats.validation.refit import Procedure
from mmstats.validation.stability_result import Stability
from mmstats.validation.subsamples import Subsampler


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
    reference = _Reference.of(result.record, result._training("stability()"), sample)
    known_groups = None if procedure.plan.finds_groups else sample.groups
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
    def of(cls, record: Record, training: Training, sample: Sample) -> "_Reference":
        known, scoring = partial(cls, pd.Index(record.design.columns), record.columns.aliased), record.scoring
        if scoring.is_single:
            return known(None, scoring.coefs)
        if scoring.assignment is None:
            return known(
                pd.Index(scoring.labels, name="model"), scoring.coefs, moments=training.problem.moments
            )
        groups = sample.groups if sample.plan and sample.plan.finds_groups else None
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
    if shaped := layout.columns_of({code for code, factor in layout.factors.items() if factor.is_shaped}):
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
