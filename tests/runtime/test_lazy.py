import pickle
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest

from mmstats.runtime.lazy import Lazy, settle


@dataclass(frozen=True)
class Holder:
    part: object


def test_a_value_is_worked_out_once_and_only_when_wanted():
    calls = []
    lazy = Lazy(calls.append, "call")
    text = lazy.then(str)
    assert not calls
    assert (text(), text(), lazy(), lazy()) == ("None", "None", None, None)
    assert calls == ["call"]


def test_a_failure_is_not_remembered():
    values = []
    lazy = Lazy(max, values)
    with pytest.raises(ValueError, match="empty"):
        lazy()
    values.append(3)
    assert lazy() == 3


def test_a_known_value_lets_go_of_its_function_and_arguments():
    function, rows = partial(np.sum), np.ones(5)
    lazy, references = Lazy(function, rows).then(float), [weakref.ref(function), weakref.ref(rows)]
    del function, rows
    assert all(reference() is not None for reference in references)
    assert lazy() == 5
    assert all(reference() is None for reference in references)


def test_it_pickles_with_its_arguments_before_and_without_them_after():
    lazy = Lazy(len, "the rows").then(float)
    before = pickle.dumps(lazy)
    assert lazy() == 8
    after = pickle.dumps(lazy)
    assert b"the rows" in before and b"the rows" not in after
    assert pickle.loads(before)() == pickle.loads(after)() == 8


def test_it_has_no_truth_value():
    with pytest.raises(TypeError, match="Call a Lazy"):
        bool(Lazy.of(None))


def test_settle_reaches_into_dataclasses_tuples_and_lazy_values():
    calls = []
    within_lazy = Lazy(Holder, Lazy(calls.append, "lazy"))
    record = Holder((Lazy(calls.append, "tuple"), Holder(Lazy(calls.append, "dataclass")), within_lazy))
    assert settle(settle(record)) is record
    assert calls == ["tuple", "dataclass", "lazy"]
