from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import special

from mmstats.errors import MAX_DEPTH, FormulaError
from tests.design.copies import reloaded
from tests.design.learning import learn

DATA = pd.DataFrame({"y": np.arange(6) / 3, "x": [1, np.nan, -2, 3, np.nan, 5], "a": [*"uv", None, *"uvu"]})


def filled(values, value=0):
    return values.fillna(value)


def above(values):
    return np.where(values > 0, 1, 0)


OWN = {
    "filled": filled,
    "above": above,
    "nine": partial(filled, value=9),
    "by_numpy": lambda v: np.where(np.isnan(v), 0, v),
    "filled_above": lambda v: above(filled(v, 9)),
    "through": lambda v: 2 * above(v),
    "each": np.vectorize(lambda v: 1.0 if v > 0 else 0.0),
    "half": lambda v: v / 2,
    "whole": lambda v: v.map(int),
    "by_median": lambda v: v.fillna(v.median()),
    "unequal": lambda v: np.where(v != v, 0, v),
    "equal": lambda column: [v if v == v else 4 for v in column],
    "worded": lambda column: [v if isinstance(v, str) else "w" for v in column],
    "same": lambda v, w: v == w,
    "expit": special.expit,
}


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("filled(x)", [1, 0, -2, 3, 0, 5]),
        ("nine(x)", [1, 9, -2, 3, 9, 5]),
        ("by_numpy(2 * x)", [2, 0, -4, 6, 0, 10]),
        ("filled_above(x)", [1, 1, 0, 1, 1, 1]),
        ("I(filled(x) > 0)", [1, 0, 0, 1, 0, 1]),
        ("center(filled(x, 2.5))", [-1, 0.5, -4, 1, 0.5, 3]),
        ("x.pipe(filled)", [1, 0, -2, 3, 0, 5]),
        ("x.map(lambda v: 7 if pd.isna(v) else v)", [1, 7, -2, 3, 7, 5]),
        ("filled(a, 'w')", [0, 0, 1, 0, 0, 0]),
        ("unequal(x)", [1, 0, -2, 3, 0, 5]),
        ("equal(x)", [1, 4, -2, 3, 4, 5]),
        ("x.map(lambda v: 7 if v != v else v)", [1, 7, -2, 3, 7, 5]),
        ("worded(a)", [0, 0, 1, 0, 0, 0]),
        ("ifelse(y % 1 > 0.2 & y % 1 < 0.5, 8, x)", [1, 8, -2, 3, 8, 5]),
        ("center(ifelse(y % 1 > 0.2 & y % 1 < 0.5, 2.5, x))", [-1, 0.5, -4, 1, 0.5, 3]),
        ("I(x > 2 | y > 0)", [0, 1, 1, 1, 1, 1]),
        ("I(x > 0 & y == 0)", [1, 0, 0, 0, 0, 0]),
    ],
)
def test_the_callers_function_may_fill_a_gap(term, expected):
    design, sample = learn(f"y ~ {term}", DATA, namespace=OWN)
    np.testing.assert_allclose(sample.matrix()[:, -1], expected)
    np.testing.assert_allclose(design.encode(DATA).x[:, -1], expected)


@pytest.mark.parametrize(
    "term",
    [
        *("above(x)", "through(x)", "each(x)", "half(x)", "center(half(x))", "whole(x)", "expit(x)"),
        *(
            "np.where(x > 0, filled(x), 1)",
            "np.where(x, filled(x), 1)",
            "by_numpy(above(x))",
            "filled(x > 0)",
        ),
        *("same(x, 1)", "ifelse(x > 0, 1, 0)", "ifelse(y > 0, x > 0, 0)", "ifelse(y > 0, x.isin([1]), 0)"),
        *("np.log1p(ifelse(x > 0, 1, 0))", "I(x > 2 | y > 9)", "np.where(x > 2 | y > 9, 1, 0)"),
        *("I(half(x) > 0)", "half(x > 0)", "filled(x) + x", "I(filled(x) * x)", "x.map(lambda v: v > 0)"),
    ],
)
def test_a_gap_that_is_not_filled_is_still_missing(term):
    design, _ = learn(f"y ~ {term}", DATA, namespace=OWN)
    assert design.counts.dropped == {"missing x": 2}
    np.testing.assert_array_equal(design.encode(DATA).complete, DATA.x.notna())


def test_a_loaded_model_fills_too():
    design = reloaded(learn("y ~ nine(x)", DATA.dropna(), namespace=OWN)[0], OWN)
    assert design.encode({"x": [np.nan]}).x.tolist() == [[1, 9]]


def test_filling_from_other_rows_is_refused():
    with pytest.raises(FormulaError, match="depends on the other rows"):
        learn("y ~ by_median(x)", DATA, namespace=OWN)


def test_a_long_chain_of_alternatives_is_not_too_deep():
    chain = " | ".join(["y > 0", *(f"x == {at}" for at in range(MAX_DEPTH - 10))])
    assert learn(f"y ~ I({chain})", DATA)[0].counts.used == 6


@pytest.mark.parametrize("start", [7, 2**60])
def test_ifelse_keeps_integers_beside_a_gap(start):
    data = DATA.assign(n=pd.array([start, None, start + 1, None, start, start], dtype="Int64"))
    design, sample = learn(f"y ~ I(ifelse(is.na(x), 0, n).astype(str) == '{start}')", data)
    assert design.counts.dropped == {"missing n": 1}
    assert sample.matrix()[:, -1].tolist() == [1, 0, 0, 0, 1]
