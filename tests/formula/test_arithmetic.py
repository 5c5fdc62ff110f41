"""Integers in expressions, against Python's own."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from mmstats.errors import DataError, FormulaError
from tests.design.copies import reloaded
from tests.design.learning import learn

BIG = [2**60 + step for step in (1, 2, 3, 15)]
ZIPS = [94110, 10002, 60603, 94110]
FORMS = {
    "lists": lambda columns: columns,
    "nullable": lambda columns: pd.DataFrame({name: pd.array(values) for name, values in columns.items()}),
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": pl.DataFrame,
}


def last_column(term, data, **options):
    return learn(f"y ~ {term}", data, **options)[1].matrix()[:, -1].tolist()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("gap", [[], [None]])
@pytest.mark.parametrize(
    ("term", "meaning"),
    [
        ("I(zip.astype(str) == '94110')", lambda zip, big: zip == 94110),
        ("I(zip // 1000).astype(str).str.len()", lambda zip, big: 2),
        ("I(big % 10)", lambda zip, big: big % 10),
        ("I((big + zip) // 3 % 7)", lambda zip, big: (big + zip) // 3 % 7),
        ("I(big - big.min())", lambda zip, big: big - BIG[0]),
        (f"I(big == {BIG[1]})", lambda zip, big: big == BIG[1]),
        ("I(abs(-big) % 10)", lambda zip, big: big % 10),
        ("I(zip ** 5)", lambda zip, big: zip**5),
        ("I(zip ** -1)", lambda zip, big: 1 / zip),
        ("I(big * zip)", lambda zip, big: big * zip),
        ("np.square(big)", lambda zip, big: big**2),
        ("np.reciprocal(zip)", lambda zip, big: 1 / zip),
        ("zip.clip(0).pow(5)", lambda zip, big: zip**5),
        ("np.polyval([1, 0, 0], big)", lambda zip, big: big**2),
        ("big.mul(zip)", lambda zip, big: big * zip),
        ("own(zip)", lambda zip, big: np.log(float(zip**8 + 2 * zip**4))),
    ],
)
def test_integers_are_exact_and_never_wrap(form, gap, term, meaning):
    data = FORMS[form]({"y": [0.5, 1.0, 4.0, 2.0, *gap], "zip": ZIPS + gap, "big": BIG + gap})
    found = last_column(term, data, namespace={"own": lambda v: np.log(np.square(v**4) + 2 * v * v * v * v)})
    assert found == pytest.approx([float(value) for value in map(meaning, ZIPS, BIG)], rel=1e-14)


def test_short_and_unsigned_integers():
    data = pd.DataFrame(
        {"y": [0.5, 1, 4], "k": np.uint8([1, 100, 200]), "day": pd.date_range("2024", periods=3)}
    )
    data["hash"] = np.array([2**64 - 1, 2**63 + 1, 5], np.uint64)
    assert last_column("I(k - 2 * k)", data) == [-1, -100, -200]
    assert last_column("I(hash % 10)", data) == [5, 9, 5]
    assert last_column("np.power(day.dt.year, 3)", data) == [2024**3] * 3


def test_integers_stay_so_beside_gaps_and_as_floats_at_prediction():
    data = {"y": [0.5, 1.0, 4.0, 2.0], "zip": ZIPS}
    design = reloaded(learn("y ~ I(zip.fillna(94110).astype(str) == '94110') + zip.fillna(0.5)", data)[0])
    assert design.encode({"zip": [94110.0, np.nan, 7.0]}).x[:, 1:].tolist() == [[1, 94110], [1, 0.5], [0, 7]]
    assert last_column("I(big.fillna(4) % 10)", data | {"big": [*BIG[:3], None]}) == [7, 8, 9, 4]


def test_digits_that_are_lost_are_not_made_up():
    data = {"y": [0.5, 1.0, 4.0, 2.0], "big": BIG, "zip": list(map(str, ZIPS))}
    with pytest.raises(FormulaError, match="lost the digits"):
        learn("y ~ I(big * big % 10)", data)
    own = {"square": lambda v: v.to_numpy() ** 2}
    with pytest.raises(FormulaError, match=r"Write big.astype\(float\)"):
        learn("y ~ square(big)", data, namespace=own)
    assert last_column("square(big.astype(float))", data, namespace=own) == [2.0**120] * 4
    with pytest.raises(DataError, match="held labels at the fit"):
        learn("y ~ I(zip == '94110')", data)[0].encode({"zip": ZIPS})
