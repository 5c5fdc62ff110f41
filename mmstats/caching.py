"""A cached property that holds no lock."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """Python 3.11 holds one lock for all instances while it computes a value. Calls that share a pass wait
    for one another, so one that waited within a property would block the others for good."""

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()
