"""The null distribution of the s-score statistic when the family's variance cannot be trusted.

Every unit's likelihood is expanded at the pooled fit of the units under test. With row scores uᵢ, the
statistic is Q = Σᵢⱼ aᵢⱼ, aᵢⱼ = uᵢᵀ([same unit]·H_g⁺ − H⁺)uⱼ. Without its diagonal it holds only products of
different rows, so its mean is 0 whatever each row's variance, and its variance is V = 2Σ_{i≠j} aᵢⱼ².

Three repairs keep that true in small samples and in the tail:

- The pooled fit shrinks each residual, so the diagonal is divided by 1 − leverage.
- A unit that happens to have no events has only tiny residuals, and V collapses. So V is never less than
  the family's variance gives, at the unit's own dispersion.
- A few noisy units can dominate Q. So the χ² that is matched to it has its skewness as well as its variance.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.engine.rows import Rows
from mmstats.engine.sums import Sums
from mmstats.families import Family
from mmstats.inference.cells import Cells, cluster_scores, outcome_scores
from mmstats.inference.lone import lone_log_p
from mmstats.inference.scatter import enlargement
from mmstats.similarity.tails import chi2_logsf, f_logsf

# A unit's own dispersion outweighs the pooled one at this many rows for each unit of excess kurtosis.
_ROWS_PER_KURTOSIS = 10
# About this many events for each coefficient make a unit large.
_AMPLE = 50


@dataclass(frozen=True)
class Contrast:
    """Several tests at once: unit ``u`` is in test ``owner[u]``. ``own`` is each unit's H_g⁺ (with a root)
    and ``pooled`` each test's H⁺. ``statistic`` is Q at unit dispersion."""

    owner: Ints
    own_root: Floats
    own: Floats
    pooled_root: Floats
    pooled: Floats
    statistic: Floats
    rank: Floats
    df: Floats

    @classmethod
    def of(cls, score: Floats, information: Floats, owner: Ints) -> "Contrast":
        size = int(owner.max()) + 1
        whole = inverse_root(add_by(owner, information, size))
        # Measured against the pooled information, a unit's rank does not depend on the columns' correlations.
        frame = whole.inverse[owner]
        part = inverse_root(frame.mT @ information @ frame, 1e-9)
        root = frame @ part.inverse
        apart = np.bincount(owner, (np.vecmat(score, root) ** 2).sum(axis=1))
        together = (np.vecmat(add_by(owner, score, size), whole.inverse) ** 2).sum(axis=1)
        rank = add_by(owner, part.rank.astype(float), size)
        statistic = np.maximum(apart - together, 0)
        return cls(
            owner,
            root,
            root @ root.mT,
            whole.inverse,
            whole.pseudo_inverse,
            statistic,
            rank,
            rank - whole.rank,
        )

    def add(self, values: Floats) -> Floats:
        """Add up the units of each test."""
        return add_by(self.owner, values, len(self.df))

    def traces(self, meat: Floats) -> tuple[Floats, Floats, Floats]:
        """The traces of a, a² and a³, given each unit's Σuuᵀ."""
        own, pooled = self.own @ meat, self.pooled[self.owner] @ meat
        mixed, whole = pooled @ own, self.add(pooled)
        first = self.add(_trace(own)) - _trace(whole)
        second = self.add(_trace(own, own) - 2 * _trace(mixed)) + _trace(whole, whole)
        third = self.add(_trace(own @ own - 3 * mixed, own)) + _trace(
            3 * self.add(mixed) - whole @ whole, whole
        )
        return first, second, third


class RobustLogP(NamedTuple):
    """ln p of each test: for all the columns, for the intercept alone, and for one unit's lone intercept.

    The last two need an intercept, and ``lone`` also needs rows without clusters.
    """

    whole: Floats
    intercept: Floats | None = None
    lone: Floats | None = None


