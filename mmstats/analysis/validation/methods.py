"""The procedures that are set side by side, and what each predicts for one split.

Which fit a validation is of.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from mmstats.analysis.validation.splits import Split
from mmstats.arrays import Bools, Floats
from mmstats.design.sample import Encoded
from mmstats.errors import MMStatsError
from mmstats.fitting.specification import Procedure
from mmstats.records.record import Record
from mmstats.scoring.model import ScoringModel
from mmstats.tables.prediction import log_densities

TITLES = {
    "null": "intercept only",
    "unpruned": "all terms, unpruned",
    "model": "this model",
    "pooled": "one pooled model",
    "intercepts": "own intercepts",
    "separate": "separate models",
    "partial": "partial pooling",
    "multimodel": "adequate multimodel",
}


@dataclass(frozen=True, eq=False)
class Forecast:
    """One fit's predictions of held-out rows. ``predictor`` is linear and has no offset; it is NaN where
    there is none. ``unseen`` marks rows whose group the fit lacked."""

    predictor: Floats
    unseen: Bools
    log_density: Floats | None
    n_models: int
    converged: bool


def rivals(procedure: Procedure, unprunable: bool, has_constant: bool) -> dict[str, Procedure]:
    """The methods by name: the baseline first, and the caller's own last."""
    options = procedure.options
    if options.components is not None:
        pooled = procedure.pooled().changed(components=None, gating=None, concentration=1.0)
        return {"pooled": pooled, "multimodel": procedure}
    if procedure.grouped:
        methods = {"pooled": procedure.pooled()}
        if has_constant:
            select = "laplace" if options.select == "diagonal" else options.select
            methods["intercepts"] = procedure.changed(
                vary=("Intercept",), intercepts="merged", merge=False, shrink=True, select=select, null="chi2"
            )
        for name, shrink in (("separate", False), ("partial", True)):
            same = not options.merge and options.shrink == shrink and options.vary is None
            methods[name] = procedure if same else procedure.changed(merge=False, shrink=shrink, vary=None)
        return methods | {"multimodel": procedure}
    plain = procedure.changed(select=False, keep=(), precision={}, min_log_bayes_factor=0.0)
    methods = {
        "null": replace(
            plain.changed(signs={}), plan=replace(plain.plan, terms={"model": ((),)}, features={})
        )
    }
    if options.select and unprunable:
        methods["unpruned"] = plain
    return methods | {"model": procedure}


def forecast_split(methods: Mapping[str, Procedure], numbered: tuple[int, Split]) -> dict[str, Forecast]:
    """Fit each method to a split's training rows, and predict its test rows."""
    number, split = numbered
    with_density = any(procedure.options.components is not None for procedure in methods.values())
    frame = next(iter(methods.values())).frame
    train, test = frame.take(split.train(len(frame))), frame.take(split.test)
    done: dict[Procedure, Forecast] = {}
    # The unpruned fit comes last, since the model has usually made it on its way.
    for name in sorted(methods, key="unpruned".__eq__):
        if (procedure := methods[name]) in done:
            continue
        try:
            result = procedure.fit_frame(train)
            encoded = result.design.encode(
                test, unseen="pooled", response=with_density, **procedure.arguments(result)
            )
        except MMStatsError as error:
            raise type(error)(f"Split {number}, {TITLES[name]}: {error}") from error
        record = result.record
        done[procedure] = Forecast(
            predictor=_predictor(record.scoring, encoded),
            unseen=np.zeros(len(test), dtype=bool) if encoded.groups is None else encoded.groups < 0,
            log_density=_log_density(record, encoded) if with_density else None,
            n_models=len(record.models),
            converged=bool(result.converged),
        )
        if name == "model" and "unpruned" in methods and (plain := _maximum_likelihood(record)):
            done[methods["unpruned"]] = replace(
                done[procedure], predictor=_predictor(plain, encoded), converged=True
            )
        # Its rows must go before the next fit's are built.
        del result
    found = {name: done[procedure] for name, procedure in methods.items()}
    # Own intercepts are fitted as unmerged groups, which share all else, but they are one model.
    return found | {name: replace(found[name], n_models=1) for name in found.keys() & {"intercepts"}}


def _maximum_likelihood(record: Record) -> ScoringModel | None:
    """What ``select=False`` would fit, if the record's own unpruned estimate is sure to be that: the one
    maximum of the same likelihood, without a penalty or a constraint."""
    design, estimate = record.design, record.models[0].estimate
    if (
        estimate is None
        or not estimate.converged
        or any((estimate.pending, estimate.separated, estimate.is_firth, design.coded, record.options.signs))
        or any((record.totals.sampled, design.family.needs_alpha, design.family.is_restricted))
        or any(factor.is_shaped for factor in design.factors.values())
        or record.columns.rank < len(design.columns)
    ):
        return None
    return record.scoring.with_one(estimate.coefs)


def _predictor(scoring: ScoringModel, encoded: Encoded) -> Floats:
    return np.where(encoded.complete, scoring.predictor(encoded), np.nan)


def _log_density(record: Record, encoded: Encoded) -> Floats:
    """The log density that a mixture or one model gives each response, before it has seen any of them."""
    logs = log_densities(record.scoring, record.dispersions, encoded)
    with np.errstate(all="ignore"):
        return special.logsumexp(logs + np.log(record.scoring.chances(encoded)), axis=0)


# The same rows in another order, or on Dask, give the same fit to about this share of its largest number.
_AGREEMENT = 1e-6


@dataclass(frozen=True, eq=False)
class Origin:
    """What a fit was asked and what it found, both of which outlast saving. Other rows give other numbers."""

    settings: dict[str, Any]
    found: tuple[Floats, ...]

    @classmethod
    def of(cls, result: Any) -> "Origin":
        """The origin of any kind of result."""
        design, options = result.design, result.options.changed()
        settings = {"formula": design.formula, "family": design.family.name, "groups": design.group_name}
        # These two matter only if they change what is found.
        settings |= {name: options[name] for name in options if name not in ("control", "random_state")}
        return cls(settings, (np.array([result.nobs]), np.array([result.llf]), result.record.scoring.coefs))

    def difference(self, other: "Origin") -> str | None:
        """In words, or None for the same fit."""
        for name in self.settings | other.settings:
            if self.settings.get(name) != other.settings.get(name):
                return f"they differ in {name}"
        for mine, theirs in zip(self.found, other.found, strict=True):
            if mine.shape != theirs.shape or np.abs(mine - theirs).max() > _AGREEMENT * np.abs(mine).max():
                return "they differ in their rows, weights or seed"
        return None
