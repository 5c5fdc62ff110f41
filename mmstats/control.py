"""Settings that change how long a fit works, not which model it fits."""

from dataclasses import dataclass

from mmstats.checks import require_choice, require_probability, require_whole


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
        require_probability("tolerance", self.tolerance)
        require_choice("progress", self.progress, (None, True, False))
        require_whole("max_iterations", self.max_iterations)
        require_whole("permutations", self.permutations)
        for name in ("restarts", "threads"):
            if getattr(self, name) is not None:
                require_whole(name, getattr(self, name))
