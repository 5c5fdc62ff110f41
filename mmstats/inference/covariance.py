"""The covariance of unpruned estimates, and the degrees of freedom that go with it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.problem import Problem, by_unit
from mmstats.inference.clusters import cluster_scatter
from mmstats.inference.sandwich import POWERS, row_scatter
from mmstats.inference.scatter import Frame

# A coefficient that owes more of its variance than this to clusters without a residual gets no test.
_MOST_UNMEASURED = 0.05


class Uncertainty(NamedTuple):
    """By unit. ``cov`` is NaN where nothing measures it. ``df`` is infinite for the normal distribution.

    Under a sandwich, ``column_df`` has the degrees of freedom of each of the user's coefficients, or 0 if it
    cannot be tested, and ``noise`` is as in `Meat.joint`.
    """

    cov: Floats
    df: Floats
    cov_type: Sequence[str]
    dispersion: Floats
    column_df: Floats | None = None
    noise: Floats | None = None


def resolved(problem: Problem, cov_type: str) -> str:
    """What "default" comes to for these rows."""
    if cov_type != "default":
        return cov_type
    return "nonrobust" if problem.has_single_trials and not problem.is_sampled else "HC2"


def uncertainty(
    problem: Problem, units: Ints, frame: Frame, pearson: Floats, rank: Ints, cov_type: str, separated: Bools
) -> Uncertainty:
    """``cov_type`` is one of the option's values, or "default".

    The default is HC2. For counts and trials it is in no direction less than the family's variance, and
    independent 0/1 rows, whose variance cannot be wrong, keep the family's.
    """
    family, totals, size = problem.family, problem.totals, len(rank)
    default, clustered = cov_type == "default", cov_type == "cluster"
    cov_type = resolved(problem, cov_type)
    df_resid = by_unit(totals.rows, units) - rank
    if cov_type == "nonrobust" and not problem.is_sampled:
        df_resid = problem.count(units) - rank
    # Coefficients that were fitted into the offsets have shrunk the residuals too.
    whole, df_resid = df_resid, np.maximum(df_resid - problem.spent, np.minimum(df_resid, 1))
    measured = df_resid > 1e-9
    df = np.where(measured, df_resid, np.inf)
    dispersion = np.where(measured, pearson / df, np.nan)
    if problem.is_sampled:
        dispersion *= by_unit(totals.rows, units) / by_unit(totals.repeats, units)
    if not family.has_dispersion:
        dispersion = np.ones(size) if cov_type == "nonrobust" else np.fmax(dispersion, 1)
    if cov_type == "nonrobust":
        df = np.where(measured, df, 0) if family.has_dispersion else np.full(size, np.inf)
        return Uncertainty(frame.inverse * dispersion[:, None, None], df, [cov_type] * size, dispersion)

    if clustered:
        scatter, cells = cluster_scatter(problem.rows, family, units, frame)
        df, meat = np.bincount(cells.unit) - 1.0, scatter.squares
        meat[(df < 1) | ~measured] = np.nan
        noise = np.where(scatter.unmeasured > _MOST_UNMEASURED, np.inf, scatter.noise)
    else:
        scatter = row_scatter(problem.rows, family, units, frame, cov_type, totals.lines.sum())
        # A row without a residual is given the variance that the others show.
        meat = scatter.squares * np.where(measured, whole / df, 1)[:, None, None]
        meat += scatter.lone * dispersion[:, None, None] * bool(POWERS[cov_type])
        meat *= (1 + rank / df * (cov_type == "HC1"))[:, None, None]
        noise = scatter.noise + scatter.unmeasured**2 / df[:, None]
    # Separated rows have no residuals, so a sandwich would call their coefficients certain.
    floored = separated | (default and not family.has_dispersion and not problem.is_sampled)
    if (floored := floored & np.isfinite(meat).all(axis=(1, 2))).any():
        values, axes = np.linalg.eigh(meat[floored])
        least = dispersion[floored, None] if family.has_dispersion else 1
        meat[floored] = axes * np.maximum(values, least)[:, None, :] @ axes.mT
    with np.errstate(over="ignore", invalid="ignore"):
        cov = frame.root @ meat @ frame.root.mT
    cov[~np.isfinite(cov).all(axis=(1, 2))] = np.nan
    kinds = np.where(measured | clustered, cov_type, "nonrobust").tolist()
    if cov_type in ("HC2", "cluster"):
        # Without its cross terms the noise can pass 1, which the exact one cannot.
        column_df = np.where(np.isinf(noise), 0, np.minimum(1 / np.clip(noise, 1e-300, 1), df[:, None]))
        return Uncertainty(
            cov, df, kinds, dispersion, np.where(np.isinf(df)[:, None], np.inf, column_df), scatter.joint
        )
    return Uncertainty(cov, df if family.has_dispersion else np.full(size, np.inf), kinds, dispersion)
