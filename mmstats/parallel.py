"""Independent fits side by side: in joblib's processes, or on the active Dask cluster."""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import partial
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
    client = None if n_jobs == 1 else active_client()
    if client is not None:
        answers = on_cluster(client, function, tasks)
    else:
        workers = max(min(joblib.effective_n_jobs(n_jobs), len(tasks)), 1)
        # Without max_nbytes=None, large arrays would reach the workers read-only.
        run = joblib.Parallel(workers, return_as="generator", max_nbytes=None)
        answers = run(joblib.delayed(_call_alone)(function, task) for task in tasks)
    with progress_bar(control or Control(), description, len(tasks), unit) as bar, closing(answers):
        for answer in answers:
            results.append(answer)
            bar.update()
    return results


def active_client() -> Any:
    """The Dask client, or None if there is none or if this code is itself running on a worker."""
    # Whoever has a client has imported distributed, so there is no need to import it here.
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    with suppress(ValueError):
        # A task that waited for tasks of its own could leave no worker free to run them.
        distributed.get_worker()
        return None
    with suppress(ValueError):
        return distributed.default_client()
    return None


def on_cluster(client: Any, function: Callable[[T], R], tasks: list[T]) -> Generator[R, None, None]:
    """The answer for each task, in order.

    joblib's Dask back end would wait for ever on a task that kills its worker, as running out of memory
    does, and would not use a cluster of one thread at all.
    """
    # The function holds the data, so it goes to the cluster once. Dask searches a task's arguments for
    # keys and other tasks, but does not look inside its callable.
    shared = client.submit(lambda: function, pure=False)
    futures = [client.submit(partial(_call_alone, item=task), shared, pure=False) for task in tasks]
    try:
        for future in futures:
            yield future.result()
    finally:
        client.cancel([*futures, shared])


def _call_alone(function: Callable[[T], R], item: T) -> R:
    # The number of BLAS threads changes the rounding, and so must not depend on n_jobs.
    with threadpool_limits(1, "blas"):
        return function(item)
