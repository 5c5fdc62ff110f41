"""Calls that run side by side, so that the passes which they ask for read each partition once between
them."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from queue import SimpleQueue
from typing import Any

# From some questions to their answers.
Answerer = Callable[[Sequence[Any]], list[Any]]

# Within one of the calls, passes are asked of this.
ASK: ContextVar[Answerer | None] = ContextVar("ask", default=None)


def jointly(answer: Answerer, calls: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each call has a thread. Once all have asked or have ended, this one answers their questions
    together."""
    requests: SimpleQueue[tuple[Sequence[Any], Future[list[Any]]] | None] = SimpleQueue()
    stopped: Future[Any] = Future()

    def ask(questions: Sequence[Any]) -> list[Any]:
        requests.put((questions, reply := Future[list[Any]]()))
        wait([reply, stopped], return_when=FIRST_COMPLETED)
        if not reply.done():
            raise CancelledError
        return reply.result()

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
                values = iter(answer([each for questions, _ in asked for each in questions]))
                live = len(asked)
                for questions, reply in asked:
                    reply.set_result([next(values) for _ in questions])
        finally:
            stopped.set_result(None)
    return [each.result() for each in running]
