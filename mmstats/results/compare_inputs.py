"""Gaussians, our results and statsmodels results, read into one form for comparing."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.discrete import discrete_model as discrete
from statsmodels.genmod.generalized_estimating_equations import GEE
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import GLS, OLS, WLS

from mmstats.arrays import Floats
from mmstats.encoding.coding import Coding, formulaic_coding, layout_coding, patsy_coding, plain_coding
from mmstats.engine.linalg import solve
from mmstats.errors import DataError, OptionError, UnavailableError
from mmstats.families import link_name
from mmstats.inference.contrasts import (
    ComparedEstimate,
    Sandwich,
    cluster_grams,
    unknown_directions,
    worth_listing,
)
from mmstats.inference.termwise import describe_sandwich
from mmstats.results.base import Result
from mmstats.results.context import Context
from mmstats.results.model import ModelResult
from mmstats.similarity import Gaussian

_LINEAR = (OLS, WLS, GLS)
_DISCRETE_LINKS = {
    discrete.Logit: "logit",
    discrete.Probit: "probit",
    discrete.Poisson: "log",
    discrete.NegativeBinomial: "log",
    discrete.NegativeBinomialP: "log",
    discrete.GeneralizedPoisson: "log",
}
_FLAGS = {"True": "1", "False": "0"}


@dataclass(frozen=True)
class Fitted:
    """What is None is unknown. ``centre`` is the average row of the design. ``variance`` is the residual
    variance of a plain linear model."""

    compared: ComparedEstimate
    coding: Coding
    named: bool = True
    link: str | None = None
    response: str | None = None
    event: str | None = None
    rows: float | None = None
    centre: Floats | None = None
    variance: float | None = None


def is_fit(given: Any) -> bool:
    """Whether this is a result, ours or statsmodels'."""
    return isinstance(given, Result) or (hasattr(given, "params") and hasattr(given, "model"))


def read_fit(given: Any, label: str) -> Fitted:
    """Read one argument of `compare`. Messages call it ``label``."""
    if isinstance(given, Gaussian):
        return _of_gaussian(given)
    if isinstance(given, ModelResult):
        return _with_rounding(_of_ours(given))
    if isinstance(given, Result):
        raise OptionError(
            f"{label} is a {type(given).__name__}, which holds several models. Its own comparisons has their "
            "tests; to compare one of them with another fit, pass result.models['M1']."
        )
    if not is_fit(given):
        raise OptionError(
            f"{label} has the type {type(given).__name__}. Give a Gaussian, or a fitted mmstats or "
            "statsmodels result."
        )
    return _with_rounding(_of_statsmodels(given, label))


def _with_rounding(fit: Fitted) -> Fitted:
    """A perfect fit's variances are smaller than the rounding in its coefficients, which is no evidence."""
    compared = fit.compared
    rounding = 1e-13 * np.linalg.norm(compared.coefs * compared.scale) / compared.scale
    return replace(fit, compared=replace(compared, cov=compared.cov + np.diag(rounding**2)))


def _of_gaussian(given: Gaussian) -> Fitted:
    variances = np.diag(given.cov)
    known = np.isfinite(variances)
    compared = ComparedEstimate(
        np.where(known, given.mean, 0),
        np.where(np.isfinite(given.cov), given.cov, 0),
        np.eye(len(known))[:, ~known],
        1 / np.sqrt(np.where(known & (variances > 0), variances, 1)),
    )
    return Fitted(compared, plain_coding(given.names or range(len(known))), named=given.names is not None)


