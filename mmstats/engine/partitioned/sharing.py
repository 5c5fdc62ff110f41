"""Calls that take turns, so that the passes which they ask for read each partition once between them."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar, copy_context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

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
