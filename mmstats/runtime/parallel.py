"""Independent fits side by side: in joblib's processes, or on a Dask cluster if that is asked for."""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import joblib

from mmstats.errors import OptionError
from mmstats.options import Control
from mmstats.runtime.progress import progress_bar
from mmstats.runtime.resources import ONE_THREAD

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

    ``n_jobs`` counts processes, and -1 means one a core. Unless it is 1, a `requested_client` does
    the work instead. The answer is the same everywhere if each item carries its own seed.

    >>> parallel_map(lambda x: x * x, range(4))
    [0, 1, 4, 9]
    """
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise OptionError(f"n_jobs must be a number of processes, or -1 for one a core, not {n_jobs!r}.")
    tasks, results = list(items), []
    client = None if n_jobs == 1 else requested_client()
    if client is not None:
        answers = on_cluster(client, function, tasks)
    elif (workers := min(joblib.effective_n_jobs(n_jobs), len(tasks))) <= 1:
        answers = (_call_alone(function, task) for task in tasks)
    else:
        # Without max_nbytes=None, large arrays would reach the workers read-only.
        run = joblib.Parallel(workers, return_as="generator", max_nbytes=None)
        answers = run(joblib.delayed(_call_alone)(function, task) for task in tasks)
    with progress_bar(control or Control(), description, len(tasks), unit) as bar, closing(answers):
        for answer in answers:
            results.append(answer)
            bar.update()
    return results


def requested_client() -> Any:
    """The Dask client inside ``with joblib.parallel_config(backend="dask")``, and otherwise None.

    A client that is merely open may serve other work, and must not be sent the caller's rows.
    """
    client = getattr(joblib.parallel.get_active_backend()[0], "client", None)
    # Whoever has a client has imported distributed, so there is no need to import it here.
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(client, distributed.Client):
        return None
    with suppress(ValueError):
        # A task that waited for tasks of its own could leave no worker free to run them.
        distributed.get_worker()
        return None
    return client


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
    with ONE_THREAD:
        return function(item)
