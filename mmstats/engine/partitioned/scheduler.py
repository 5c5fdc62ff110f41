"""Wherever Dask is set to compute: the active cluster, or else this process."""

from collections.abc import Mapping, Sequence
from typing import Any

import psutil
from dask.base import get_scheduler
from dask.optimization import cull
from dask.task_spec import DataNode
from dask.typing import Key
from distributed import Client
from distributed.system import MEMORY_LIMIT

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
