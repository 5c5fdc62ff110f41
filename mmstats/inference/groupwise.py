"""The variance of each group's score, measured about the groups' own fits, where no difference inflates it.

It is the sandwich's meat. A small group cannot show how its variance changes with the features, so its meat
leans on the shape that all the groups show, at its own dispersion.

The fits in which each group has its own coefficients: the alternative of the test of groups.

What the residuals about the groups' own fits show of their variance: by row, or by cluster.

What clusters that span groups, as patients seen in each period do, change in the test of the groups.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by, any_root, inverse_root, sorting, trace
from mmstats.engine.problem import Problem
from mmstats.engine.sums import Sums
from mmstats.families import Family
from mmstats.inference.clusters import Cells, Frame, cluster_scatter
from mmstats.inference.covariance import row_leverage
from mmstats.runtime.lazy import cached_property
from mmstats.runtime.resources import thread_count, threaded_map

# With less than this share of a group's information, a direction is not estimable from its rows.
NEGLIGIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class OwnFits:
    """Each group has its own coefficients in the columns ``own``, and shares the others within its one of
    ``sets``. ``terms`` numbers the term of each own column.

    All is read from the expansions, so a separated group needs no special care.
    """

    sums: Sums
    own: Ints
    terms: Ints
    sets: Ints

    @cached_property
    def information(self) -> Floats:
        """Groups × own × own."""
        return self.sums.information[:, self.own[:, None], self.own]

    @cached_property
    def roots(self) -> tuple[Floats, Floats]:
        """Roots of that information and of its inverse, on axes that are alike in all groups."""
        total = self.information.sum(axis=0)
        whole = inverse_root(total).inverse
        part = whole.T @ self.information @ whole
        inverse = whole @ inverse_sqrt(part, NEGLIGIBLE * trace(part))
        return self.information @ inverse, inverse

    @cached_property
    def frame(self) -> Frame:
        sums, size = self.sums, int(self.sets.max()) + 1
        columns = np.eye(sums.at.shape[1])
        own, shared = columns[:, self.own] @ self.roots[1], np.delete(columns, self.own, axis=1)
        lift = shared - own @ (own.mT @ sums.information @ shared)
        rest = add_by(self.sets, lift.mT @ sums.information @ lift, size)
        least = 1e-13 * add_by(self.sets, trace(sums.information), size)
        common = lift @ inverse_root(rest, least=least).inverse[self.sets]
        coefs = np.matvec(own, np.vecmat(sums.target, own))
        coefs += np.matvec(common, add_by(self.sets, np.vecmat(sums.target, common), size)[self.sets])
        root = np.concatenate([own, common], axis=2)
        return Frame(sums.at, root, columns[self.own], coefs - sums.at, len(self.own))

    @property
    def leverage(self) -> Floats:
        """The degrees of freedom that each group's rows give to the fits."""
        return trace(self.frame.root.mT @ self.sums.information, self.frame.root)

    @property
    def squares(self) -> Floats:
        """Each group's Pearson χ², without what rounding leaves of none."""
        assert self.frame.step is not None
        squares = self.sums.pearson + 2 * self.sums.rise(self.sums.at + self.frame.step)
        return np.where(squares > 1e-12 * self.sums.pearson, squares, 0)


def inverse_sqrt(matrices: Floats, least: Floats | float) -> Floats:
    """The symmetric root of each pseudo-inverse."""
    root = inverse_root(matrices, least=least + 1e-280).inverse
    return root / (np.linalg.norm(root, axis=-2, keepdims=True) + 1e-300) @ root.mT


def without_rounding(df: Floats) -> Floats:
    """Degrees of freedom, made whole where only rounding hinders it, since some rules turn on 0, 1 or 2."""
    return np.maximum(np.where(np.abs(df - np.rint(df)) > 1e-6, df, np.rint(df)), 0)


_EMPTY_PER_FILLED = 5
# A thread takes the clusters that make so many numbers at a time, but not fewer than these.
_RUN_CELLS, _SHORTEST_RUN = 2**18, 1000


class Crossing(NamedTuple):
    """The statistic's mean over what it would be for independent groups; tr (AM)² over its mean squared; and
    the most residual degrees of freedom that so many clusters have."""

    ratio: float
    squares: float
    df_resid: float


