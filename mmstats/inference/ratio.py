"""Q, the statistic of the test of groups: the likelihood ratio of the groups' quadratic expansions.

A *part* is a set of groups that are taken as one. The hypothesis is that some parts agree in the contrasts of
a `Question`. That sorts the coefficients into three kinds of direction, which always come in this order:

- *free*: own coefficients that are not compared, and that each part fits for itself;
- *tested*: the contrasts, which all parts share under the hypothesis, and each part fits otherwise;
- *shared*: the columns in which groups never differ.

1. `Expansions.of` puts each group's information H, target and meat on those axes, once for a question.
2. `Expansions.gather` adds the groups up into parts, and profiles out each part's free coefficients.
3. `Expansions.ratio` fits the hypothesis, and takes each part's score s there. Q is Σ sᵀH⁻¹s in the tested
   directions, plus what is gained by fitting the shared ones again.

None of this needs a pass. `equality` refers Q to its null distribution.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.linalg import Root, add_by, inverse_root, quick_root, take_sorted, times, trace
from mmstats.inference.groupwise import NEGLIGIBLE, GroupScatter
from mmstats.runtime.lazy import cached_property

Groups = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Question:
    """Which combinations of the working coefficients are compared: the orthonormal rows of ``contrasts``.

    With ``own_intercepts`` each group, and not only each part, has a free intercept. A group's information at
    that intercept is ``kept`` times that of its expansion. ``of_intercept`` says that the intercept is
    compared while slopes are free.

    Groups outside a test still inform the shared coefficients of those with the same number in ``sets``.
    ``ties`` says how far such a group's own coefficients are held to those of the other groups outside: from
    0, where they are free, to 1, where they are equal.
    """

    contrasts: Floats
    own_intercepts: bool = False
    kept: Floats | float = 1.0
    sets: Ints | None = None
    ties: Floats | float = 0.0
    of_intercept: bool = False


class PartSums(NamedTuple):
    """The sums of each part, with its free coefficients profiled out."""

    # In the tested and then the shared directions.
    information: Floats
    target: Floats
    # In the tested directions: the meat, and a root of the inverse information.
    meat: Floats
    root: Root
    # The profiled tested directions, as columns on the groups' free and tested axes.
    lift: Floats
    # What its groups add to a test of other parts, and which of the question's sets it is in.
    outside: Floats
    set: Ints
    # The trace of its information before profiling, by which rounding is judged; and its count.
    magnitude: Floats
    cases: Floats
    # Its dispersion is squares / df, and its meat has 1 / noise degrees of freedom.
    squares: Floats
    df: Floats
    noise: Floats
    # Its groups' values in the `GroupScatter`, combined by their shares of its variance.
    skew: Floats
    deviance_gap: Floats


@dataclass(frozen=True, eq=False)
class Expansions:
    """Each group's information, target and meat on the free, tested and shared axes of one question.

    The ``meat`` covers only the first two kinds. If clusters span the groups, ``own_axes`` has those axes in
    the own columns. ``magnitude`` is the trace of a group's information. ``columns`` (tested axes × width)
    has each working column on the tested axes. Information below ``least`` is rounding.
    """

    scatter: GroupScatter
    question: Question
    count: Floats
    n_free: int
    information: Floats
    target: Floats
    meat: Floats
    own_axes: Floats | None
    magnitude: Floats
    columns: Floats
    least: float

    @classmethod
    def of(cls, scatter: GroupScatter, question: Question, count: Floats) -> "Expansions":
        sums, own = scatter.fits.sums, scatter.fits.own
        n_own, least = len(own), 1e-13 * trace(sums.information).sum()
        kept = np.full((len(sums.at), 1), np.reshape(question.kept, (-1, 1)))
        if question.own_intercepts:
            n_own -= 1
            kept *= ~_have_constant_features(sums.information)[:, None]
        n_free = n_own - len(question.contrasts)
        axes, columns = _question_axes(sums.information, own, question, least)
        # The targets are taken about the groups' mean coefficients, which changes no difference.
        target = (kept > 0) * sums.score + kept * np.matvec(sums.information, sums.at - sums.at.mean(axis=0))
        information = kept[:, None] * axes.mT @ sums.information @ axes
        own_axes = take_sorted(axes, own, 1)[:, :, :n_own]
        meat = own_axes.mT @ scatter.finite_meat @ own_axes
        if scatter.is_trusted:
            meat *= kept[:, None]
        return cls(
            scatter,
            question,
            count,
            n_free,
            information,
            target=np.vecmat(target, axes),
            meat=meat,
            own_axes=None if scatter.spanning is None else own_axes,
            magnitude=trace(information),
            columns=columns[n_free:n_own],
            least=least,
        )

    @property
    def n_tested(self) -> int:
        return len(self.question.contrasts)

    @property
    def _n_own(self) -> int:
        return self.n_free + self.n_tested

    def gather(self, parts: Sequence[Groups]) -> PartSums:
        """Add up each part's groups, and profile out its free coefficients."""
        scatter, n_tested = self.scatter, self.n_tested
        groups = np.fromiter(chain.from_iterable(parts), np.intp)
        starts = np.cumsum([0, *map(len, parts[:-1])])

        def add(values: Floats) -> Floats:
            return values[groups] if len(parts) == len(groups) else np.add.reduceat(values[groups], starts)

        information, target, meat = add(self.information), add(self.target), add(self.meat)
        magnitude = add(self.magnitude)
        lift = self._profiling(information, NEGLIGIBLE * magnitude)
        own_lift = lift[:, : self._n_own, :n_tested]
        if self.n_free:
            information, target, meat = _lifted(information, target, meat, lift, own_lift)

        # Within a part, a group counts by its variance, or by the pooled one where that is more.
        tested = np.s_[:, self.n_free : self._n_own, self.n_free : self._n_own]
        weight = np.fmax(trace(self.meat[tested]), scatter.pooled * trace(self.information[tested]))
        weight = np.maximum(weight, 0) / (np.abs(weight).max() + 1e-300) + 1e-50
        total = add(weight)
        # A term's uneven leverage counts by the term's share of the contrasts.
        squared_contrasts = (self.question.contrasts[:, scatter.fits.own] ** 2).sum(axis=0)
        term_shares = np.bincount(scatter.fits.terms, squared_contrasts) / n_tested
        df = np.where(np.isfinite(scatter.df), scatter.df, 0)
        noise = df / np.maximum(df, 1) ** 2 + scatter.leverage_noise @ term_shares**2
        return PartSums(
            information=information,
            target=target,
            meat=meat,
            root=quick_root(information[:, :n_tested, :n_tested], least=NEGLIGIBLE * magnitude + 1e-280),
            lift=own_lift,
            outside=add(self._outside),
            set=self._sets[groups[starts]],
            magnitude=magnitude,
            cases=add(self.count),
            squares=add(df * scatter.dispersion),
            df=add(df),
            noise=add(weight**2 * noise) / total**2,
            skew=add(weight**3 * scatter.skew) / total**3,
            deviance_gap=add(weight * scatter.deviance_gap) / total,
        )

    def ratio(self, parts: PartSums, members: Ints, owner: Ints) -> tuple[Floats, Floats, Floats]:
        """Each test's Q at unit dispersion, its degrees of freedom, and the inverse of its parts' total
        information in the tested directions. Part ``members[i]`` is in test ``owner[i]``, which is sorted."""
        tested, shared = slice(self.n_tested), slice(self.n_tested, None)
        information, target = parts.information[members], parts.target[members]
        root = parts.root.inverse[members]
        starts, has_shared = np.flatnonzero(np.diff(owner, prepend=-1)), self._outside.size > 0

        def add(values: Floats) -> Floats:
            return add_by(owner, values, len(starts))

        total, total_target = add(information), add(target)
        least = NEGLIGIBLE * np.minimum.reduceat(parts.magnitude[members], starts)
        least += 1e-14 * add(parts.magnitude[members]) + 1e-280
        null_root = pooled_root = quick_root(total[:, tested, tested], least=least)
        if has_shared:
            least += 1e-13 * self.magnitude.sum()
            outside = self._outside_by_set[parts.set[members[starts]]] - add(parts.outside[members])
            outside = _eliminated(outside, self._n_own, least)
            total[:, shared, shared] += outside[:, :-1, :-1]
            total_target[:, shared] += outside[:, :-1, -1]
            null_root = quick_root(total, least=least)

        # Scores at the null fit keep their digits where two sums of squares would cancel.
        null_coefs = np.matvec(null_root.inverse, np.vecmat(total_target, null_root.inverse))
        score = target - np.matvec(information, null_coefs[owner])
        whitened = np.vecmat(score[:, tested], root)
        statistic = add(np.vecdot(whitened, whitened))
        df = add(parts.root.rank[members].astype(float)) - null_root.rank
        if has_shared:
            cross = information[:, shared, tested] @ root
            shared_root = quick_root(total[:, shared, shared] - add(cross @ cross.mT), least=least)
            shared_score = np.vecmat(add(np.matvec(cross, whitened)), shared_root.inverse)
            statistic, df = statistic + np.vecdot(shared_score, shared_score), df + shared_root.rank
        return statistic * (df > 0), np.maximum(df, 0), pooled_root.pseudo_inverse

    def narrowed(self, chosen: Ints) -> "Expansions":
        """The expansions for testing only these of the tested working columns, with the others free.

        The directions that were free already are profiled out group by group. So a narrow question costs
        little however wide the model is, but holds only where each group is a part by itself.
        """
        n_tested = self.n_tested
        others = np.setdiff1d(np.flatnonzero(self.question.contrasts.any(axis=0)), chosen)
        turn = _whitened(np.eye(n_tested), (self.columns[:, others], self.columns[:, chosen]), self.least)
        lift = self._profiling_by_group.copy()
        lift[:, :, :n_tested] = times(lift[:, :, :n_tested], turn)
        own_lift = lift[:, : self._n_own, :n_tested]
        information, target, meat = _lifted(self.information, self.target, self.meat, lift, own_lift)
        return replace(
            self,
            question=replace(self.question, contrasts=np.eye(self.columns.shape[1])[chosen]),
            n_free=len(others),
            information=information,
            target=target,
            meat=meat,
            own_axes=None if self.own_axes is None else self.own_axes @ own_lift,
            columns=turn[:, len(others) :].T @ self.columns,
        )

    def _profiling(self, information: Floats, least: Floats) -> Floats:
        """For each information matrix, the tested and shared directions as columns, less what the free
        coefficients can make up for."""
        n_free = self.n_free
        if not n_free:
            return np.broadcast_to(np.eye(information.shape[1]), information.shape)
        free, lift = information[:, :n_free, :n_free], np.zeros(information[:, :, n_free:].shape)
        lift[:, n_free:] = np.eye(information.shape[1] - n_free)
        if self.question.of_intercept:
            # A slope that a part cannot tell from its intercept, as of an absent level, stays the common one.
            tested_first = information[:, self._n_own - 1 :: -1, self._n_own - 1 :: -1]
            null = quick_root(_eliminated(tested_first, self.n_tested, least), least=least).null[:, ::-1]
            keep = np.eye(n_free) - null @ null.mT
            free = keep @ free @ keep
        root = quick_root(free, least=least).inverse
        lift[:, :n_free] = root @ -(root.mT @ information[:, :n_free, n_free:])
        return lift

    @cached_property
    def _profiling_by_group(self) -> Floats:
        return self._profiling(self.information, NEGLIGIBLE * self.magnitude)

    @property
    def _sets(self) -> Ints:
        return np.zeros(len(self.count), dtype=np.intp) if self.question.sets is None else self.question.sets

    @cached_property
    def _outside(self) -> Floats:
        """What each group adds to a test that it is not in: its information, bordered by its target, with its
        own coefficients profiled out but for the share ``ties``. It is empty if no column is shared."""
        n_own, information = self._n_own, self.information
        if n_own == information.shape[1]:
            return np.zeros((len(information), 0, 0))
        bordered = np.pad(information, [(0, 0), (0, 1), (0, 1)])
        bordered[:, -1, :-1] = bordered[:, :-1, -1] = self.target
        ties = np.broadcast_to(self.question.ties, len(bordered))[:, None, None]
        outside = ties * bordered
        outside[:, n_own:, n_own:] += (1 - ties) * _eliminated(bordered, n_own, NEGLIGIBLE * self.magnitude)
        return outside

    @cached_property
    def _outside_by_set(self) -> Floats:
        return add_by(self._sets, self._outside, int(self._sets.max()) + 1)


