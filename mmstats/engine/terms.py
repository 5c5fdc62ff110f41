"""What the numeric code knows about a formula."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Term:
    """Columns ``start:stop`` of the design matrix, which stay or go together.

    ``parents`` holds the positions of all terms that are marginal to this one, the intercept aside:
    ``a`` and ``b`` for ``a:b``, ``x`` for ``I(x**2)``. ``variables`` holds the data columns that it reads.
    ``numeric`` is true when it involves no factor. The intercept is the term named "Intercept".
    One that is ``shared`` never differs between groups.
    """

    name: str
    start: int
    stop: int
    parents: tuple[int, ...] = ()
    variables: tuple[str, ...] = ()
    numeric: bool = True
    shared: bool = field(default=False, repr=False)

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.stop - self.start


@dataclass(frozen=True)
class Chain:
    """The user's coefficients in these ``columns`` of a ``term`` rise, or fall if ``direction`` is -1. Column
    -1 stands for 0."""

    term: int
    columns: tuple[int, ...]
    direction: int
