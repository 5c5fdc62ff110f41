"""The partitions of one fit, and the tasks that visit them.

A fit reads its data many times, so it keeps as many partitions in memory as there is room for, and computes
the others again in each pass. It keeps frames while the encoding is learned, and then blocks instead.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
import pandas as pd
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from mmstats.arrays import Floats
from mmstats.engine.partitioned.scheduler import Scheduler
from mmstats.engine.partitioned.sharing import jointly
from mmstats.errors import DataError

T = TypeVar("T")
Stage = Callable[[Any], Any]

# How many results one task combines. It fixes the order of the sums, so it must not depend on the cluster.
_FAN_IN = 16


@dataclass(frozen=True)
class PartitionFrame:
    """A partition's rows, and the place of the first among all rows."""

    frame: pd.DataFrame
    start: int

    def __sizeof__(self) -> int:
        # Dask places and spills data by this.
        return int(self.frame.memory_usage(deep=True).sum())


@dataclass(frozen=True)
class _Outline:
    """Enough to tell whether a partition came out as before, whatever the order of its rows."""

    rows: int
    squares: Floats

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "_Outline":
        columns = (
            values.to_numpy(float, na_value=0.0) for _, values in frame.items() if values.dtype.kind in "iufb"
        )
        with np.errstate(all="ignore"):
            return cls(len(frame), np.array([column @ column for column in columns]))

    def matches(self, other: "_Outline") -> bool:
        same_shape = (self.rows, len(self.squares)) == (other.rows, len(other.squares))
        return same_shape and np.allclose(self.squares, other.squares, 1e-9, 0, equal_nan=True)