def _of_ours(result: ModelResult) -> Fitted:
    context, record, estimate = result.context, result.record, result.inference.estimate
    basis, moments, design = context.basis, context.moments, context.design
    rows, sandwich = record.total(context.totals.rows), None
    measured = not np.isnan(estimate.cov).any()
    if context.options.asks_sandwich and measured:
        clusters = (estimate.df_tests or 0) + 1 if estimate.cov_type == "cluster" else None
        correction = clusters / (clusters - 1) * (rows - 1) / (rows - estimate.rank) if clusters else 1.0
        sandwich = Sandwich(clusters or rows, estimate.rank, correction)
        if result.training is not None:
            problem = result.training.problem
            sandwich = describe_sandwich(problem, record.units, estimate.coefs, clusters, correction, False)
        if sandwich.root is not None:
            sandwich = replace(sandwich, root=basis.to_user @ sandwich.root)
    null = np.hstack([basis.to_user @ estimate.null, _aliases(context)])
    compared = ComparedEstimate(
        result.inference.params,
        basis.user_cov(np.nan_to_num(estimate.cov)),
        unknown_directions(null, sandwich) if measured else np.eye(len(design.columns)),
        _sizes(np.diag(moments.cov) + moments.mean**2),
        estimate.df_tests if estimate.df_tests and sandwich is None else np.inf,
        sandwich,
    )
    linear = (context.family.name, context.family.link.name, estimate.cov_type) == (
        "gaussian",
        "identity",
        "nonrobust",
    )
    event = None if design.response_levels is None else str(design.response_levels[1])
    return Fitted(
        compared,
        layout_coding(design.layout),
        link=context.family.link.name,
        response=design.response,
        event=event and _FLAGS.get(event, event),
        rows=rows,
        centre=moments.mean,
        variance=estimate.dispersion if linear and measured else None,
    )


def _aliases(context: Context) -> Floats:
    """For each aliased column, the change of the coefficients that changes no prediction."""
    basis, moments, aliased = context.basis, context.moments, list(context.basis.aliased)
    cov = moments.cov if basis.has_constant else moments.cov + np.outer(moments.mean, moments.mean)
    working = solve(basis.matrix.T @ cov @ basis.matrix, cov[aliased] @ basis.matrix)
    if basis.has_constant:
        working[:, 0] = moments.mean[aliased]
    return np.eye(len(cov))[:, aliased] - basis.to_user @ working.T


def _sizes(squares: Floats) -> Floats:
    return np.sqrt(np.where(squares > 0, squares, 1))


def _of_statsmodels(result: Any, label: str) -> Fitted:
    model = result.model
    link = _link(result, label)
    # A count model's dispersion comes after its coefficients.
    width = len(result.params) - getattr(model, "k_extra", 0)
    coefs, cov = np.asarray(result.params)[:width], np.asarray(result.cov_params())[:width, :width]
    converged = getattr(result, "mle_retvals", {}).get("converged", getattr(result, "converged", True))
    if not (converged and np.isfinite(coefs).all() and np.isfinite(cov).all()):
        raise DataError(
            f"{label} did not converge, or has no finite covariance, so no test of it would be true. Refit "
            "it with more iterations or fewer terms, or with mmstats.fit."
        )
    rows = float(getattr(model, "wnobs", result.nobs))
    null, scale, centre = _geometry(result, width, label)
    sandwich = _sandwich(result, rows, width - null.shape[1])
    estimated = result.cov_type == "nonrobust" and result.scale != 1
    if isinstance(getattr(model, "scaletype", None), float):
        estimated = False
    df = float(result.df_resid) if estimated else np.inf
    gaussian = isinstance(model, _LINEAR) or type(getattr(model, "family", None)).__name__ == "Gaussian"
    return Fitted(
        ComparedEstimate(coefs, cov, unknown_directions(null, sandwich), scale, df, sandwich),
        _coding(model, width),
        True,
        link,
        *_outcome(model, link),
        rows=rows,
        centre=centre,
        variance=float(result.scale) if estimated and gaussian and link == "identity" else None,
    )


def _link(result: Any, label: str) -> str:
    model = result.model
    if hasattr(result, "trimmed") or not hasattr(result, "cov_params") or hasattr(model, "penal"):
        raise OptionError(
            f"{label} is a penalised fit, whose shrunken coefficients look more certain than they are. "
            "Compare the results of fit()."
        )
    if isinstance(model, _LINEAR):
        return "identity"
    if isinstance(model, GLM) and np.ndim(result.params) == 1:
        name = link_name(model.family.link)
        return f"Power({model.family.link.power:g})" if name == "power" else name
    if type(model) not in _DISCRETE_LINKS:
        raise OptionError(
            f"{label} is a fit of {type(model).__name__}, which compare cannot read. If its coefficients are "
            "comparable, pass mmstats.Gaussian(result.params, result.cov_params())."
        )
    return _DISCRETE_LINKS[type(model)]


