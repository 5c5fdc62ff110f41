"""Calls that run side by side, so that the passes which they ask for read each partition once between
them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any, NamedTuple

from dask.typing import Key

Graph = Mapping[Key, Any]
Compute = Callable[[Graph, Sequence[Key]], list[Any]]

# Within one of the calls, this stands in for the scheduler.
ASK: ContextVar[Compute | None] = ContextVar("ask", default=None)


class _Asked(NamedTuple):
    graph: Graph
    keys: Sequence[Key]
    answer: Future[list[Any]]


def jointly(compute: Compute, calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each call has a thread. Once all have asked for a pass or have ended, this one computes those passes
    together."""
    requests: SimpleQueue[_Asked | None] = SimpleQueue()
    stopped: Future[Any] = Future()

    def ask(graph: Graph, keys: Sequence[Key]) -> list[Any]:
        requests.put(request := _Asked(graph, keys, Future()))
        wait([request.answer, stopped], return_when=FIRST_COMPLETED)
        if not request.answer.done():
            raise CancelledError
        return request.answer.result()

    def run(call: Callable[[], Any]) -> Any:
        ASK.set(ask)
        try:
            return call()
        finally:
            requests.put(None)

    with ThreadPoolExecutor(len(calls) or 1) as pool:
        try:
            running, live = [pool.submit(copy_context().run, run, call) for call in calls], len(calls)
            while asked := [request for _ in range(live) if (request := requests.get())]:
                graph = {key: task for request in asked for key, task in request.graph.items()}
                values, live = (
                    iter(compute(graph, [key for request in asked for key in request.keys])),
                    len(asked),
                )
                for request in asked:
                    request.answer.set_result([next(values) for _ in request.keys])
        finally:
            stopped.set_result(None)
    return [each.result() for each in running]