class _Scatter(NamedTuple):
    """By unit: Σuuᵀ, the sums of Pearson residuals squared and to the fourth (all three allowing for
    leverage), the plain Pearson χ², and the sum of the rows' squared information.

    Each contrast has an array in ``diagonals``: Σaᵢᵢ² as observed, and as the family's variance gives it.
    """

    meat: Floats
    squares: Floats
    fourths: Floats
    pearson: Floats
    weight_squares: Floats
    diagonals: list[Floats]


def robust_log_p(
    rows: Rows,
    family: Family,
    units: Ints,
    sums: Sums,
    count: Floats,
    full: Contrast,
    has_constant: bool,
    by_line: bool = False,
) -> RobustLogP:
    """One more pass, or two with clusters. ``full`` is the contrast of all the columns of ``sums``.

    With ``by_line``, no p-value is less than that of an F test in which each line of trials is one unit.
    """
    contrasts = [full]
    if has_constant:
        contrasts.append(Contrast.of(sums.score[:, :1], sums.information[:, :1, :1], full.owner))
    scatter = _measure_scatter(rows, family, units, sums, contrasts)
    dispersion = unit_dispersions(family, scatter.squares, scatter.fourths, count, full.owner)
    low_mean = np.ones(len(count))
    if has_constant and (power := family.log_link_power) is not None:
        # A skewed unit that missed its tail has a low mean, and small residuals unless they are judged by it.
        score, information = _intercept_sums(sums)
        low_mean = np.clip(1 + score / information, 0.02, 1) ** power
        centred = (scatter.pearson - score**2 / information) / np.maximum(count - 1, 1)
        dispersion = np.maximum(dispersion, centred / low_mean)
    cells = cluster_scores(rows, family, units, sums.at) if rows.has_clusters else None
    found = []
    for contrast, diagonal in zip(contrasts, scatter.diagonals, strict=True):
        observed = (
            _row_traces(contrast, scatter.meat, diagonal[:, 0])
            if cells is None
            else _cluster_traces(contrast, full, cells)
        )
        found.append(_matched_log_p(contrast, observed, sums.information, dispersion, diagonal[:, 1]))
    if has_constant and cells is None:
        found.append(_lone_intercept(family, sums, count, full, scatter, low_mean))
    if by_line:
        floors = _line_log_p(rows, family, units, sums, contrasts)
        found = [
            np.where(np.isnan(floor), own, np.maximum(own, floor))
            for own, floor in zip(found, [*floors, floors[-1]], strict=False)
        ]
    return RobustLogP(*found)


def _line_log_p(
    rows: Rows, family: Family, units: Ints, sums: Sums, contrasts: list[Contrast]
) -> list[Floats]:
    """For each contrast, Q over the dispersion of the lines about their units' own fits; NaN if none is left.

    A line counts by its share of Q, since overdispersion grows with its number of trials.
    """
    full, found = contrasts[0], []
    differences = [contrast.own - contrast.pooled[full.owner] for contrast in contrasts]
    steps = np.matvec(full.own, sums.score)[:, :, None]
    parts = rows.total(partial(_line_noise, family, sums.at, steps, full.own, differences), units)
    for contrast, part in zip(contrasts, parts, strict=True):
        (share, noise, doubt), df = full.add(part).T + 1e-100, np.maximum(contrast.df, 1)
        log_p = f_logsf(contrast.statistic / df * share / noise, df, np.maximum(share**2 / doubt, 1))
        found.append(np.where(share > 1e-9, log_p, np.nan))
    return found


def _line_noise(
    family: Family, coefs: Floats, steps: Floats, own: Floats, differences: list[Floats], block: Block
) -> Parts:
    terms, each = family.row_terms(block.predictor(coefs), block.y), block.weight / block.rows
    factor = enlargement(each * terms.weight * block.quadratic(own))
    square = (
        each * (terms.score - terms.weight * block.along(steps)[0]) ** 2 / (terms.weight + 1e-300) * factor
    )
    shares = (
        each * terms.weight * np.maximum(block.quadratic(difference), 0) * (factor > 0)
        for difference in differences
    )
    return tuple(
        block.sum((block.rows * share * [np.ones_like(share), square, share * factor]).T) for share in shares
    )


