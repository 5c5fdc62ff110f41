"""Columns that earlier ones nearly determine, such as high raw powers.

Covariances square the rounding, so they cannot tell such a column from an alias. The rows can. Each doubtful
column is replaced by what the earlier ones leave of it, and that is measured in another pass. What is then
only rounding is an alias. Anything more is a column like any other, and is judged by what it adds.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.engine.basis import Basis, find_relations
from mmstats.engine.blocks import Block
from mmstats.engine.moments import Moments, column_moments
from mmstats.engine.rows import MappedRows, Rows
from mmstats.engine.terms import Term

# Covariances give few correct digits of what is left of a column, once that is this share of its variance.
_DOUBTFUL = 1e-9
# A sum that cancels to this share of its terms is rounding: a few hundred units in the last place.
_ROUNDING = 1e-13
# Each round gains four digits or more, or settles a further column.
_ROUNDS = 12


@dataclass(frozen=True)
class DistinctColumns:
    """The columns ``x @ change``, or the user's own if that is None. ``centre`` is the mean of x."""

    moments: Moments
    terms: Sequence[Term]
    aliases: Bools | bool = False
    change: Floats | None = None
    centre: Floats | None = None

    def to_original(self, basis: Basis) -> Basis:
        """A basis of these columns as one of the user's."""
        if self.change is None or self.centre is None:
            return basis
        maps = {name: self.change @ getattr(basis, name) for name in ("matrix", "to_user", "origin")}
        return replace(basis, centre=self.centre * basis.has_constant, **maps)


def set_apart(rows: Rows, moments: Moments, terms: Sequence[Term], count: float) -> DistinctColumns:
    """Columns with the span of the user's, of which each is either an alias or clearly not one."""
    width, spread = len(moments.mean), np.sqrt(np.diag(moments.cov))
    centred = bool(moments.mean[spread == 0].any())

    def squares(of: Moments) -> Floats:
        return of.cov if centred else of.cov + np.outer(of.mean, of.mean)

    def measure(combinations: Floats) -> Moments:
        return column_moments(MappedRows(rows, partial(Block.combined, matrix=combinations)))

    if width >= count or _are_distinct(squares(moments)):
        return DistinctColumns(moments, terms)
    noise = _ROUNDING * np.hypot(moments.mean, spread)
    change, current = np.eye(width), moments
    aliases = np.diag(squares(moments)) == 0
    for _ in range(_ROUNDS):
        least = np.maximum(_DOUBTFUL * np.diag(squares(current)), (noise @ np.abs(change)) ** 2)
        relations = find_relations(squares(current), False, aliases, least)
        if not (doubtful := [j for j in relations if not aliases[j]]):
            break
        left = change @ np.column_stack([relations[j] for j in doubtful])
        aliases[doubtful] = np.sqrt(np.diag(squares(measure(left)))) <= noise @ np.abs(left)
        before = change.copy()
        change[:, doubtful] = left
        change[:, aliases] = np.eye(width)[:, aliases]
        if (change == before).all():
            break
        current = measure(change)
    if (change == np.eye(width)).all():
        return DistinctColumns(moments, terms, aliases)
    # The means must be those of the very columns that the basis will make of the user's.
    current = replace(current, mean=moments.mean @ change)
    return DistinctColumns(current, _with_parents(terms, change), aliases, change, moments.mean)


def _are_distinct(squares: Floats) -> bool:
    varies = np.diag(squares) > 0
    squares = squares[np.ix_(varies, varies)]
    with suppress(np.linalg.LinAlgError):
        return bool((np.diag(np.linalg.cholesky(squares)) ** 2 > _DOUBTFUL * np.diag(squares)).all())
    return False


def _with_parents(terms: Sequence[Term], change: Floats) -> list[Term]:
    """A term that now holds parts of others cannot stay without them."""
    starts = [term.start for term in terms]
    holds = np.logical_or.reduceat(np.logical_or.reduceat(change != 0, starts), starts, axis=1)
    return [
        replace(term, parents=tuple(sorted({*term.parents, *np.flatnonzero(holds[:t, t]).tolist()})))
        for t, term in enumerate(terms)
    ]
