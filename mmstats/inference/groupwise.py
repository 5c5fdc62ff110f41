"""The variance of each group's score, measured about the groups' own fits, where no difference inflates it.

It is the sandwich's meat. A small group cannot show how its variance changes with the features, so its meat
leans on the shape that all the groups show, at its own dispersion.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.caching import cached_property
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, inverse_root, trace
from mmstats.engine.problem import Problem
from mmstats.families import Family
from mmstats.inference.crossed import Spanning
from mmstats.inference.own_fits import NEGLIGIBLE, OwnFits, inverse_sqrt, without_rounding
from mmstats.inference.residuals import SHAPE_DF, cluster_residuals, row_residuals

# The pooled dispersion counts as this many degrees of freedom, and as more for each unit of excess kurtosis:
# a small group may not have seen the tail, as when it happens to have no claims.
PRIOR_DF, _DF_PER_KURTOSIS = 4.0, 5.0
# This keeps the test at its level for groups of ten rows whose variance grows with a feature.
_DOUBT_PER_LEVERAGE = 2.5
# A group's χ², for each degree of freedom, that chance never gives.
_FAR = 10.0


@dataclass(frozen=True, eq=False)
class GroupScatter:
    """By group: the ``meat`` in the own columns of ``fits``, and the ``dispersion`` on ``df`` degrees of
    freedom. ``pooled`` is that of all, or NaN if nothing measures it. No variance is less than ``least``
    times the family's.

    ``excess`` (groups × terms) is what uneven leverage adds to 1/df. ``skew`` is the squared skewness of the
    intercept's score. ``gap`` is how far the mean deviance exceeds the dispersion. ``spanning`` has the
    scores of clusters that span groups.

    ``kind`` is "known" for the family's variance, "equal" for one dispersion in all groups, "measured", or
    "borrowed" if it was measured about own intercepts and common slopes.
    """

    fits: OwnFits
    kind: str
    meat: Floats
    dispersion: Floats
    df: Floats
    pooled: float
    least: float
    excess: Floats
    skew: Floats
    gap: Floats
    prior_df: float = PRIOR_DF
    spanning: Spanning | None = None

    @property
    def is_trusted(self) -> bool:
        """Whether each group's variance follows from the family's."""
        return self.kind in ("known", "equal")

    @cached_property
    def known_meat(self) -> Floats:
        """The meat, with zeros where nothing measures it."""
        return np.nan_to_num(self.meat)

    def widened(self, fits: OwnFits) -> "GroupScatter":
        """Its dispersions, for fits with more own columns that leave no residuals themselves."""
        meat = self.dispersion[:, None, None] * fits.information
        excess = np.zeros((len(meat), fits.terms.max() + 1))
        return replace(self, fits=fits, kind="borrowed", meat=meat, excess=excess, spanning=None)

    def cautious(self, information: Floats) -> Floats:
        """This own information of each group, scaled term by term to its meat, which is raised as in a test
        of that group alone. One scale a term keeps a large factor's covariance small enough to save."""
        if self.is_trusted:
            return self.pooled * information
        own, terms = self.df * self.dispersion, self.fits.terms
        wanted = np.maximum((own + self.prior_df * self.pooled) / (self.df + self.prior_df), self.least)
        shown, expected = (
            add_by(terms, np.einsum("gjj->jg", matrices), terms.max() + 1)[terms]
            for matrices in (self.meat, self.fits.information)
        )
        scale = np.sqrt(
            np.maximum(shown, 0) / (expected + 1e-300) + np.maximum(wanted - self.dispersion, 0)
        ).T
        return information * scale[:, :, None] * scale[:, None, :]


def family_scatter(problem: Problem, fits: OwnFits) -> GroupScatter:
    """The family's variance, with Pearson's dispersion if it has one. It needs no pass."""
    size, totals = len(fits.sets), problem.totals
    zeros, excess = np.zeros(size), np.zeros((size, fits.terms.max() + 1))
    if not problem.family.has_dispersion:
        return GroupScatter(
            fits, "known", fits.information, zeros + 1, zeros + np.inf, 1.0, 1.0, excess, zeros, zeros
        )
    df = without_rounding(totals.rows - fits.leverage)
    dispersion, pooled = _dispersions(fits.squares, df * totals.repeats / totals.rows, df, _least(problem))
    meat = pooled * fits.information
    return GroupScatter(fits, "equal", meat, dispersion, df, pooled, _least(problem), excess, zeros, zeros)


def has_plain_trials(problem: Problem) -> bool:
    """Whether the rows are independent trials, whose means fix their variance."""
    family, related = problem.family, problem.rows.has_clusters or problem.is_sampled
    return family.has_trials and not (related or family.has_dispersion or problem.may_overdisperse)


