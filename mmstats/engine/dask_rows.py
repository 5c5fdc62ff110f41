"""Wherever Dask is set to compute: the active cluster, or else this process.

Calls that take turns, so that the passes which they ask for read each partition once between them.

The partitions of one fit, and the tasks that visit them.

A fit reads its data many times, so it keeps as many partitions in memory as there is room for, and computes
the others again in each pass. It keeps frames while the encoding is learned, and then blocks instead.

Passes over the blocks of a Dask frame.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import numpy as np
import pandas as pd
import psutil
from dask.base import get_scheduler
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key
from distributed import Client
from distributed.system import MEMORY_LIMIT

from mmstats.arrays import Floats, Ints
from mmstats.engine.blocks import Block, packed
from mmstats.engine.rows import MemoryRows, Rows, combined, joined, visit
from mmstats.errors import DataError

Graph = Mapping[Key, Any]

# Workers pause at 0.8 of their limit. A pass needs room to read, and freed memory is not always handed back.
_WORKER_SHARE = 0.45
# A local scheduler cannot spill, and holds the frames and the blocks together for a moment.
_LOCAL_SHARE = 0.25


class Scheduler:
    """The scheduler that would compute ``frame``. ``threads`` limits a local one."""

    def __init__(self, frame: Any, threads: int | None) -> None:
        self._get: Any = get_scheduler(collections=[frame])
        owner = getattr(self._get, "__self__", None)
        self._client = owner if isinstance(owner, Client) else None
        self._options = {"num_workers": threads} if threads and self._client is None else {}

    def compute(self, graph: Graph, keys: Sequence[Key]) -> list[Any]:
        """The values of the keys, in order."""
        return list(self._get(_needed(graph, keys), list(keys), **self._options))

    def persist(self, graph: Graph, keys: Sequence[Key]) -> dict[Key, Any]:
        """A graph that stands for the values of the keys, which are kept until they are released.

        A cluster remembers the tasks behind them, and runs those again if a worker is lost.
        """
        if self._client is None:
            return {
                key: DataNode(key, value) for key, value in zip(keys, self.compute(graph, keys), strict=True)
            }
        futures = self._get(_needed(graph, keys), list(keys), sync=False)
        return dict(zip(keys, futures, strict=True))

    def release(self, kept: Graph) -> None:
        """Free what `persist` kept, even if a traceback still refers to it."""
        if self._client is not None:
            for future in kept.values():
                future.release()

    def room(self) -> float:
        """How many more bytes can be kept in memory."""
        if self._client is None:
            return _LOCAL_SHARE * min(psutil.virtual_memory().available, MEMORY_LIMIT)
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        limits = [worker["memory_limit"] or MEMORY_LIMIT / len(workers) for worker in workers]
        return _WORKER_SHARE * sum(limits) - sum(worker["metrics"]["memory"] for worker in workers)


def _needed(graph: Graph, keys: Sequence[Key]) -> Graph:
    """A graph can hold data, which would otherwise be sent to the cluster with every pass."""
    return cull(dict(graph), list(keys))[0]


T = TypeVar("T")


class _Coroutine:
    """A call in a thread of its own, which runs only while the thread that resumed it waits."""

    def __init__(self, call: Callable[[], Any], current: "ContextVar[_Coroutine | None]") -> None:
        self.outcome: Future[Any] = Future()
        self._answers: SimpleQueue[list[Any] | None] = SimpleQueue()
        self._pauses: SimpleQueue[None] = SimpleQueue()
        self._thread = Thread(target=copy_context().run, args=(self._run, call, current), daemon=True)

    def start(self) -> None:
        self._thread.start()
        self.resume([])

    def resume(self, answers: list[Any]) -> None:
        """Let it run until it pauses or ends."""
        self._answers.put(answers)
        self._pauses.get()

    def pause(self) -> list[Any]:
        """From within the call: wait for its answers."""
        self._pauses.put(None)
        return self._answered()

    def cancel(self) -> None:
        self._answers.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _answered(self) -> list[Any]:
        if (answers := self._answers.get()) is None:
            self._answers.put(None)
            raise CancelledError
        return answers

    def _run(self, call: Callable[[], Any], current: "ContextVar[_Coroutine | None]") -> None:
        current.set(self)
        try:
            self._answered()
            self.outcome.set_result(call())
        except BaseException as error:
            self.outcome.set_exception(error)
        self._pauses.put(None)


class Sharing:
    """``answer`` takes some questions to their answers, in one pass."""

    def __init__(self, answer: Callable[[Sequence[Any]], list[Any]]) -> None:
        self._answer, self._closed = answer, False
        self._current: ContextVar[_Coroutine | None] = ContextVar("call", default=None)
        self._calls: list[_Coroutine] = []
        self._waiting: list[tuple[_Coroutine, Sequence[Any]]] = []

    def later(self, call: Callable[[], T]) -> Callable[[], T]:
        """Begin the call. Its questions go with whichever are asked next. What is returned gives its
        value."""
        if self._closed:
            raise CancelledError
        self._calls.append(begun := _Coroutine(call, self._current))
        begun.start()
        return partial(self._value, begun)

    def ask(self, questions: Sequence[Any]) -> list[Any]:
        if call := self._current.get():
            self._waiting.append((call, questions))
            return call.pause()
        asked = [*questions, *(each for _, theirs in self._waiting for each in theirs)]
        answers = iter(self._answer(asked) if asked else ())
        own, waiting, self._waiting = [next(answers) for _ in questions], self._waiting, []
        for call, theirs in waiting:
            call.resume([next(answers) for _ in theirs])
        return own

    def close(self) -> None:
        """End the calls that are still waiting."""
        self._closed = True
        # A call may be waiting for one that it began, so the latest go first.
        for call in reversed(self._calls):
            call.cancel()
        self._calls.clear()
        self._waiting.clear()

    def _value(self, call: _Coroutine) -> Any:
        while not call.outcome.done():
            self.ask([])
        return call.outcome.result()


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


@dataclass(frozen=True)
class PartitionBlocks:
    """The blocks of one partition, and their size in bytes."""

    blocks: list[Block]
    size: int

    def __sizeof__(self) -> int:
        return self.size


class DaskRows(Rows):
    """Blocks that ``steps`` make of the store's partitions. ``position`` also counts the rows left out.
    ``sample`` gives some of the rows, as a frame."""

    def __init__(
        self,
        store: Store,
        steps: tuple[Stage, ...],
        row_bytes: int,
        n_groups: int,
        has_clusters: bool,
        sample: Callable[[], pd.DataFrame] | None = None,
    ) -> None:
        self.store, self._steps, self._row_bytes = store, steps, row_bytes
        self.n_groups, self.has_clusters, self.sample = n_groups, has_clusters, sample

    def collect(self, function: Callable[[Block], T], units: Ints) -> list[T]:
        return self.store.fold((*self._steps, partial(_collect, function, units)), joined)

    def fold(self, function: Callable[[Block], T], combine: Callable[[list[T]], T], units: Ints) -> T:
        join = partial(combined, combine)
        return self.store.fold((*self._steps, partial(_fold, function, join, units)), join)[0]

    def transform(self, function: Callable[[Block], Block]) -> "DaskRows":
        steps: tuple[Stage, ...] = (*self._steps, partial(_changed, function))
        self.store.keep(steps, self.store.lengths * float(self._row_bytes))
        return DaskRows(self.store, steps, self._row_bytes, self.n_groups, self.has_clusters, self.sample)

    def later(self, call: Callable[[], T]) -> Callable[[], T]:
        return self.store.later(call)

    def thinned(self) -> MemoryRows | None:
        if self.sample is None:
            return None
        part: Any = reduce(lambda value, step: step(value), self._steps, PartitionFrame(self.sample(), 0))
        return MemoryRows(part.blocks, self.n_groups) if part.blocks else None


def _changed(function: Callable[[Block], Block], part: PartitionBlocks) -> PartitionBlocks:
    return replace(part, blocks=packed(map(function, part.blocks)))


def _collect(function: Callable[[Block], T], units: Ints, part: PartitionBlocks) -> list[T]:
    return [seen[1] for block in part.blocks if (seen := visit(function, units, block)) is not None]


def _fold(
    function: Callable[[Block], T],
    join: Callable[[list[list[T]]], list[T]],
    units: Ints,
    part: PartitionBlocks,
) -> list[T]:
    return join([_collect(function, units, part)])
