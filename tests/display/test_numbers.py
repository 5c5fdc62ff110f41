import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstats.display.numbers import (
    count_of,
    format_column,
    format_count,
    format_number,
    format_probability,
    list_names,
    stars,
)


@pytest.mark.parametrize(
    ("x", "text"),
    [
        (-0.0, "0"),
        (math.nan, "NA"),
        (-math.inf, "-Inf"),
        (9.99996, "10"),
        (100.0, "100"),
        (0.00012345678, "0.0001235"),
        (-1.23456e-5, "-1.235e-05"),
        (2e12, "2e+12"),
        (np.float32(0.1), "0.1"),
        (np.int64(42), "42"),
    ],
)
def test_number(x, text):
    assert format_number(x) == text


def test_column_shares_decimals_where_magnitudes_allow():
    assert format_column([1.5, 10.25, -0.0]) == ["1.50", "10.25", "0.00"]
    assert format_column([123.456, 0.123456], digits=3) == ["123.456", "0.123"]
    assert format_column([12345678.9, 0.001234]) == ["12345679", "0.001234"]
    assert format_column([math.nan, math.inf]) == ["NA", "Inf"]
    assert format_column([]) == []


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.floats(-1e300, 1e300) | st.floats(-100, 100), max_size=5), st.integers(1, 6))
def test_column_keeps_the_digits_of_every_value(values, digits):
    read_back = [float(cell) for cell in format_column(values, digits)]
    assert read_back == pytest.approx(values, rel=0.51 * 10.0 ** (1 - digits), abs=0)


@pytest.mark.parametrize(
    ("log_p", "text"),
    [
        (math.nan, "NA"),
        (-math.inf, "0"),
        (math.log(2.5e-8), "2.5e-08"),
        (math.log(3.14) - 320 * math.log(10), "3.14e-320"),
        (math.log(9.9999) - 401 * math.log(10), "1e-400"),
        (-5000 * math.log(10), "1e-5000"),
        (-1e300, "10^(-4.34e+299)"),
    ],
)
def test_probability(log_p, text):
    assert format_probability(log_p) == text


def test_stars():
    codes = [stars(math.log(p)) for p in (1e-9, 0.005, 0.05, 0.051, 0.11, math.nan)]
    assert codes == ["***", "**", "*", ".", "", ""]


def test_counts():
    counts = [0, 1000.0, np.int64(12000), 1234.567, math.nan, 10**5000]
    assert [*map(format_count, counts)] == ["0", "1,000", "12,000", "1,234.57", "NA", "1.00e+5000"]
    assert [count_of(n, "row") for n in (0, 1.0, 1.5)] == ["0 rows", "1 row", "1.5 rows"]


def test_names():
    assert [list_names(range(n), most=2) for n in range(4)] == ["", "0", "0 and 1", "0, 1 and 1 more"]
