"""The procedures that are set side by side, and what each predicts for one split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats
from mmstats.encoding import Encoded
from mmstats.errors import MMStatsError
from mmstats.records.record import Record
from mmstats.scoring.mixtures import log_densities
from mmstats.validation.refit import Procedure
from mmstats.validation.splits import Split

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
    done: dict[Procedure, Forecast] = {}
    for name, procedure in methods.items():
        if procedure not in done:
            try:
                done[procedure] = _forecast(procedure, split, with_density)
            except MMStatsError as error:
                raise type(error)(f"Split {number}, {TITLES[name]}: {error}") from error
    found = {name: done[procedure] for name, procedure in methods.items()}
    # Own intercepts are fitted as unmerged groups, which share all else, but they are one model.
    return found | {name: replace(found[name], n_models=1) for name in found.keys() & {"intercepts"}}


def _forecast(procedure: Procedure, split: Split, with_density: bool) -> Forecast:
    result = procedure.fit(split.train(len(procedure.frame)))
    rows = procedure.frame.take(split.test)
    encoded = result.design.encode(
        rows, unseen="pooled", response=with_density, **procedure.arguments(result)
    )
    return Forecast(
        predictor=np.where(encoded.complete, result.record.scoring.predictor(encoded), np.nan),
        unseen=np.zeros(len(rows), dtype=bool) if encoded.groups is None else encoded.groups < 0,
        log_density=_log_density(result.record, encoded) if with_density else None,
        n_models=len(result.record.models),
        converged=bool(result.converged),
    )


def _log_density(record: Record, encoded: Encoded) -> Floats:
    """The log density that a mixture or one model gives each response, before it has seen any of them."""
    logs = log_densities(record.scoring, record.dispersions, encoded)
    with np.errstate(all="ignore"):
        return special.logsumexp(logs + np.log(record.scoring.chances(encoded)), axis=0)
