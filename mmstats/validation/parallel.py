"""An ordered map over processes or a Dask cluster."""

from collections.abc import Callable, Iterable
from contextlib import closing
from numbers import Integral
from typing import TypeVar

import joblib

from mmstats.cluster import active_client, call_alone, on_cluster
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
        answers = run(joblib.delayed(call_alone)(function, task) for task in tasks)
    with progress_bar(control or Control(), description, len(tasks), unit) as bar, closing(answers):
        for answer in answers:
            results.append(answer)
            bar.update()
    return results
