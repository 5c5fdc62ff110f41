"""`cross_validate`: the whole procedure, repeated in each fold beside its rivals."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from mmstats.api import fit
from mmstats.arrays import Floats, Ints
from mmstats.checks import require_probability
from mmstats.display.numbers import count_of
from mmstats.encoding import Design, Sample, caller_namespace
from mmstats.errors import DataError, OptionError
from mmstats.families import Family
from mmstats.parallel import parallel_map
from mmstats.records.training import total_offset
from mmstats.results.base import Result
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.results.multilevel.verdict import missed_curve_advice
from mmstats.scoring.metrics import HeldOutRows
from mmstats.validation.holdout import hold_out
from mmstats.validation.methods import TITLES, Forecast, forecast_split, rivals
from mmstats.validation.origin import Origin
from mmstats.validation.refit import Procedure
from mmstats.validation.result import CrossValidation
from mmstats.validation.splits import Scheme, Split, make_scheme, row_values, spelt_out
from mmstats.validation.tables import ScoredSplits


def cross_validate(
    model: Result | str,
    data: Any = None,
    groups: Any = None,
    *,
    cv: Any = None,
    repeats: int | None = None,
    test_size: float | None = None,
    holdout: Any = None,
    split_by: Any = None,
    min_gain: float = 0.005,
    level: float = 0.95,
    n_jobs: int | None = None,
    progress: bool | None = None,
    random_state: int | None = None,
    **options: Any,
) -> CrossValidation:
    """Score a fit on rows that it never saw, beside simpler methods, and say whether segmenting pays.

    Everything is learned again in each fold: transforms, k-means, combination, selection and merging.

    Parameters
    ----------
    model
        A result that still has its rows, or a formula.
    data, groups, **options
        With a formula, the arguments of `fit`.
    cv
        A number of folds (5 by default); "random" for repeated random splits; "groups", or the name of a
        column such as "hospital", to leave out each of those in turn; an array of fold labels, or a column
        with "fold" in its name; a scikit-learn splitter; or (train, test) positions.
    repeats
        How often to draw the folds (once), or the random splits (50 times).
    test_size
        The share that a random split holds out (0.3).
    holdout
        Instead of ``cv``: a table of new rows, or a column or array that is true for the rows to hold out.
    split_by
        A column or array of labels, such as hospitals, whose rows are held out together: without ``cv``, each
        in turn if they are at most 30. A splitter gets it as ``groups``. Left out, the fit's clusters stay
        together.
    min_gain
        The share of the deviance that own intercepts, and then own slopes, must each save to be worth it.
    level
        The confidence level of the intervals.
    n_jobs
        Processes; -1 means one a core. Inside ``joblib.parallel_config(backend="dask")``, the cluster works.
    progress
        Whether to show a progress bar. By default, as the fit's ``control`` says.
    random_state
        The seed of the splits and, with a formula, of the fit. By default, the fit's.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> found = mmstats.cross_validate("bad ~ duration_months + age", credit, groups="checking_status")
    >>> found.methods
    ['pooled', 'intercepts', 'separate', 'partial', 'multimodel']
    >>> found.verdict.advice
    'own intercepts'
    """
    _check(min_gain, level, holdout, cv=cv, repeats=repeats, test_size=test_size, split_by=split_by)
    if isinstance(model, str):
        options["random_state"] = random_state
        if options.get("namespace") is None:
            options["namespace"] = caller_namespace(1)
        model = fit(model, data, groups, **options)
    elif not isinstance(model, Result):
        raise OptionError(f"cross_validate takes a result of fit, or a formula, not {type(model).__name__}.")
    elif data is not None or groups is not None or options:
        name = "data" if data is not None else "groups" if groups is not None else next(iter(options))
        raise OptionError(
            f"A result is validated as it was fitted, so {name} does not apply. Pass new rows as holdout=, "
            "or pass the formula instead of the result."
        )
    procedure = Procedure.of(model, "Cross-validation")
    design, sample = model.design, model._sample("Cross-validation")
    notes: list[str] = []
    if holdout is not None:
        design, sample, scheme, notes = hold_out(design, sample, holdout)
        procedure = Procedure.learned(design, sample, model.options)
    else:
        settings = (
            procedure.options
            if random_state is None
            else procedure.changed(random_state=random_state).options
        )
        events = _events(design.family, sample)
        cv, split_by = spelt_out(sample, cv, repeats, split_by)
        scheme = make_scheme(sample, events, cv, repeats, test_size, split_by, settings.random_state)
    n = len(sample.y)
    unprunable = min(split.n_train(n) for split in scheme.splits) > len(design.columns)
    methods = rivals(procedure, unprunable, model.record.columns.has_constant)
    control = model.options.control
    forecasts = parallel_map(
        partial(forecast_split, methods),
        enumerate(scheme.splits, 1),
        n_jobs=n_jobs,
        control=control if progress is None else replace(control, progress=progress),
        description="Cross-validating",
        unit="split",
    )
    scored = _gather(model.record.family, design, sample, scheme, split_by, forecasts)
    n_models = len(model.record.models)
    return CrossValidation(
        design.formula,
        scheme.description,
        n_models,
        1 - level,
        min_gain,
        (*notes, *_notes(scored)),
        scored,
        Origin.of(model),
        getattr(model, "n_slope_sets", 1),
        "".join(missed_curve_advice(model.record)),
        _evaluation(procedure, scheme.splits),
    )


def _check(min_gain: Any, level: Any, holdout: Any, **splitting: Any) -> None:
    if not (isinstance(min_gain, Real) and 0 <= float(min_gain) < 1):
        raise OptionError(f"min_gain is a share of the deviance, from 0 to below 1, not {min_gain!r}.")
    require_probability("level", level)
    for name, value in splitting.items():
        if holdout is not None and value is not None:
            raise OptionError(f"holdout is the only split, so {name} does not apply. Leave one of them out.")


def _evaluation(procedure: Procedure, splits: Sequence[Split]) -> Evaluation | None:
    """Folds are drawn from one population, but a holdout or a later period may be another."""
    size = len(procedure.frame)
    if splits[1:] and not all(each.is_forecast(size) for each in splits):
        return None
    result = procedure.fit(splits[-1].train(size))
    return result.evaluate(procedure.frame.take(splits[-1].test), **procedure.arguments(result))


def _product(sample: Sample, *names: str) -> Floats:
    factors = (getattr(sample, name) for name in names)
    return np.prod([np.ones(len(sample.y)), *(factor for factor in factors if factor is not None)], axis=0)


def _events(family: Family, sample: Sample) -> Floats | None:
    """What the folds should share evenly: events, or the positive values of a response with many zeros."""
    if family.counts_events:
        return sample.y * _product(sample, "freq_weights", "trials", "var_weights")
    return (sample.y > 0).astype(float) if family.has_zeros else None


def _gather(
    family: Family,
    design: Design,
    sample: Sample,
    scheme: Scheme,
    split_by: Any,
    forecasts: Sequence[Mapping[str, Forecast]],
) -> ScoredSplits:
    """Put the splits end to end. A row that any method could not predict is left out for all."""

    def joined(method: str, field: str) -> Any:
        return np.concatenate([getattr(forecast[method], field) for forecast in forecasts])

    methods, splits, n = list(forecasts[0]), scheme.splits, len(sample.y)
    predictors = {method: joined(method, "predictor") for method in methods}
    good = np.isfinite(list(predictors.values())).all(axis=0)
    if not good.any():
        raise DataError("No held-out row could be predicted. Check that the formula is defined for new rows.")
    rows = np.concatenate([split.test for split in splits])[good]
    fold = np.repeat(np.arange(len(splits)), [len(split.test) for split in splits])[good]
    offset = total_offset(sample)
    held = HeldOutRows(
        family=family,
        y=sample.y[rows],
        weight=_product(sample, "freq_weights", "trials", "var_weights")[rows],
        count=_product(sample, "freq_weights", "trials")[rows],
        rows=_product(sample, "freq_weights")[rows],
        offset=np.zeros(len(rows)) if offset is None else offset[rows],
        fold=fold,
        sets=np.zeros(len(rows), dtype=np.intp),
        size=1,
    )
    groups, labels = sample.groups, design.group_labels
    if groups is None and split_by is not None:
        groups, labels = pd.factorize(row_values(sample, split_by, "split_by"), sort=True)
    clusters = np.arange(n) if sample.clusters is None else sample.clusters
    unseen = joined(methods[-1], "unseen")[good]
    with_density = forecasts[0][methods[0]].log_density is not None
    return ScoredSplits(
        held=held,
        index=sample.index,
        positions=rows,
        groups=None if groups is None else groups[rows],
        group_labels=labels,
        clusters=clusters[rows],
        units=_units(scheme, sample.groups if unseen.all() else None, clusters)[rows],
        unseen=unseen,
        predictors={method: values[good] for method, values in predictors.items()},
        log_densities={method: joined(method, "log_density")[good] for method in methods if with_density},
        splits=_split_table(scheme, n, forecasts),
    )


def _units(scheme: Scheme, new_groups: Ints | None, clusters: Ints) -> Ints:
    """Where whole groups or blocks are held out, the question is about new ones, and they are the units."""
    blocks = new_groups if scheme.together is None else scheme.together
    return clusters if blocks is None or len(scheme.splits) == 1 else blocks


def _split_table(scheme: Scheme, n: int, forecasts: Sequence[Mapping[str, Forecast]]) -> pd.DataFrame:
    rows = [
        (number, method, split.repeat + 1, split.n_train(n), len(split.test), one.n_models, one.converged)
        for number, (split, forecast) in enumerate(zip(scheme.splits, forecasts, strict=True), 1)
        for method, one in forecast.items()
    ]
    names = ["fold", "method", "repeat", "n_train", "n_test", "n_models", "converged"]
    return pd.DataFrame(rows, columns=names).set_index(["fold", "method"])


def _notes(scored: ScoredSplits) -> tuple[str, ...]:
    notes = []
    if scored.unseen.any() and not scored.unseen.all():
        rows = count_of(len(np.unique(scored.positions[scored.unseen])), "row")
        notes.append(f"For {rows}, the training rows lacked the group, so the common coefficients were used.")
    if lost := int(scored.splits["n_test"].groupby("fold").first().sum()) - len(scored.positions):
        notes.append(f"Some method had no prediction for {count_of(lost, 'held-out row')}, left out for all.")
    failures = (~scored.splits["converged"]).groupby("method", sort=False).sum()
    notes += [
        f"The fit of {TITLES[str(method)]} did not converge in {count_of(count, 'split')}."
        for method, count in failures[failures > 0].items()
    ]
    return tuple(notes)
