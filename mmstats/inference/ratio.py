"""The likelihood ratio Q of "these parts share some coefficients", from their groups' expansions."""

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

    A part's other own coefficients are free. With ``own_intercepts``, so is each group's intercept, at which
    it has ``kept`` times the information of its expansion. The shared coefficients are also learned from the
    other groups of the same one of ``sets``, each of which keeps the share ``ties`` of what it would add if
    it had no own coefficients. ``of_intercept`` says that the intercept is compared beside free slopes.
    """

    contrasts: Floats
    own_intercepts: bool = False
    kept: Floats | float = 1.0
    sets: Ints | None = None
    ties: Floats | float = 0.0
    of_intercept: bool = False


class PartSums(NamedTuple):
    """By part, in the tested and then the shared directions. ``tied`` is what its groups would add to a test
    of others. ``lift`` turns the meat's axes into the tested ones. ``size`` is the trace of its information.
    ``squares`` is its dispersion times its ``df``, and ``noise`` one over the degrees of freedom of its meat.
    The rest is as in `GroupScatter`."""

    information: Floats
    target: Floats
    tied: Floats
    set: Ints
    meat: Floats
    lift: Floats
    own: Root
    size: Floats
    cases: Floats
    squares: Floats
    df: Floats
    noise: Floats
    skew: Floats
    gap: Floats


@dataclass(frozen=True, eq=False)
class Expansions:
    """The groups' sums on the axes of one question: the ``free``, the tested and the shared directions.

    The ``meat`` covers the first two kinds. If clusters span the groups, ``axes`` has those in the own
    columns. ``size`` is the trace of a group's information, and ``count`` its cases. ``columns`` has each
    working column on the tested axes, where one whose square is below ``least`` is none.
    """

    scatter: GroupScatter
    question: Question
    count: Floats
    free: int
    information: Floats
    target: Floats
    meat: Floats
    axes: Floats | None
    size: Floats
    columns: Floats
    least: float

    @classmethod
    def of(cls, scatter: GroupScatter, question: Question, count: Floats) -> "Expansions":
        sums, own = scatter.fits.sums, scatter.fits.own
        width, least = len(own) - question.own_intercepts, 1e-13 * trace(sums.information).sum()
        free, (axes, columns) = width - len(question.contrasts), _axes(sums.information, own, question, least)
        kept = (question.kept * ~(_are_flat(sums.information) & question.own_intercepts))[:, None]
        centred = (kept > 0) * sums.score + kept * np.matvec(sums.information, sums.at - sums.at.mean(axis=0))
        information = kept[:, None] * axes.mT @ sums.information @ axes
        mine = take_sorted(axes, own, 1)[:, :, :width]
        meat = mine.mT @ scatter.known_meat @ mine
        if scatter.is_trusted:
            meat *= kept[:, None]
        return cls(
            *(scatter, question, count, free, information),
            target=np.vecmat(centred, axes),
            meat=meat,
            axes=None if scatter.spanning is None else mine,
            size=trace(information),
            columns=columns[free:width],
            least=least,
        )

    @property
    def tested(self) -> int:
        return len(self.question.contrasts)

    def narrowed(self, chosen: Ints) -> "Expansions":
        """For the question of only these working columns, which are among those tested here. It holds only
        where each group is a part by itself. The directions that are free already are gone from it, so a
        narrow question costs little however wide the model is."""
        tested, own = self.tested, self._own
        others = np.setdiff1d(np.flatnonzero(self.question.contrasts.any(axis=0)), chosen)
        turn = _whitened(np.eye(tested), (self.columns[:, others], self.columns[:, chosen]), self.least)
        lift = self._lift_alone.copy()
        lift[:, :, :tested] = times(lift[:, :, :tested], turn)
        mine = lift[:, :own, :tested]
        information, target, meat = _lifted(self.information, self.target, self.meat, lift, mine)
        return replace(
            self,
            question=replace(self.question, contrasts=np.eye(self.columns.shape[1])[chosen]),
            free=len(others),
            information=information,
            target=target,
            meat=meat,
            axes=None if self.axes is None else self.axes @ mine,
            columns=turn[:, len(others) :].T @ self.columns,
        )

    @property
    def _own(self) -> int:
        return self.free + self.tested

    @cached_property
    def _lift_alone(self) -> Floats:
        return self._freed(self.information, NEGLIGIBLE * self.size)

    @property
    def _sets(self) -> Ints:
        return np.zeros(len(self.count), dtype=np.intp) if self.question.sets is None else self.question.sets

    @cached_property
    def _tied(self) -> Floats:
        """Each group's information, bordered by its target, with most of its own coefficients fitted."""
        own, information = self._own, self.information
        if own == information.shape[1]:
            return np.zeros((len(information), 0, 0))
        whole = _bordered(information, self.target)
        rest = _eliminated(whole, own, NEGLIGIBLE * self.size)
        ties = np.broadcast_to(self.question.ties, len(whole))[:, None, None]
        tied = ties * whole
        tied[:, own:, own:] += (1 - ties) * rest
        return tied

    @cached_property
    def _tied_by_set(self) -> Floats:
        return add_by(self._sets, self._tied, int(self._sets.max()) + 1)

    def gather(self, parts: Sequence[Groups]) -> PartSums:
        scatter, free, tested = self.scatter, self.free, self.tested
        groups, starts = (
            np.fromiter(chain.from_iterable(parts), np.intp),
            np.cumsum([0, *map(len, parts[:-1])]),
        )

        def add(values: Floats) -> Floats:
            return values[groups] if len(parts) == len(groups) else np.add.reduceat(values[groups], starts)

        information, target, meat = add(self.information), add(self.target), add(self.meat)
        size = add(self.size)
        lift = self._freed(information, NEGLIGIBLE * size)
        mine = lift[:, : self._own, :tested]
        if free:
            information, target, meat = _lifted(information, target, meat, lift, mine)
        # Within a part, a group counts by its variance, or by the pooled one where that is more.
        span = slice(free, self._own)
        mass = np.fmax(
            trace(self.meat[:, span, span]), scatter.pooled * trace(self.information[:, span, span])
        )
        mass = np.maximum(mass, 0) / (np.abs(mass).max() + 1e-300) + 1e-50
        shares = np.bincount(
            scatter.fits.terms, (self.question.contrasts[:, scatter.fits.own] ** 2).sum(axis=0)
        )
        df = np.where(np.isfinite(scatter.df), scatter.df, 0)
        noise = df / np.maximum(df, 1) ** 2 + scatter.excess @ (shares / tested) ** 2
        total = add(mass)
        return PartSums(
            *(information, target, add(self._tied), self._sets[groups[starts]], meat, mine),
            quick_root(information[:, :tested, :tested], least=NEGLIGIBLE * size + 1e-280),
            *(size, add(self.count), add(df * scatter.dispersion), add(df)),
            *(
                add(mass**2 * noise) / total**2,
                add(mass**3 * scatter.skew) / total**3,
                add(mass * scatter.gap) / total,
            ),
        )

    def _freed(self, information: Floats, least: Floats) -> Floats:
        """The tested and shared directions, less what each part's free coefficients can make up for."""
        free, own = self.free, self._own
        if not free:
            return np.broadcast_to(np.eye(information.shape[1]), information.shape)
        among, lift = information[:, :free, :free], np.zeros(information[:, :, free:].shape)
        lift[:, free:] = np.eye(information.shape[1] - free)
        if self.question.of_intercept:
            # A slope that a part cannot tell from its intercept, as of an absent level, stays the common one.
            null = quick_root(
                _eliminated(information[:, own - 1 :: -1, own - 1 :: -1], self.tested, least), least=least
            ).null[:, ::-1]
            keep = np.eye(free) - null @ null.mT
            among = keep @ among @ keep
        root = quick_root(among, least=least).inverse
        lift[:, :free] = root @ -(root.mT @ information[:, :free, free:])
        return lift

    def ratio(self, parts: PartSums, members: Ints, owner: Ints) -> tuple[Floats, Floats, Floats]:
        """Each test's Q and degrees of freedom, and the inverse of its information on the tested
        directions."""
        size, tested = int(owner[-1]) + 1, self.tested
        information = parts.information[members]
        target = parts.target[members]
        root = parts.own.inverse[members]
        total, aim = add_by(owner, information, size), add_by(owner, target, size)
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        least = NEGLIGIBLE * np.minimum.reduceat(parts.size[members], starts)
        least += 1e-14 * add_by(owner, parts.size[members], size) + 1e-280
        whole = pooled = quick_root(total[:, :tested, :tested], least=least)
        if shared := self._tied.size > 0:
            least += 1e-13 * self.size.sum()
            others = self._tied_by_set[parts.set[members[starts]]] - add_by(owner, parts.tied[members], size)
            others = _eliminated(others, self._own, least)
            total[:, tested:, tested:] += others[:, :-1, :-1]
            aim[:, tested:] += others[:, :-1, -1]
            whole = quick_root(total, least=least)
        # Scores at the null fit keep their digits where two sums of squares would cancel.
        null = np.matvec(whole.inverse, np.vecmat(aim, whole.inverse))
        score = target - np.matvec(information, null[owner])
        apart = np.vecmat(score[:, :tested], root)
        statistic = add_by(owner, np.vecdot(apart, apart), size)
        df = add_by(owner, parts.own.rank[members].astype(float), size) - whole.rank
        if shared:
            cross = information[:, tested:, :tested] @ root
            rest = quick_root(total[:, tested:, tested:] - add_by(owner, cross @ cross.mT, size), least=least)
            along = np.vecmat(add_by(owner, np.matvec(cross, apart), size), rest.inverse)
            statistic, df = statistic + np.vecdot(along, along), df + rest.rank
        return statistic * (df > 0), np.maximum(df, 0), pooled.pseudo_inverse


