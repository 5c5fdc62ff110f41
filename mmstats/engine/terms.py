"""What the numeric code knows about a formula."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """Columns ``start:stop`` of the design matrix, which stay or go together.

    ``parents`` holds the positions of all terms that are marginal to this one, the intercept aside:
    ``a`` and ``b`` for ``a:b``, ``x`` for ``I(x**2)``. ``variables`` holds the data columns that it reads.
    ``numeric`` is true when it involves no factor. The intercept is the term named "Intercept".
    """

    name: str
    start: int
    stop: int
    parents: tuple[int, ...] = ()
    variables: tuple[str, ...] = ()
    numeric: bool = True

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.stop - self.start
