"""Calls that share their passes."""

import threading
from contextlib import closing

import pytest

from mmstats.engine.dask_rows import Sharing
from mmstats.runtime.lazy import cached_property


def recording():
    passes = []

    def compute(keys):
        passes.append(sorted(keys))
        return [10 * key for key in keys]

    return Sharing(compute), passes


def begin(sharing, *keys):
    return sharing.later(lambda: [sharing.ask([key])[0] for key in keys])


def test_calls_share_their_passes():
    sharing, passes = recording()
    values = [begin(sharing, 1, 2, 3), begin(sharing), begin(sharing, 4, 5)]
    assert sharing.ask([6]) == [60]
    assert [value() for value in values] == [[10, 20, 30], [], [40, 50]]
    assert passes == [[1, 4, 6], [2, 5], [3]]


def test_a_call_may_wait_for_another_without_losing_a_pass():
    sharing, passes = recording()
    first = begin(sharing, 1)
    second = sharing.later(lambda: first() + begin(sharing, 2)() + sharing.ask([3]))
    other = begin(sharing, 4, 5, 6)
    assert (second(), other()) == ([10, 20, 30], [40, 50, 60])
    assert passes == [[1, 4], [2, 5], [3, 6]]


def test_a_failure_or_an_interrupt_ends_all_the_calls():
    def interrupt(keys):
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    with closing(Sharing(interrupt)) as sharing:
        values = [
            begin(sharing, 1, 2),
            sharing.later(lambda: begin(sharing, 3)()),
            sharing.later(lambda: 1 / 0),
        ]
        with pytest.raises(ZeroDivisionError):
            values[2]()
        with pytest.raises(KeyboardInterrupt):
            values[0]()
    assert set(threading.enumerate()) <= before


def test_calls_that_share_a_pass_may_ask_from_within_a_cached_property():
    sharing, passes = recording()

    class Asker:
        @cached_property
        def answer(self):
            return sharing.ask([1])

    values = [sharing.later(lambda: Asker().answer) for _ in range(3)]
    assert [value() for value in values] == [[10]] * 3
    assert passes == [[1, 1, 1]]