def _are_flat(information: Floats) -> Bools:
    """Which groups have the same features in all their rows, as one of a single row has. Their own intercepts
    leave only rounding, which must not pass for information."""
    first = information[:, 0]
    explained = first * (first / (first[:, :1] + 1e-300))
    return (explained >= (1 - 1e-13) * np.einsum("gjj->gj", information)).all(axis=1)


def _axes(information: Floats, own: Ints, question: Question, least: float) -> tuple[Floats, Floats]:
    """For each group, the free, tested and shared directions as columns; and the working columns on those.

    Each block is whitened and freed of the earlier ones over all the groups. That changes no test, and keeps
    a group's rank free of the columns' correlations.
    """
    columns = np.eye(information.shape[1])
    mine = columns[:, own[int(question.own_intercepts) :]]
    means = information[:, 0] / (information[:, :1, 0] + 1e-300) * question.own_intercepts
    total = information.sum(axis=0) - information[:, 0].T @ means
    free = mine @ linalg.null_space(question.contrasts @ mine)
    axes = _whitened(total, (free, question.contrasts.T, np.delete(columns, own, axis=1)), least)
    lifted = np.tile(axes, (len(means), 1, 1))
    lifted[:, 0] -= means @ axes
    return lifted, axes.T @ total


def _whitened(total: Floats, blocks: Sequence[Floats], least: float) -> Floats:
    """The blocks' columns, made orthonormal in turn under ``total``. One that adds nothing becomes zero."""
    axes = total[:, :0]
    for block in blocks:
        left = block - axes @ (axes.T @ total @ block)
        axes = np.hstack([axes, left @ inverse_root(left.T @ total @ left, least=least).inverse])
    return axes


def _lifted(
    information: Floats, target: Floats, meat: Floats, lift: Floats, mine: Floats
) -> tuple[Floats, Floats, Floats]:
    """The sums along the columns of ``lift``. ``mine`` is its part that the meat covers."""
    return lift.mT @ information @ lift, np.vecmat(target, lift), mine.mT @ meat @ mine


def _bordered(information: Floats, target: Floats) -> Floats:
    whole = np.pad(information, [(0, 0), (0, 1), (0, 1)])
    whole[:, -1, :-1] = whole[:, :-1, -1] = target
    return whole


def _eliminated(matrices: Floats, size: int, least: Floats) -> Floats:
    """The Schur complement of each matrix's leading block."""
    cross = matrices[:, size:, :size] @ quick_root(matrices[:, :size, :size], least=least + 1e-280).inverse
    return matrices[:, size:, size:] - cross @ cross.mT
