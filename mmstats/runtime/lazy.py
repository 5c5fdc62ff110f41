"""Values that are worked out when they are first wanted, and only once.

A slow part of a record is a `Lazy`. `settle` works out all that are left, after which the record needs no
rows.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class cached_property(functools.cached_property[T]):
    """`functools.cached_property` without its lock.

    Python 3.11 holds one lock for all instances while it computes a value. Calls that share a pass wait for
    one another, so one that waited within a property would block the others for good.
    """

    def __init__(self, func: Callable[[Any], T]) -> None:
        super().__init__(func)
        self.lock = nullcontext()


class Lazy(Generic[T]):
    """The value of ``function(*arguments)``. Call it to get that value.

    It pickles if the function does. Once the value is known it lets go of the function, and so of any rows.

    >>> total = Lazy(sum, [1, 2])
    >>> total(), total.then(str)()
    (3, '3')
    """

    __slots__ = ("_call", "_value")
    _value: T

    def __init__(self, function: Callable[..., T], *arguments: Any) -> None:
        self._call: tuple[Any, ...] | None = (function, *arguments)

    @classmethod
    def of(cls, value: T) -> "Lazy[T]":
        """A value that is known already."""
        known = cls.__new__(cls)
        known._call, known._value = None, value
        return known

    def __call__(self) -> T:
        if (call := self._call) is not None:
            function, *arguments = call
            self._value = function(*arguments)
            self._call = None
        return self._value

    def __bool__(self) -> bool:
        raise TypeError("Call a Lazy to get the value to test.")

    def __reduce__(self) -> tuple[Any, ...]:
        return (_known, (self._value,)) if self._call is None else (Lazy, self._call)

    def then(self, function: Callable[[T], U]) -> "Lazy[U]":
        """``function`` of the value, as a `Lazy`. Neither is worked out until that is called."""
        return Lazy(_compose, function, self)


NOTHING: Lazy[Any] = Lazy.of(None)
EMPTY: Lazy[tuple[Any, ...]] = Lazy.of(())


def settle(record: T) -> T:
    """Work out every `Lazy` in a dataclass, and in the dataclasses and tuples within it. Return the
    record."""
    if isinstance(record, Lazy):
        settle(record())
    elif isinstance(record, tuple):
        for item in record:
            settle(item)
    elif is_dataclass(record) and not isinstance(record, type):
        for field in fields(record):
            settle(getattr(record, field.name))
    return record


def _compose(outer: Callable[[T], U], inner: Callable[[], T]) -> U:
    return outer(inner())


def _known(value: T) -> Lazy[T]:
    """`Lazy.of` for pickles, which name a function once but spell out a class method for every value."""
    return Lazy.of(value)
