"""Settings that change how long a fit works, not which model it fits."""

from dataclasses import dataclass
from numbers import Integral, Real

from mmstats.errors import OptionError


@dataclass(frozen=True)
class Control:
    """Tolerances and limits, for ``fit(..., control=Control(...))``.

    Attributes
    ----------
    tolerance
        Maximum likelihood stops when the next step, squared and in standard errors, is below this for each
        thousand rows. The evidence and the tests, which need less, stop at about its square root.
    max_iterations
        The most passes over the rows in one fit of one set of coefficients.
    permutations
        The most shuffles for one test under ``null="permutation"``.
    restarts
        The number of starts of a mixture; None lets the fit choose.
    threads
        Threads for passes over large data; None means one a core, up to eight.
    progress
        Whether to show a progress bar; None shows one on a terminal once the work has lasted two seconds.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> mmstats.fit("bad ~ duration_months + age", credit, control=Control(threads=1)).converged
    True
    """

    tolerance: float = 1e-12
    max_iterations: int = 100
    permutations: int = 999
    restarts: int | None = None
    threads: int | None = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.tolerance, Real) and 0 < self.tolerance < 1):
            raise OptionError(f"tolerance must lie between 0 and 1, not {self.tolerance!r}.")
        for name in ("max_iterations", "permutations", "restarts", "threads"):
            value = getattr(self, name)
            left_out = value is None and name in ("restarts", "threads")
            if not left_out and not (isinstance(value, Integral) and int(value) >= 1):
                raise OptionError(f"{name} must be a whole number, 1 or more, not {value!r}.")