def unit_dispersions(family: Family, squares: Floats, fourths: Floats, count: Floats, owner: Ints) -> Floats:
    """Each unit's dispersion, from its sums of Pearson residuals squared and to the fourth.

    It leans on the pooled value for as long as the tails are too heavy for the unit to have seen them.
    """
    total = np.bincount(owner, count)
    pooled = np.bincount(owner, squares) / total + 1e-150
    excess = np.bincount(owner, fourths) / total / pooled**2 - 3
    prior_rows = _ROWS_PER_KURTOSIS * np.maximum(excess, 0.1)[owner]
    dispersion = (squares + prior_rows * pooled[owner]) / (count + prior_rows)
    return dispersion if family.has_dispersion else np.maximum(dispersion, 1)


def _measure_scatter(
    rows: Rows, family: Family, units: Ints, sums: Sums, contrasts: list[Contrast]
) -> _Scatter:
    """One pass. The first contrast covers all the columns."""
    full, owner = contrasts[0], contrasts[0].owner
    # Binomial scores are bounded, so in large units no single row matters, and its leverage can be spared.
    thin = np.einsum("gjj->g", sums.information) < _AMPLE * sums.score.shape[1] ** 2
    exact = ((full.add(thin.astype(float)) > 0) | (not family.has_trials))[owner, None, None]
    differences = [(contrast.own - contrast.pooled[owner]) * exact for contrast in contrasts]
    meat, powers, *diagonals = rows.total(
        partial(_block_scatter, family, sums.at, full.pooled[owner] * exact, differences), units
    )
    squares, fourths, pearson, weight_squares = powers.T
    return _Scatter(meat, squares, fourths, pearson, weight_squares, diagonals)


def _block_scatter(
    family: Family, coefs: Floats, pooled: Floats, differences: list[Floats], block: Block
) -> Parts:
    eta, precision = block.predictor(coefs), block.precision
    terms = family.row_terms(eta, block.y)
    information = precision * terms.weight
    second = (precision * terms.score) ** 2
    fourth = second**2
    if block.trials is not None:
        # A row of trials counts as that many rows, each a success or a failure.
        up, down = ((precision * score) ** 2 for score in outcome_scores(family, eta))
        second, fourth = block.y * up + (1 - block.y) * down, block.y * up**2 + (1 - block.y) * down**2
    inflation = 1 / np.maximum(1 - information * block.quadratic(pooled), 0.05)
    second, fourth = block.count * second * inflation, block.count * fourth * inflation**2
    diagonals = []
    for difference in differences:
        reach = block.quadratic(difference) ** 2
        diagonals.append(
            np.column_stack([block.sum(fourth * reach), block.sum(block.count * information**2 * reach)])
        )
    information = information + 1e-100
    squares = second / information
    powers = (squares, fourth / information**2, squares / inflation, block.count * information**2)
    return block.gram(second), np.column_stack([block.sum(power) for power in powers]), *diagonals


def _row_traces(contrast: Contrast, meat: Floats, diagonal: Floats) -> Floats:
    """The three traces and Σ_{i≠j} a², given each unit's Σaᵢᵢ²."""
    width = contrast.own.shape[1]
    first, second, third = contrast.traces(meat[:, :width, :width])
    return np.array([first, second, third, second - contrast.add(diagonal)])


