"""Columns that are nearly determined by others, against least squares in exact arithmetic."""

from fractions import Fraction

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mmstats

rng = np.random.default_rng(0)
# The size and the range of NIST's Filip.
DATA = pd.DataFrame({"x": rng.uniform(-8.8, -3.1, 82), "z": rng.normal(size=82), "e": rng.normal(size=82)})
DATA["y"] = np.sin(2 * DATA.x) + DATA.e / 300
DATA = DATA.assign(**{f"x{power}": DATA.x**power for power in range(1, 11)})
POWERS = [f"x{power}" for power in range(1, 11)]


def exact_fit(columns, y):
    """The coefficients and their standard errors, by Gauss–Jordan elimination on fractions."""
    x, y = (np.vectorize(Fraction, [object])(np.asarray(values)) for values in (columns, y))
    n, p = x.shape
    table = np.column_stack([x.T @ x, np.eye(p, dtype=int).astype(object)])
    for j in range(p):
        row = table[j] / table[j, j]
        table = table - np.outer(table[:, j], row)
        table[j] = row
    coefs = table[:, p:] @ (x.T @ y)
    variances = table[:, p:].diagonal() * ((y - x @ coefs) ** 2).sum() / (n - p)
    return coefs.astype(float), np.sqrt(variances.astype(float))


@pytest.mark.parametrize(
    "right",
    [
        "poly(x, 10, raw=TRUE)",
        " + ".join(f"I(x**{power})" for power in range(1, 11)),
        " + ".join(POWERS),
        "0 + " + " + ".join(POWERS),
    ],
)
@pytest.mark.parametrize("hold", [lambda data: data, lambda data: dd.from_pandas(data, 3)])
def test_raw_powers_to_degree_ten(right, hold):
    result = mmstats.fit(f"y ~ {right}", hold(DATA), select=False)
    coefs, errors = exact_fit(DATA.assign(one=1.0)[["one"] * (right[0] != "0") + POWERS], DATA.y)
    assert result.warnings == []
    np.testing.assert_allclose(result.params, coefs, rtol=1e-5)
    np.testing.assert_allclose(result.bse, errors, rtol=1e-5)


def test_selection_keeps_the_curve():
    result = mmstats.fit("y ~ poly(x, 10, raw=TRUE)", DATA)
    best = np.polynomial.Polynomial.fit(DATA.x, DATA.y, 10)
    np.testing.assert_allclose(result.predict(DATA), best(DATA.x), atol=1e-4)


@pytest.mark.parametrize("gap", [1e-5, 1e-7, 1e-10])
def test_a_near_copy_is_fitted_and_an_exact_sum_is_left_out(gap):
    data = DATA.assign(near=DATA.z + gap * DATA.e, total=DATA.x + 0.3 * DATA.z, y=DATA.y + DATA.e)
    with pytest.warns(mmstats.MMStatsWarning, match=r"exact combination of earlier columns: total\.$"):
        result = mmstats.fit("y ~ x + z + near + total", data, select=False)
    coefs, _ = exact_fit(data.assign(one=1.0)[["one", "x", "z", "near"]], data.y)
    np.testing.assert_allclose(result.params, [*coefs, 0], rtol=1e-4)


def test_powers_that_floats_cannot_tell_apart_are_not_called_exact():
    with pytest.warns(mmstats.MMStatsWarning, match="within rounding") as caught:
        mmstats.fit("y ~ poly(year, 7, raw=TRUE)", DATA.assign(year=2000 + np.arange(82) % 21), select=False)
    assert "exact" not in str(caught[0].message)
