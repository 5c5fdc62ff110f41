"""Work on large arrays, shared among threads. NumPy lets them run side by side."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from mmstats.blas import ONE_THREAD
from mmstats.control import Control

T = TypeVar("T")
R = TypeVar("R")

# The values that are held at once, for each thread.
_HELD = 32
_FEWEST_ROWS = 100_000


def threaded_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> Iterator[R]:
    """``map(function, items)``. This thread takes its share: waking it for each value would cost more than a
    small item."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
        return
    with ONE_THREAD, ThreadPoolExecutor(threads - 1) as pool:
        for start in range(0, len(items), _HELD * threads):
            batch: list[Any] = list(items[start : start + _HELD * threads])
            work = partial(_replace, function, batch, iter(range(len(batch))))
            others = [pool.submit(copy_context().run, work) for _ in range(threads - 1)]
            work()
            for other in others:
                other.result()
            yield from batch


def thread_count(control: Control) -> int:
    return control.threads or min(os.cpu_count() or 1, 8)


def threads_for(rows: int, control: Control) -> int:
    """For work on whole columns of so many rows."""
    return thread_count(control) if rows >= _FEWEST_ROWS else 1


def _replace(function: Callable[[Any], Any], batch: list[Any], places: Iterator[int]) -> None:
    """Each thread takes the next place that is free."""
    for place in places:
        batch[place] = function(batch[place])