def _cluster_traces(contrast: Contrast, full: Contrast, cells: Cells) -> Floats:
    """The three traces and Σ_{c≠d} a², with clusters for rows. A cluster may lie in several units."""
    width, results = contrast.own.shape[1], []
    for test in range(len(contrast.df)):
        mine = contrast.owner[cells.unit] == test
        unit, mass = cells.unit[mine], cells.values[mine, full.own.shape[1] :]
        cluster = np.unique(cells.cluster[mine], return_inverse=True)[1]
        size = int(cluster.max()) + 1
        mass = add_by(cluster, mass, size)
        leverage = ((mass[:, :-1] @ full.pooled_root[test]) ** 2).sum(axis=1) / (mass[:, -1] + 1e-300)
        score = cells.values[mine, :width] / np.sqrt(np.maximum(1 - leverage, 0.05))[cluster, None]
        members, starts, place = np.unique(unit, return_index=True, return_inverse=True)
        own = np.vstack(
            [
                part @ contrast.own_root[u]
                for u, part in zip(members, np.split(score, starts[1:]), strict=True)
            ]
        )
        columns = place[:, None] * width + np.arange(width)
        apart = sparse.csr_array((own.ravel(), (np.repeat(cluster, width), columns.ravel())))
        together = add_by(cluster, score, size) @ contrast.pooled_root[test]
        diagonal = np.bincount(cluster, (own**2).sum(axis=1)) - (together**2).sum(axis=1)
        gram, cross, whole = apart.T @ apart, apart.T @ together, together.T @ together
        second = (gram.data**2).sum() - 2 * (cross**2).sum() + (whole**2).sum()
        third = (gram @ gram * gram).sum() - 3 * np.vdot(cross, gram @ cross)
        third += np.vdot(3 * cross.T @ cross - whole @ whole, whole)
        results.append((diagonal.sum(), second, third, second - diagonal @ diagonal))
    return np.array(results).T


def _matched_log_p(
    contrast: Contrast, observed: Floats, information: Floats, dispersion: Floats, diagonal: Floats
) -> Floats:
    """The tail of the χ² that matches the ``observed`` traces, or the family's if they are more cautious.

    ``diagonal`` is each unit's Σaᵢᵢ² under the family's variance, at unit dispersion.
    """
    first, second, third, variance = observed
    width = contrast.own.shape[1]
    _, usual, usual_third = contrast.traces(dispersion[:, None, None] * information[:, :width, :width])
    variance = np.maximum(variance, usual - contrast.add(dispersion**2 * diagonal))
    # Rows that fit their unit exactly add degrees of freedom but no variance, so they do not count.
    df_resid = contrast.df - contrast.add(diagonal)
    shape = np.maximum(np.fmin(np.fmin(_shape(second, third), _shape(usual, usual_third)), df_resid), 1)
    informative = (variance > 1e-9 * np.abs(usual)) & (df_resid > 1e-6)
    excess = (contrast.statistic - first) / np.sqrt(np.where(informative, variance, 1))
    return np.where(informative, chi2_logsf(np.maximum(shape + excess * np.sqrt(shape), 0), shape), np.nan)


def _lone_intercept(
    family: Family, sums: Sums, count: Floats, full: Contrast, scatter: _Scatter, low_mean: Floats
) -> Floats:
    """`lone_log_p`, with each unit's own fit taken from its expansion."""
    score, information = _intercept_sums(sums)
    explained = (np.vecmat(sums.score, full.own_root) ** 2).sum(axis=1)
    misfit = np.maximum(scatter.pearson - explained, 1e-12 * scatter.pearson)
    df_resid = np.maximum(count - full.own_root.any(axis=1).sum(axis=1), 0)
    unevenness = np.maximum(count * scatter.weight_squares / information**2, 1)
    least = float(not family.has_dispersion)
    return lone_log_p(score, information, misfit / low_mean, df_resid, unevenness, least, full.owner)


def _intercept_sums(sums: Sums) -> tuple[Floats, Floats]:
    """The intercept's score and information."""
    return sums.score[:, 0], sums.information[:, 0, 0] + 1e-100


def _shape(second: Floats, third: Floats) -> Floats:
    """The degrees of freedom of the χ² with this skewness."""
    with np.errstate(all="ignore"):
        return second * (second / third) ** 2


def _trace(first: Floats, second: Floats | None = None) -> Floats:
    return np.einsum("gjj->g", first) if second is None else np.einsum("gjk,gkj->g", first, second)
