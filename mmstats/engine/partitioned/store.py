"""The partitions of one fit, and the tasks that visit them.

A fit reads its data many times, so it keeps as many partitions in memory as there is room for, and computes
the others again in each pass. It keeps frames while the encoding is learned, and then blocks instead.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np
import pandas as pd
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from mmstats.arrays import Floats
from mmstats.engine.partitioned.scheduler import Scheduler
from mmstats.engine.partitioned.sharing import Sharing
from mmstats.engine.rows import joined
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
        def squares(x: Floats) -> float:
            return float(np.nansum(x * x) if np.isnan(total := x @ x) else total)

        columns = (
            values.to_numpy(float, na_value=np.nan)
            for _, values in frame.items()
            if values.dtype.kind in "iufb"
        )
        with np.errstate(all="ignore"):
            return cls(len(frame), np.array(list(map(squares, columns))))

    def matches(self, other: "_Outline") -> bool:
        same_shape = (self.rows, len(self.squares)) == (other.rows, len(other.squares))
        return same_shape and np.allclose(self.squares, other.squares, 1e-9, 0, equal_nan=True)


class _Pass(NamedTuple):
    steps: tuple[Stage, ...]
    combine: Callable[[list[Any]], Any]


@dataclass(frozen=True)
class _Reading:
    """The steps of several passes. If all start with those that made what is kept, ``done`` counts these."""

    routes: tuple[tuple[Stage, ...], ...]
    done: int | None

    @classmethod
    def of(cls, routes: Iterable[Sequence[Stage]], kept: tuple[Stage, ...]) -> "_Reading":
        own = tuple(map(tuple, routes))
        return cls(own, len(kept) if all(steps[: len(kept)] == kept for steps in own) else None)

    def run(self, value: Any, done: int) -> list[Any]:
        """Passes that differ only in their last step, which changes nothing, share the others."""

        @cache
        def through(steps: tuple[Stage, ...]) -> Any:
            return reduce(lambda made, step: step(made), steps, value)

        return [steps[-1](through(steps[done:-1])) if steps[done:] else value for steps in self.routes]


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
        self._outlines: Sequence[_Outline] = ()
        self._sharing = Sharing(self._answer)

    def open(self, columns: Collection[str]) -> None:
        """Dask is asked for these columns alone, so that it reads no others."""
        wanted = dict.fromkeys(name for name in self._frame.columns if str(name) in columns)
        frame = self._frame[list(wanted)].optimize()
        self._graph, self._sources = dict(frame.__dask_graph__()), frame.__dask_keys__()

    def later(self, call: Callable[[], T]) -> Callable[[], T]:
        """As `Rows.later`."""
        return self._sharing.later(call)

    def keep(self, steps: Sequence[Stage], sizes: Floats) -> None:
        """Keep what the steps make of each partition, in place of what was kept. ``sizes`` are its bytes.

        The steps start from a frame, never from kept blocks. So they may write over the blocks that they
        make: no other task, and no retry of this one, can see those.
        """
        if self._steps:
            self._release()
        # Keeping a small part saves little, and a worker whose memory is nearly full stops for good.
        worthwhile = sizes.sum() <= 2 * self._room
        chosen = np.flatnonzero(worthwhile & (np.cumsum(sizes) <= self._room)).tolist()
        graph, keys = self._visits("keep", _Reading.of([steps], self._steps), chosen, operator.itemgetter(0))
        held = self._scheduler.persist(graph, keys) if keys else {}
        self._release()
        self._steps, self._held, self._kept = tuple(steps), held, dict(zip(chosen, keys, strict=True))

    def map(self, fn: Callable[[pd.DataFrame], T]) -> list[T]:
        """``fn(frame)`` for each partition."""
        return self.fold([partial(_on_frame, fn)], joined)

    def fold(self, steps: Sequence[Stage], combine: Callable[[list[T]], T]) -> T:
        """One computation: take each partition through the steps, and combine the results in order."""
        return self._sharing.ask([_Pass(tuple(steps), combine)])[0]

    def close(self) -> None:
        """End any calls that are still waiting, and let go of all that is kept."""
        self._sharing.close()
        self._release()

    def _release(self) -> None:
        self._scheduler.release(self._held)
        self._held.clear()
        self._kept.clear()

    def _answer(self, asked: Sequence[_Pass]) -> list[Any]:
        """The first pass also measures the partitions."""
        if self._outlines:
            return self._compute(asked)
        *values, measured = self._compute([*asked, _Pass((_measure,), joined)])
        self._outlines, sizes = zip(*measured, strict=True)
        self.lengths = np.array([outline.rows for outline in self._outlines])
        self._starts = (np.cumsum(self.lengths) - self.lengths).tolist()
        self._room = self._scheduler.room()
        self.keep((), np.array(sizes))
        return values

    def _compute(self, asked: Sequence[_Pass]) -> list[Any]:
        routes, combiners = zip(*asked, strict=True)
        graph, level = self._visits("pass", _Reading.of(routes, self._steps), range(len(self._sources)), list)
        while len(level) > _FAN_IN:
            name, runs = _name("combine"), [level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN)]
            level = [(name, at) for at in range(len(runs))]
            graph |= {
                key: Task(key, partial(_combine, combiners), *map(TaskRef, run))
                for key, run in zip(level, runs, strict=True)
            }
        return _combine(combiners, *self._scheduler.compute(graph, level))

    def _visits(
        self, purpose: str, reading: _Reading, numbers: Iterable[int], finish: Stage
    ) -> tuple[dict[Key, Any], list[Key]]:
        """A graph with a task for each of these partitions, and their keys. What they share is sent once."""
        name, shared = _name(purpose), _name("steps")
        tasks: dict[Key, Any] = {}
        for at in numbers:
            is_kept = at in self._kept and reading.done is not None
            read = partial(_read, self._outlines[at], self._starts[at]) if self._outlines else _first_read
            source = TaskRef(self._kept[at]) if is_kept else self._source(at)
            tasks[name, at] = Task(
                (name, at), partial(_visit, at, None if is_kept else read, finish), TaskRef(shared), source
            )
        return self._graph | self._held | tasks | {shared: DataNode(shared, reading)}, list(tasks)

    def _source(self, number: int) -> Any:
        """The task that makes a partition goes inside the one that uses it, which halves the scheduler's
        work."""
        task = self._graph.get(key := self._sources[number])
        return task if isinstance(task, Task) else TaskRef(key)


def _name(purpose: str) -> str:
    return f"mmstats-{purpose}-{uuid4().hex}"


def _measure(partition: PartitionFrame) -> list[tuple[_Outline, int]]:
    return [(_Outline.of(partition.frame), partition.__sizeof__())]


def _first_read(frame: pd.DataFrame) -> PartitionFrame:
    return PartitionFrame(frame, 0)


def _read(outline: _Outline, start: int, frame: pd.DataFrame) -> PartitionFrame:
    if not outline.matches(_Outline.of(frame)):
        raise DataError(
            "The Dask frame gave other rows when it was computed again. Seed its random numbers, leave its "
            "files alone during the fit, or call .persist() on it first."
        )
    return PartitionFrame(frame, start)


def _on_frame(fn: Callable[[pd.DataFrame], T], partition: PartitionFrame) -> list[T]:
    return [fn(partition.frame)]


def _visit(number: int, read: Stage | None, finish: Stage, reading: _Reading, value: Any) -> Any:
    with _naming(number):
        return finish(reading.run(read(value), 0) if read else reading.run(value, reading.done or 0))


@contextmanager
def _naming(number: int) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{error} (This describes partition {number} alone.)") from None


def _combine(combiners: Sequence[Callable[[list[Any]], Any]], *parts: Sequence[Any]) -> list[Any]:
    return [combine(list(own)) for combine, own in zip(combiners, zip(*parts, strict=True), strict=True)]
