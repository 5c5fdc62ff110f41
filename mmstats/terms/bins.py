"""The levels of bins(x), and of s() of a factor: fine cells, some of which share a bin."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Self

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.data.histogram import Histogram, cuts_reached
from mmstats.formula.shaping import Shaping

_FINE_BINS = 32
_MOST_NAMED, _MOST_IN_RULE = 8, 30
MISSING = "missing"


@dataclass(frozen=True)
class Binning:
    """Its *cells* are the intervals that ``cuts`` make of a number, each closed on the left; then ``values``,
    which are a number's special codes or a factor's levels; and then "missing", if some rows were.

    ``members`` has each cell's bin. The first ``free`` cells may share bins, and only with their neighbours
    if they are ``ordered``. The effects of their bins rise or fall with ``direction``, unless that is 0. The
    bins are ``chosen`` if the response has a say in them.
    """

    cuts: tuple[float, ...] | None
    values: tuple[Any, ...]
    members: tuple[int, ...]
    free: int
    ordered: bool
    chosen: bool
    direction: int = 0

    @classmethod
    def of_numbers(cls, found: Histogram, shaping: Shaping) -> Self:
        special = np.isin(found.values, [code for code in shaping.special if not isinstance(code, str)])
        plain = found.where(~special)
        cuts = tuple(plain.cuts(_FINE_BINS) if shaping.cuts is None else plain.parting(shaping.cuts))
        values = tuple(found.values[special].tolist())
        members = tuple(range(len(cuts) + 1 + len(values) + bool(found.missing)))
        return cls(cuts, values, members, len(cuts) + 1, True, shaping.cuts is None)

    @classmethod
    def of_levels(cls, levels: tuple[Any, ...], ordered: bool, missing: bool, shaping: Shaping) -> Self:
        plain = [level for level in levels if level not in shaping.special]
        values = (*plain, *(level for level in levels if level in shaping.special))
        return cls(
            None, values, tuple(range(len(values) + missing)), len(plain), ordered, shaping.kind == "bins"
        )

    def merged(self, members: Ints, direction: int) -> Self:
        return replace(self, members=tuple(members.tolist()), direction=direction)

    @property
    def missing_cell(self) -> int:
        """If no value was missing at the fit, this is one past the last cell."""
        return len(self.values) + (0 if self.cuts is None else len(self.cuts) + 1)

    def cells_of(self, x: Floats) -> Ints:
        """The cell of each number."""
        assert self.cuts is not None
        cells = cuts_reached(self.cuts, x)
        for cell, code in enumerate(self.values, self.free):
            cells[x == code] = cell
        cells[np.isnan(x)] = self.missing_cell
        return cells

    def bins_of(self, cells: Ints) -> Ints:
        """One past the last cell leads to one past the last bin, and -1 to -1."""
        return np.array([*self.members, max(self.members) + 1, -1])[cells]

    @property
    def labels(self) -> tuple[Any, ...]:
        """Of the bins."""
        cells: list[list[int]] = [[] for _ in range(max(self.members) + 1)]
        for cell, member in enumerate(self.members):
            cells[member].append(cell)
        labels = [self._label(own) for own in cells if own[0] != self.missing_cell]
        missing, texts = MISSING, list(map(str, labels))
        while missing in texts:
            missing = f"({missing})"
        if len(set(texts)) < len(texts):
            labels = [f"{number}: {text}" for number, text in enumerate(texts, 1)]
        return (*labels, *[missing] * (len(labels) < len(cells)))

    def condition(self, name: str, bins: Collection[int]) -> str:
        """Some bins of the column ``name`` as a rule.

        >>> Binning((1.0, 2.5, 4.0), (), (0, 1, 2, 3, 4), 4, True, False).condition("x", {1, 2, 4})
        '1 <= x < 4, or x is missing'
        """
        cells = [
            cell for cell, member in enumerate(self.members) if member in bins and cell != self.missing_cell
        ]
        if self.cuts is None:
            values = [str(self.values[cell]) for cell in cells]
            more = f" and {len(values) - _MOST_IN_RULE:,} more" * (len(values) > _MOST_IN_RULE)
            parts = [
                f"{name} {'in' if values[1:] else 'is'} {', '.join(values[:_MOST_IN_RULE])}{more}"
            ] * bool(values)
        else:
            runs = (list(run) for _, run in groupby(cells, lambda cell: cell - cells.index(cell)))
            forms = ("{name} is known", "{name} < {high}", "{name} >= {low}", "{low} <= {name} < {high}")
            parts = [self._interval(run, forms, name) for run in runs]
        missing = len(self.members) > self.missing_cell and self.members[-1] in bins
        return ", or ".join(parts + [f"{name} is missing"] * missing)

    def _interval(self, cells: list[int], forms: Sequence[str], name: str = "") -> str:
        """Some neighbouring intervals in words. The ``forms`` are for no end, an upper, a lower, and both."""
        cuts = self.cuts or ()
        low, high = (f"{cuts[at]:.15g}" if 0 <= at < len(cuts) else "" for at in (cells[0] - 1, cells[-1]))
        return forms[2 * bool(low) + bool(high)].format(low=low, high=high, name=name)

    def _label(self, cells: list[int]) -> Any:
        if self.cuts is None:
            names = [self.values[cell] for cell in cells]
            if len(names) == 1:
                return str(names[0]) if self.chosen else names[0]
            if self.ordered and len(names) > 2:
                return f"{names[0]} to {names[-1]}"
            more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
            return ", ".join(map(str, names[:_MOST_NAMED])) + more
        if cells[0] >= self.free:
            return f"= {self.values[cells[0] - self.free]:.15g}"
        return self._interval(cells, ("any value", "< {high}", ">= {low}", "[{low}, {high})"))