def _have_constant_features(information: Floats) -> Bools:
    """Which groups have the same features in all their rows, as one of a single row has. Their own intercepts
    leave only rounding, which must not pass for information."""
    first = information[:, 0]
    explained = first * (first / (first[:, :1] + 1e-300))
    return (explained >= (1 - 1e-13) * np.einsum("gjj->gj", information)).all(axis=1)


def _question_axes(information: Floats, own: Ints, question: Question, least: float) -> tuple[Floats, Floats]:
    """For each group, the free, tested and shared directions as columns; and the working columns on those.

    Each kind is whitened and made orthogonal to the earlier ones over all the groups. That changes no test,
    and keeps a group's rank free of the columns' correlations. Own intercepts are profiled out by centring
    the columns on each group's means.
    """
    columns = np.eye(information.shape[1])
    if question.own_intercepts:
        varying, means = columns[:, own[1:]], information[:, 0] / (information[:, :1, 0] + 1e-300)
    else:
        varying, means = columns[:, own], np.zeros(information.shape[:2])
    total = information.sum(axis=0) - information[:, 0].T @ means
    free = varying @ linalg.null_space(question.contrasts @ varying)
    axes = _whitened(total, (free, question.contrasts.T, np.delete(columns, own, axis=1)), least)
    by_group = np.tile(axes, (len(means), 1, 1))
    by_group[:, 0] -= means @ axes
    return by_group, axes.T @ total


def _whitened(metric: Floats, matrices: Sequence[Floats], least: float) -> Floats:
    """The matrices' columns, made orthonormal in turn under ``metric``. One that adds nothing becomes 0."""
    axes = metric[:, :0]
    for matrix in matrices:
        left = matrix - axes @ (axes.T @ metric @ matrix)
        axes = np.hstack([axes, left @ inverse_root(left.T @ metric @ left, least=least).inverse])
    return axes


def _lifted(
    information: Floats, target: Floats, meat: Floats, lift: Floats, own_lift: Floats
) -> tuple[Floats, Floats, Floats]:
    """The sums along the columns of ``lift``. ``own_lift`` is the corner of it that the meat covers."""
    return lift.mT @ information @ lift, np.vecmat(target, lift), own_lift.mT @ meat @ own_lift


def _eliminated(matrices: Floats, size: int, least: Floats) -> Floats:
    """The Schur complement of each matrix's leading block, which profiles out its first ``size`` axes."""
    cross = matrices[:, size:, :size] @ quick_root(matrices[:, :size, :size], least=least + 1e-280).inverse
    return matrices[:, size:, size:] - cross @ cross.mT
