"""Independent fits on the active Dask cluster, if there is one."""

import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

T = TypeVar("T")
R = TypeVar("R")


def call_alone(function: Callable[[T], R], item: T) -> R:
    """``function(item)`` with one BLAS thread."""
    # The number of BLAS threads changes the rounding, and so must not depend on n_jobs.
    with threadpool_limits(1, "blas"):
        return function(item)


def active_client() -> Any:
    """Whoever has a client has imported distributed, so there is no need to import it here."""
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
    """The answer for each task, in order."""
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
    return call_alone(function, item.value)