def _coding(model: Any, width: int) -> Coding:
    spec = getattr(model.data, "model_spec", None) or getattr(model.data.orig_exog, "design_info", None)
    if getattr(spec, "term_codings", None):
        return patsy_coding(spec, getattr(model.data, "frame", None))
    if getattr(spec, "structure", None):
        return formulaic_coding(spec)
    return plain_coding(model.exog_names[:width])


def _outcome(model: Any, link: str) -> tuple[str | None, str | None]:
    """The response and the event. Of a response with labels, statsmodels models the first."""
    names = model.endog_names
    if isinstance(names, list):
        labelled = re.fullmatch(r"(.*?)\[(.*)\]", str(names[0]))
        if labelled:
            return labelled[1], _FLAGS.get(labelled[2], labelled[2])
        return (None if names == ["y1", "y2"] else " + ".join(map(str, names))), None
    # statsmodels calls a response that has no name "y".
    given = model.data.orig_endog
    unnamed = names == "y" and not hasattr(model, "formula") and getattr(given, "name", None) is None
    binary = link in ("logit", "probit") or type(getattr(model, "family", None)).__name__ == "Binomial"
    return (None if unnamed else str(names)), "1" if binary else None


def _geometry(result: Any, width: int, label: str) -> tuple[Floats, Floats, Floats | None]:
    """The directions that the design cannot see, the sizes of its columns, and its average row."""
    model = result.model
    if model.exog is None:
        if np.linalg.matrix_rank(result.normalized_cov_params) < width:
            raise UnavailableError(
                f"{label} has collinear columns and its data were removed, so what it can estimate is "
                "unknown. Compare it before remove_data()."
            )
        return np.zeros((width, 0)), np.ones(width), None
    weights = _prior_weights(model)
    x = model.exog * np.sqrt(weights / weights.sum())[:, None]
    scale = _sizes((x**2).sum(axis=0))
    _, values, axes = np.linalg.svd(np.linalg.qr(x / scale, mode="r"))
    rank = np.count_nonzero(values > 1e-11 * values[0])
    return axes[rank:].T / scale[:, None], scale, np.average(model.exog, axis=0, weights=weights)


def _prior_weights(model: Any) -> Floats:
    weights = model.weights if isinstance(model, WLS) else getattr(model, "iweights", 1.0)
    return np.broadcast_to(np.asarray(weights, dtype=float), len(model.exog))


def _sandwich(result: Any, rows: float, rank: int) -> Sandwich | None:
    model, kind, settings = result.model, result.cov_type.lower(), getattr(result, "cov_kwds", {})
    if kind in ("nonrobust", "fixed scale", "fixed_scale", "naive"):
        return None
    groups = model.groups if isinstance(model, GEE) else settings.get("groups")
    correction: float | None = 1.0
    if groups is not None:
        # Of two ways of clustering, the coarser limits what the sandwich knows.
        ways = np.asarray(groups).reshape(len(groups), -1).T
        codes = min((pd.factorize(way)[0] for way in ways), key=np.max)
        units = float(codes.max() + 1)
        if kind == "cluster" and settings.get("use_correction", True):
            correction = units / max(units - 1, 1) * (rows - 1) / max(rows - rank, 1)
    elif kind.startswith("hc"):
        codes, units = np.arange(int(result.nobs)), rows
        # statsmodels gives HC0 under all four names, except for linear models.
        if isinstance(model, _LINEAR) and kind != "hc0":
            correction = rows / max(rows - rank, 1) if kind == "hc1" else None
    else:
        return Sandwich(rows / (1 + (settings.get("maxlags") or 0)), rank)
    if model.exog is None or not worth_listing(units, model.exog.shape[1]):
        return Sandwich(units, rank, correction)
    grams = cluster_grams(model.exog * np.sqrt(_information_weights(result))[:, None], codes)[1]
    return Sandwich.of(grams, np.ones(len(grams)), correction)


def _information_weights(result: Any) -> Floats:
    """Each row's weight in the information. A count model's is taken for Poisson's."""
    model = result.model
    if isinstance(model, _LINEAR):
        return _prior_weights(model)
    mean = np.asarray(result.fittedvalues if isinstance(model, GLM) else result.predict())
    if isinstance(model, GLM):
        return _prior_weights(model) * getattr(model, "n_trials", 1) * model.family.weights(mean)
    return mean * (1 - mean) if isinstance(model, discrete.BinaryModel) else mean
