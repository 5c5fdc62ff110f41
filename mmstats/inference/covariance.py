"""The one covariance that does not trust the family's variance: HC2 for rows, and CR2 for clusters.

Each row is whitened to z, so that Σzzᵀ = I and its leverage is h = |z|². A fit leaves its residual only 1 − h
of the variance, so each score is enlarged to match. How unevenly the rows share a coefficient's information
gives the degrees of freedom of its variance (Bell and McCaffrey).

The covariance of unpruned estimates, and the degrees of freedom that go with it.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.problem import Problem, by_unit
from mmstats.engine.rows import Rows
from mmstats.families import Family
from mmstats.inference.clusters import Frame, Meat, cluster_scatter, enlargement

# The power of 1 − h by which a squared residual is divided.
POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
# Above this many degrees of freedom, a t quantile is the same with or without the cross terms.
_AMPLE_DF = 200
# The cross terms cost lines × columns³. Without them, the degrees of freedom are low by a share of about h.
_MOST_PRODUCTS = 4e9
_MOST_CELLS = 1e7


class _Probes(NamedTuple):
    """Directions whose products with a row give both its leverage and its reach.

    The first are the columns of the inverse information, over each unit's ``scale``. A contrast of one
    coordinate reaches along such a column, so only the others need their own. Each contrast's reach is the
    direction at its one of ``places``, times its one of ``lengths``.
    """

    directions: Floats
    scale: Floats
    places: Ints
    lengths: Floats

    @classmethod
    def of(cls, frame: Frame) -> "_Probes":
        mixed, places = np.count_nonzero(frame.contrasts, axis=1) != 1, np.abs(frame.contrasts).argmax(axis=1)
        errors = np.linalg.norm(frame.root, axis=2)
        scale = errors.max(axis=1) + 1e-300
        lengths = scale[:, None] / np.where(errors > 0, errors, np.inf)[:, places]
        places[mixed], lengths[:, mixed] = errors.shape[1] + np.arange(mixed.sum()), 1
        directions = np.dstack([frame.inverse / scale[:, None, None], frame.reach[:, :, mixed]])
        return cls(directions, scale, places, lengths)


def row_scatter(rows: Rows, family: Family, units: Ints, frame: Frame, cov_type: str, lines: float) -> Meat:
    """One pass, and another where some coefficient has few degrees of freedom."""
    root, axes = frame.root, frame.axes
    probes = _Probes.of(frame)
    meat, lone, fourths, joint, *spread = rows.total(
        partial(_sums, family, frame, probes, POWERS[cov_type]), units
    )
    noise = fourths[:, probes.places] * probes.lengths**4
    lone = root.mT @ lone @ root
    unmeasured = (axes * (lone @ axes)).sum(axis=1)
    few = noise.max(axis=0) * _AMPLE_DF > 1
    cells = few.sum() * root.shape[1] ** 2
    if spread:
        # A sampling weight makes a row count for more without making it any less variable.
        noise /= (frame.reach * (spread[0] @ frame.reach)).sum(axis=1) ** 2 + 1e-300
    elif cells and lines * cells <= _MOST_PRODUCTS and len(root) * cells <= _MOST_CELLS:
        own, *grams = rows.total(partial(_cross_terms, family, frame, few), units)
        noise[:, few] = own + np.column_stack(
            [((root.mT @ gram @ root) ** 2).sum(axis=(1, 2)) for gram in grams]
        )
    return Meat(root.mT @ meat @ root, lone, unmeasured, noise, joint)


def row_leverage(
    family: Family, frame: Frame, block: Block, variance: Floats | None = None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Of one of each line's rows: the score, the information, h, and 1/(1 − h), or 0 where h is 1.
    ``variance`` is that of each line's η, if it is at hand."""
    terms, each = family.row_terms(block.predictor(frame.coefs), block.y), block.weight / block.rows
    information = each * terms.weight
    leverage = information * (block.quadratic(frame.inverse) if variance is None else variance)
    return each * frame.scores(terms, block), information, leverage, enlargement(leverage)


def _sums(family: Family, frame: Frame, probes: _Probes, power: int, block: Block) -> Parts:
    along = block.along(probes.directions)
    variance = block.inner(along[: block.width]) * probes.scale[block.unit_of_row()]
    score, information, leverage, factor = row_leverage(family, frame, block, variance)
    rows, lone = block.rows, factor == 0
    weights = rows * information**2 * factor
    fourths = block.fourth_moments(along, weights * block.repeats**2 if block.sampled else weights)
    meat = block.gram(rows * score**2 * factor**power)
    alone = block.gram(information * lone) if lone.any() else np.zeros_like(meat)
    found = meat, alone, fourths, block.sum(2 * rows * leverage**2 * factor)
    return (*found, block.gram(information * block.repeats)) if block.sampled else found


def _cross_terms(family: Family, frame: Frame, columns: Bools, block: Block) -> Parts:
    """With g = zᵀu/√(1 − h), the noise is Σg⁴(1 − 2h) + ‖Σg²zzᵀ‖²."""
    _, information, leverage, factor = row_leverage(family, frame, block)
    squares = block.along(frame.reach[:, :, columns]) ** 2 * (information * factor)
    own = block.sum((squares**2 * (block.rows * (1 - 2 * leverage))).T)
    return own, *(block.gram(block.rows * information * square) for square in squares)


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
    whole, df_resid = df_resid, np.maximum(df_resid - problem.offset_edf, np.minimum(df_resid, 1))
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
