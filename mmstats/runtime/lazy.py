"""Values that are worked out once, without a lock."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """Python 3.11 holds one lock for all instances while it computes a value. Calls that share a pass wait
    for one another, so one that waited within a property would block the others for good."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


class Once(Generic[T]):
    """A call that is made when its value is first wanted. Unlike `functools.cache`, it pickles with the
    value."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call

    def __call__(self) -> T:
        return self._value

    @cached_property
    def _value(self) -> T:
        return self._call()
