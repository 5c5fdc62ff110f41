"""An ordered map over processes or a Dask cluster."""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from numbers import Integral
from typing import Any, TypeVar

import joblib
from threadpoolctl import threadpool_limits

from mmstats.control import Control
from mmstats.errors import OptionError
from mmstats.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    n_jobs: int | None = None,
    control: Control | None = None,
    description: str = "Fitting",
    unit: str = "fit",
) -> list[R]:
    """``[function(item) for item in items]``, with a progress bar as ``control`` asks.

    ``n_jobs`` counts processes, and -1 means one a core. Unless it is 1, an active ``distributed.Client``
    does the work instead. The answer is the same everywhere if each item carries its own seed.

    >>> parallel_map(lambda x: x * x, range(4))
    [0, 1, 4, 9]
    """
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise OptionError(f"n_jobs must be a number of processes, or -1 for one a core, not {n_jobs!r}.")
    tasks, results = list(items), []
    client = None if n_jobs == 1 else _active_client()
    if client is not None:
        answers = _on_cluster(client, function, tasks)
    else:
        workers = max(min(joblib.effective_n_jobs(n_jobs), len(tasks)), 1)
        # Without max_nbytes=None, large arrays would reach the workers read-only.
        run = joblib.Parallel(workers, return_as="generator", max_nbytes=None)
        answers = run(joblib.delayed(_call)(function, task) for task in tasks)
    with progress_bar(control or Control(), description, len(tasks), unit) as bar, closing(answers):
        for answer in answers:
            results.append(answer)
            bar.update()
    return results


def _call(function: Callable[[T], R], item: T) -> R:
    # The number of BLAS threads changes the rounding, and so must not depend on n_jobs.
    with threadpool_limits(1, "blas"):
        return function(item)


def _active_client() -> Any:
    """Whoever has a client has imported distributed, so there is no need to import it here."""
    if "distributed" not in sys.modules:
        return None
    try:
        return sys.modules["distributed"].default_client()
    except ValueError:
        return None


def _on_cluster(client: Any, function: Callable[[T], R], tasks: list[T]) -> Generator[R, None, None]:
    # The function holds the data, so it goes to the cluster once. Wrapping keeps Dask from looking inside.
    shared = client.submit(_unwrap, _Wrapped(function), pure=False)
    futures = [client.submit(_call_wrapped, shared, _Wrapped(task), pure=False) for task in tasks]
    try:
        for future in futures:
            yield future.result()
    finally:
        client.cancel([*futures, shared])


class _Wrapped:
    def __init__(self, value: Any) -> None:
        self.value = value


def _unwrap(wrapped: _Wrapped) -> Any:
    return wrapped.value


def _call_wrapped(function: Callable[[T], R], item: _Wrapped) -> R:
    return _call(function, item.value)