def measure_scatter(
    problem: Problem, fits: OwnFits, squares: Callable[[], Floats] | None = None
) -> GroupScatter:
    """One pass, or two with clusters. ``squares`` may give `squared_scores` of columns that start with the
    own ones."""
    family = problem.family
    independent = not (problem.rows.has_clusters or problem.is_sampled)
    if has_plain_trials(problem):
        meat, own = squares() if squares else squared_scores(problem, fits.sums.at, fits.own), len(fits.own)
        return _trial_scatter(problem, fits, meat[:, :own, :own])
    found = (cluster_residuals if problem.rows.has_clusters else row_residuals)(problem, fits)
    if found.df.sum() < 1 and independent and not family.has_dispersion:
        return family_scatter(problem, fits)
    least, df = _least(problem), found.df
    dispersion, pooled = _dispersions(found.squares, found.information, df, 1e-100 if least == 1 else least)
    if not problem.rows.has_clusters and (tiny := df < 1).any() and not np.isnan(pooled):
        dispersion = dispersion + np.maximum(1 - df, 0) * max(
            _of_tiny_groups(problem, fits, tiny) - pooled, 0
        )
    root, inverse = fits.roots
    own = found.meat + np.nan_to_num(np.maximum(dispersion, pooled))[:, None, None] * found.lone
    # A group whose rows fit exactly shows no shape.
    weight = df / np.maximum(dispersion, 0.1 * pooled)
    shape = _relative(
        np.nan_to_num(np.tensordot(weight, found.meat, 1)),
        np.nan_to_num(np.tensordot(weight * dispersion, inverse.mT @ root - found.lone, 1)),
    )
    # A small group's residuals mix its rows' errors, which hides the noisy directions in part. To make up for
    # that, the quiet ones are believed less.
    belief = max(1 - _DOUBT_PER_LEVERAGE * fits.leverage.sum() / problem.totals.rows.sum(), 0.5)
    values, axes = np.linalg.eigh(shape)
    shape = axes * np.maximum(values, np.abs(values) ** belief) @ axes.T
    trust = df / (df + SHAPE_DF)
    meat = trust[:, None, None] * own + ((1 - trust) * dispersion)[:, None, None] * shape
    # The common shape is noisy too, and counts for a group as far as the group has a share in it.
    excess = found.excess * (trust + (1 - trust) * np.minimum(df / (df.mean() + 1e-100), 1))[:, None]
    return GroupScatter(
        *(fits, "measured", root @ meat @ root.mT, dispersion, df, float(np.maximum(pooled, least)), least),
        *(excess, found.skew, found.gap, PRIOR_DF + _DF_PER_KURTOSIS * found.kurtosis, found.spanning),
    )


def squared_scores(problem: Problem, coefs: Floats, own: Ints) -> Floats:
    """One pass: the meat of each group's single trials."""
    return problem.rows.total(partial(_squared_scores, problem.family, coefs, own), problem.rows.apart)[0]


def _trial_scatter(problem: Problem, fits: OwnFits, meat: Floats) -> GroupScatter:
    """The mean of a single trial fixes its variance. But a formula that misses the true mean changes the
    scores' shape, alike in all the groups. It is allowed for where it raises their variance."""
    root = fits.roots[0]
    # The residuals of a group that is expanded far from its own fit, as one without events may be, show that
    # distance and not the formula's error.
    distance = (np.vecmat(fits.sums.score[:, fits.own], fits.roots[1]) ** 2).sum(axis=1)
    near = distance < _FAR * (len(fits.own) + 4)
    near |= not near.any()
    whole = inverse_root(fits.information[near].sum(axis=0)).inverse
    values, axes = np.linalg.eigh(whole.T @ meat[near].sum(axis=0) @ whole)
    root = root @ (axes * np.sqrt(np.maximum(values, 1)))
    return replace(family_scatter(problem, fits), meat=root @ root.mT)


def _squared_scores(family: Family, coefs: Floats, own: Ints, block: Block) -> Parts:
    """Of each trial, also where a line totals several."""
    eta = block.predictor(coefs)
    mean = family.mean(eta)
    squares = block.y * (1 - 2 * mean) + mean**2
    if not family.is_canonical:
        squares *= (family.row_terms(eta, block.y).weight / (family.link.slope(eta) + 1e-300)) ** 2
    return (block.select(own).gram(block.weight * np.maximum(squares, 0)),)


def _dispersions(squares: Floats, information: Floats, df: Floats, least: float) -> tuple[Floats, float]:
    """Each group's, and the pooled one, which stands in where a group has no whole degree of freedom."""
    pooled = max(squares.sum() / information.sum(), least) if df.sum() > 1 - 1e-6 else np.nan
    own, trust = np.maximum(squares / (information + 1e-300), least) * (df > 0), np.minimum(df, 1)
    return trust * own + (1 - trust) * pooled, float(pooled)


def _of_tiny_groups(problem: Problem, fits: OwnFits, tiny: Bools) -> float:
    """The dispersion of the groups that their own fits leave without residuals, and that may well be the
    noisiest. It is measured about common slopes and, unless a group would still have none, its own
    intercept."""
    sums, totals = fits.sums, problem.totals
    common = np.average(sums.at, axis=0, weights=totals.count)
    score = (sums.score + np.matvec(sums.information, sums.at - common))[:, 0]
    own = (totals.rows >= 2) & (len(fits.own) > 1) & problem.basis.has_constant
    squares = sums.pearson + 2 * sums.rise(common) - own * score**2 / (sums.information[:, 0, 0] + 1e-100)
    return float(squares[tiny].sum() / ((totals.rows - own) * totals.repeats / totals.rows)[tiny].sum())


def _least(problem: Problem) -> float:
    """The family's own dispersion; or, where that is free, what keeps a perfect fit finite."""
    if not (problem.family.has_dispersion or problem.is_sampled):
        return 1.0
    return float(problem.least_pearson(problem.rows.together)[0] / problem.totals.count.sum())


def _relative(observed: Floats, expected: Floats) -> Floats:
    """The matrix ratio, which is 1 where nothing is expected."""
    root = inverse_sqrt(expected, NEGLIGIBLE * trace(expected))
    return root @ (observed - expected) @ root + np.eye(root.shape[-1])