class Store:
    """Serves each partition as a frame, and later as whatever `keep` is told to make of it."""

    def __init__(self, frame: Any, threads: int | None) -> None:
        self.columns = [str(name) for name in frame.columns]
        self._frame, self._scheduler = frame, Scheduler(frame, threads)
        self._graph: dict[Key, Any] = {}
        self._sources: list[Key] = []
        self._steps: tuple[Stage, ...] = ()
        self._kept: dict[int, Key] = {}
        self._held: dict[Key, Any] = {}
        self._riders: list[tuple[Callable[[pd.DataFrame], Any], list[Any]]] = []

    def open(self, columns: Collection[str], fn: Callable[[pd.DataFrame], T]) -> list[T]:
        """Measure the partitions, and give ``fn(frame)`` for each. Dask is asked for these columns alone, so
        that it reads no others."""
        wanted = dict.fromkeys(name for name in self._frame.columns if str(name) in columns)
        frame = self._frame[list(wanted)].optimize()
        self._graph, self._sources = dict(frame.__dask_graph__()), frame.__dask_keys__()
        tasks = _tasks(
            "measure",
            [(partial(_run, at, [partial(_measure, fn)]), key) for at, key in enumerate(self._sources)],
        )
        self._outlines, sizes, found = zip(
            *self._scheduler.compute(self._graph | tasks, list(tasks)), strict=True
        )
        self.lengths = np.array([outline.rows for outline in self._outlines])
        self._starts = (np.cumsum(self.lengths) - self.lengths).tolist()
        self._room = self._scheduler.room()
        self.keep((), np.array(sizes))
        return list(found)

    def jointly(self, *calls: Callable[[], Any]) -> list[Any]:
        """The values of the calls, whose passes share the reading."""
        return jointly(self._scheduler.compute, calls)

    def keep(self, steps: Sequence[Stage], sizes: Floats) -> None:
        """Keep what the steps make of each partition, in place of what was kept. ``sizes`` are its bytes.

        The steps start from a frame, never from kept blocks. So they may write over the blocks that they
        make: no other task, and no retry of this one, can see those.
        """
        if self._steps:
            self.close()
        # Keeping a small part saves little, and a worker whose memory is nearly full stops for good.
        worthwhile = sizes.sum() <= 2 * self._room
        chosen = np.flatnonzero(worthwhile & (np.cumsum(sizes) <= self._room)).tolist()
        tasks = _tasks("keep", [self._work(number, steps) for number in chosen])
        held = self._scheduler.persist(self._graph | self._held | tasks, list(tasks)) if tasks else {}
        self.close()
        self._steps, self._held, self._kept = tuple(steps), held, dict(zip(chosen, tasks, strict=True))

    def map(self, fn: Callable[[pd.DataFrame], T]) -> list[T]:
        """``fn(frame)`` for each partition."""
        tasks = self._visits([partial(_on_frame, fn)])
        return self._compute(tasks, list(tasks))

    def map_later(self, fn: Callable[[pd.DataFrame], T]) -> Callable[[], list[T]]:
        """The same in the next pass, whatever that is for. Call what is returned for the values."""
        found: list[T] = []
        self._riders.append((fn, found))

        def values() -> list[T]:
            if not found:
                self._compute({}, [])
            return found

        return values

    def fold(self, steps: Sequence[Stage], combine: Callable[[list[T]], T]) -> T:
        """One computation: take each partition through the steps, and combine the results in order."""
        level = self._visits(steps)
        graph = dict(level)
        while len(level) > _FAN_IN:
            keys, name = list(level), _name("combine")
            level = {
                (name, at): Task(
                    (name, at), partial(_combine, combine), *map(TaskRef, keys[at : at + _FAN_IN])
                )
                for at in range(0, len(keys), _FAN_IN)
            }
            graph |= level
        return combine(self._compute(graph, list(level)))

    def close(self) -> None:
        """Let go of all that is kept."""
        self._scheduler.release(self._held)
        self._held.clear()
        self._kept.clear()

    def _compute(self, tasks: dict[Key, Task], keys: list[Key]) -> list[Any]:
        try:
            fn, found = self._riders.pop()
        except IndexError:
            return self._scheduler.compute(self._graph | self._held | tasks, keys)
        more = self._visits([partial(_on_frame, fn)])
        values = self._compute(tasks | more, [*keys, *more])
        found += values[len(keys) :]
        return values[: len(keys)]

    def _visits(self, steps: Sequence[Stage]) -> dict[Key, Task]:
        return _tasks("pass", [self._work(number, steps) for number in range(len(self._sources))])

    def _work(self, number: int, steps: Sequence[Stage]) -> tuple[Stage, Key]:
        """A function, and the key to call it on, that take one partition through the steps."""
        done = len(self._steps)
        if number in self._kept and tuple(steps[:done]) == self._steps:
            return partial(_run, number, steps[done:]), self._kept[number]
        read = partial(_read, self._outlines[number], self._starts[number])
        return partial(_run, number, (read, *steps)), self._sources[number]


def _name(purpose: str) -> str:
    return f"mmstats-{purpose}-{uuid4().hex}"


def _tasks(purpose: str, work: Sequence[tuple[Stage, Key]]) -> dict[Key, Task]:
    name = _name(purpose)
    return {(name, at): Task((name, at), step, TaskRef(key)) for at, (step, key) in enumerate(work)}


def _measure(fn: Callable[[pd.DataFrame], T], frame: pd.DataFrame) -> tuple[_Outline, int, T]:
    return _Outline.of(frame), PartitionFrame(frame, 0).__sizeof__(), fn(frame)


def _read(outline: _Outline, start: int, frame: pd.DataFrame) -> PartitionFrame:
    if not outline.matches(_Outline.of(frame)):
        raise DataError(
            "The Dask frame gave other rows when it was computed again. Seed its random numbers, leave its "
            "files alone during the fit, or call .persist() on it first."
        )
    return PartitionFrame(frame, start)


def _on_frame(fn: Callable[[pd.DataFrame], T], partition: PartitionFrame) -> T:
    return fn(partition.frame)


def _run(number: int, steps: Sequence[Stage], value: Any) -> Any:
    try:
        for step in steps:
            value = step(value)
    except DataError as error:
        raise DataError(f"{error} (This describes partition {number} alone.)") from None
    return value


def _combine(combine: Callable[[list[T]], T], *parts: T) -> T:
    return combine(list(parts))