@dataclass(frozen=True, eq=False)
class Spanning:
    """By group: the ``clusters`` that it has rows of, numbered from 0; and the ``scores`` (any number × own
    columns) of its ``members``, which are those clusters or others that give the same sums of products."""

    n_clusters: int
    clusters: list[Ints]
    members: list[Ints]
    scores: list[Floats]

    @classmethod
    def of(cls, cells: Cells, roots: Floats, threads: int) -> "Spanning | None":
        """None if no cluster spans groups. Each group's one of ``roots`` undoes its scores' whitening."""
        codes, names = pd.factorize(cells.cluster)
        if len(names) == len(codes):
            return None
        (n_groups, width, _), ends = roots.shape, np.searchsorted(cells.unit, np.arange(1, len(roots)))
        members = clusters = np.split(codes, ends)
        scores = np.split(cells.values[0], ends)
        if (size := n_groups * width) * n_groups < len(codes):
            # The tests read only the sums of products, and the rows of their root are fewer.
            run, place = np.divmod(codes, max(_RUN_CELLS * len(names) // (len(codes) * width), _SHORTEST_RUN))
            runs = np.split(sorting(run), np.cumsum(np.bincount(run))[:-1])
            gram: Any = sum(threaded_map(partial(_products, cells, place, n_groups), runs, threads))
            root = any_root(gram.toarray() if sparse.issparse(gram) else gram)
            members, scores = [np.arange(size)] * n_groups, np.hsplit(root.T, n_groups)
        return cls(
            len(names), clusters, members, [own @ root.T for own, root in zip(scores, roots, strict=True)]
        )

    def count(self, groups: Ints) -> int:
        """The clusters that have rows in any of these groups."""
        if len(groups) == len(self.clusters):
            return self.n_clusters
        return _renumbered(np.concatenate([self.clusters[group] for group in groups]))[1]


def crossing(
    spanning: Spanning,
    axes: Floats,
    parts: Sequence[tuple[int, ...]],
    lift: Floats,
    roots: Floats,
    pooled: Floats,
) -> Crossing:
    """A group's ``axes`` and then its part's ``lift`` take a cell's score to the tested directions. There,
    the inverse information has these ``roots`` in the parts, and is ``pooled`` in all together."""
    groups, place = np.concatenate(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    df_clusters, width = spanning.count(groups) - 1, roots.shape[1]
    cluster, size = _renumbered(np.concatenate([spanning.members[group] for group in groups]))
    pieces = [spanning.scores[g] @ turn for g, turn in zip(groups, axes[groups] @ lift[place], strict=True)]
    score = np.vstack(pieces)
    own = np.vstack([piece @ root for piece, root in zip(pieces, roots[place], strict=True)])
    together = add_by(cluster, score, size)
    apart = _side_by_side(own, cluster, np.repeat(place, list(map(len, pieces))), size, len(parts))
    mean = _squares(apart) - np.vdot(pooled, together.T @ together)
    independent = np.vdot(own, own) - np.vdot(pooled, score.T @ score)
    if not min(mean, independent) > 0:
        return Crossing(1.0, 1.0, df_clusters)
    apart /= np.sqrt(mean)
    together /= np.sqrt(mean)
    cross, whole = apart.T @ together, pooled @ together.T @ together
    gram = apart.T @ apart if len(parts) * width < size else apart @ apart.T
    squares = _squares(gram) - 2 * np.vdot(cross @ pooled, cross) + np.vdot(whole, whole.T)
    if not squares > 0:
        return Crossing(1.0, 1.0, df_clusters)
    return Crossing(mean / independent, squares, df_clusters / squares)


def _renumbered(codes: Ints) -> tuple[Ints, int]:
    """The codes without gaps, and how many differ."""
    places = np.cumsum(np.bincount(codes) > 0) - 1
    return places[codes], int(places[-1]) + 1


def _products(cells: Cells, codes: Ints, n_groups: int, chosen: Ints) -> Any:
    """The sums of products of some clusters' scores, from all their cells. ``codes`` tell those clusters
    apart."""
    table = _side_by_side(
        cells.values[0].take(chosen, 0), codes[chosen], cells.unit[chosen], codes[chosen].max() + 1, n_groups
    )
    return table.T @ table


def _side_by_side(values: Floats, cluster: Ints, part: Ints, n_clusters: int, n_parts: int) -> Any:
    """A row for each cluster, with its sums in each part. It is sparse if few clusters are in many parts."""
    width = values.shape[1]
    if n_clusters * n_parts <= _EMPTY_PER_FILLED * len(values):
        return add_by(cluster * n_parts + part, values, n_clusters * n_parts).reshape(n_clusters, -1)
    columns = part[:, None] * width + np.arange(width)
    return sparse.csr_array(
        (values.ravel(), (np.repeat(cluster, width), columns.ravel())), (n_clusters, n_parts * width)
    )


def _squares(matrix: Any) -> float:
    values = matrix.data if sparse.issparse(matrix) else matrix
    return float(np.vdot(values, values))


# At this many residual degrees of freedom, a group's own shape counts as much as the common one.
SHAPE_DF = 30.0


class Residuals(NamedTuple):
    """By group. ``meat`` and ``lone`` are as in `Meat`, on the own axes. The dispersion is ``squares`` over
    ``information``. The rest is as in `GroupScatter`."""

    meat: Floats
    lone: Floats
    squares: Floats
    information: Floats
    df: Floats
    excess: Floats
    skew: Floats
    gap: Floats
    kurtosis: float = 0.0
    spanning: Spanning | None = None


def row_residuals(problem: Problem, fits: OwnFits) -> Residuals:
    """A fit follows its noisiest rows most closely, so each squared residual is divided by (1 − h)², and in a
    large group, where a high leverage stands out, by up to (1 − h)³ (HC3 and HC4). That overstates an even
    variance, which is undone as far as normal features would explain it."""
    inverse, rows, frame = fits.roots[1], problem.totals.rows, fits.frame
    left = without_rounding(rows - fits.leverage)
    power = 2 + left / (left + SHAPE_DF)
    *grams, powers, reach, reach_squares = problem.rows.total(
        partial(_row_sums, problem.family, frame, fits.own, fits.terms, power), problem.rows.apart
    )
    meat, expected, lone = (inverse.mT @ gram @ inverse for gram in grams)
    squares, information, thirds, fourths, even_fourths, gap, size, size_squares = powers.T + 1e-150
    df = without_rounding(np.minimum(size**2 / size_squares, left) * (size > 1e-149))
    values, axes = np.linalg.eigh(expected + lone)
    most = (rows / np.maximum(left - 2, 1e-3)) ** power
    undo = axes / np.sqrt(np.clip(values, 1, np.maximum(most, 1)[:, None]))[:, None, :] @ axes.mT
    with np.errstate(all="ignore"):
        # A sample of normal errors shows a squared skewness of 6/n.
        skew = np.nan_to_num((thirds / squares) ** 2 / squares - 6 / rows**2)
        scale = squares.sum() / information.sum()
        kurtosis = np.nan_to_num(fourths.sum() / scale / scale / even_fourths.sum() - 3, posinf=0)
        excess = np.nan_to_num(reach_squares / (reach**2 + 1e-300)) - 1 / rows[:, None]
    return Residuals(
        meat=undo @ meat @ undo,
        lone=lone,
        squares=squares,
        information=information,
        df=df,
        excess=np.maximum(excess, 0),
        skew=np.clip(skew, 0, 1) * (df > 2),
        gap=gap / information * (df >= 1),
        kurtosis=max(float(kurtosis), 0),
    )


def _row_sums(family: Family, frame: Frame, own: Ints, terms: Ints, power: Floats, block: Block) -> Parts:
    score, information, leverage, factor = row_leverage(family, frame, block)
    rows, eta, mine = block.rows, block.predictor(frame.coefs), block.select(own)
    left, square = information * (1 - leverage) * (factor > 0), score**2
    stretch = factor ** (power[block.unit_of_row()] - 1)
    meat, lone = mine.gram(rows * square * factor * stretch), rows * information * (factor == 0)
    excess = family.deviance(family.within_range(eta), block.y) - family.row_terms(eta, block.y).pearson
    # A sampling weight makes a row count for more without making it any less variable.
    size = information * (block.repeats if block.sampled else 1)
    powers = [square, left, square * score, square**2, left**2, excess * information * block.weight / rows]
    powers += [size * (1 - leverage) * (factor > 0), size**2 * (1 - leverage) * (factor > 0)]
    root = frame.root[:, own, : len(own)]
    reach = (
        np.add.reduceat(mine.along(root @ root.mT) ** 2, np.flatnonzero(np.diff(terms, prepend=-1))) * size
    )
    return (
        meat,
        mine.gram(rows * information * stretch),
        mine.gram(lone) if lone.any() else np.zeros_like(meat),
        block.sum((rows * np.array(powers)).T),
        block.sum((rows * reach).T),
        block.sum((rows * reach**2).T),
    )


def cluster_residuals(problem: Problem, fits: OwnFits) -> Residuals:
    found, cells = cluster_scatter(problem.rows, problem.family, problem.rows.apart, fits.frame)
    (root, inverse), own = fits.roots, slice(len(fits.own))
    meat, lone = found.squares, found.lone[:, own, own]
    df, zeros = np.bincount(cells.unit) - 1.0, np.zeros(len(meat))
    measured = without_rounding(trace(inverse.mT, root) - trace(lone))
    noise = add_by(fits.terms, found.noise.T, fits.terms.max() + 1).T / np.bincount(fits.terms)
    return Residuals(
        *(meat, lone, trace(meat), measured, df * (measured > 0)),
        *(np.maximum(noise - 1 / np.maximum(df, 1)[:, None], 0), zeros, zeros),
        spanning=Spanning.of(cells, root, thread_count(problem.control)),
    )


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
