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

import numpy as np
from scipy import sparse

from mmstats.glm.arrays import Floats, Ints
from mmstats.glm.families import Family
from mmstats.glm.kernels import row_terms
from mmstats.glm.linalg import add_by, inverse_root
from mmstats.glm.rows import Block, Parts, Rows
from mmstats.glm.sandwich import Cells, cluster_scores
from mmstats.glm.sums import Sums
from mmstats.multimodel.lone import lone_log_p
from mmstats.similarity.tails import chi2_logsf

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


def robust_log_p(
    rows: Rows, family: Family, units: Ints, sums: Sums, count: Floats, contrasts: list[Contrast]
) -> list[Floats]:
    """ln p of each contrast's tests, in one more pass. The first contrast covers all the columns. If there
    is a second, it covers the intercept, and the test for a lone level follows it."""
    full = contrasts[0]
    owner = full.owner
    # Binomial scores are bounded, so in large units no single row matters, and its leverage can be spared.
    width = sums.score.shape[1]
    thin = np.einsum("gjj->g", sums.information) < _AMPLE * width**2
    exact = ((full.add(thin.astype(float)) > 0) | (family.name != "binomial"))[owner, None, None]
    differences = [(contrast.own - contrast.pooled[owner]) * exact for contrast in contrasts]
    meat, powers, *diagonals = rows.total(
        partial(_rows, family, sums.at, full.pooled[owner] * exact, differences), units
    )
    squares, fourths, pearson, weight_squares = powers.T
    dispersion = unit_dispersions(family, squares, fourths, count, owner)
    level_score, level_information = sums.score[:, 0], sums.information[:, 0, 0] + 1e-100
    low_mean = np.ones(len(count))
    if len(contrasts) > 1 and family.link == "log" and (family.has_dispersion or family.name == "poisson"):
        # A skewed unit that missed its tail has a low mean, and small residuals unless they are judged by it.
        low_mean = np.clip(1 + level_score / level_information, 0.02, 1) ** family.power
        centred = (pearson - level_score**2 / level_information) / np.maximum(count - 1, 1)
        dispersion = np.maximum(dispersion, centred / low_mean)
    cells = cluster_scores(rows, family, units, sums.at) if rows.has_clusters else None
    results = []
    for contrast, diagonal in zip(contrasts, diagonals, strict=True):
        width = contrast.own.shape[1]
        if cells is None:
            first, second, third = contrast.traces(meat[:, :width, :width])
            variance = second - contrast.add(diagonal[:, 0])
        else:
            first, second, third, variance = _cluster_traces(contrast, full, cells)
        _, usual, usual_third = contrast.traces(
            dispersion[:, None, None] * sums.information[:, :width, :width]
        )
        variance = np.maximum(variance, usual - contrast.add(dispersion**2 * diagonal[:, 1]))
        # Rows that fit their unit exactly add degrees of freedom but no variance, so they do not count.
        spare = contrast.df - contrast.add(diagonal[:, 1])
        shape = np.maximum(np.fmin(np.fmin(_shape(second, third), _shape(usual, usual_third)), spare), 1)
        informative = (variance > 1e-9 * np.abs(usual)) & (spare > 1e-6)
        excess = (contrast.statistic - first) / np.sqrt(np.where(informative, variance, 1))
        results.append(
            np.where(informative, chi2_logsf(np.maximum(shape + excess * np.sqrt(shape), 0), shape), np.nan)
        )
    if len(contrasts) > 1 and cells is None:
        misfit = np.maximum(
            pearson - (np.vecmat(sums.score, full.own_root) ** 2).sum(axis=1), 1e-12 * pearson
        )
        spare = np.maximum(count - full.own_root.any(axis=1).sum(axis=1), 0)
        unevenness = np.maximum(count * weight_squares / level_information**2, 1)
        least = float(not family.has_dispersion)
        results.append(
            lone_log_p(level_score, level_information, misfit / low_mean, spare, unevenness, least, owner)
        )
    return results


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


def _rows(family: Family, coefs: Floats, pooled: Floats, differences: list[Floats], block: Block) -> Parts:
    eta, precision = block.predictor(coefs), block.weight / block.count
    terms = row_terms(family, eta, block.y)
    information = precision * terms.weight
    second = (precision * terms.score) ** 2
    fourth = second**2
    if block.trials is not None:
        # A row of trials counts as that many rows, each a success or a failure.
        up, down = ((precision * row_terms(family, eta, np.full_like(eta, y)).score) ** 2 for y in (1, 0))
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


def _cluster_traces(contrast: Contrast, full: Contrast, cells: Cells) -> Floats:
    """The three traces and Σ_{c≠d} a², with clusters for rows. A cluster may lie in several units."""
    width, results = contrast.own.shape[1], []
    for test in range(len(contrast.df)):
        mine = contrast.owner[cells.unit] == test
        unit, mass = cells.unit[mine], cells.mass[mine]
        cluster = np.unique(cells.cluster[mine], return_inverse=True)[1]
        size = int(cluster.max()) + 1
        mass = add_by(cluster, mass, size)
        leverage = ((mass[:, :-1] @ full.pooled_root[test]) ** 2).sum(axis=1) / (mass[:, -1] + 1e-300)
        score = cells.score[mine, :width] / np.sqrt(np.maximum(1 - leverage, 0.05))[cluster, None]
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


def _shape(second: Floats, third: Floats) -> Floats:
    """The degrees of freedom of the χ² with this skewness."""
    with np.errstate(all="ignore"):
        return second * (second / third) ** 2


def _trace(first: Floats, second: Floats | None = None) -> Floats:
    return np.einsum("gjj->g", first) if second is None else np.einsum("gjk,gkj->g", first, second)
