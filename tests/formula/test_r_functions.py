"""R's spellings mean what they do in R, whose values r/vocabulary.R stored, or are refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

from mmstats.errors import FormulaError
from mmstats.formula.vocabulary import FUNCTIONS
from tests.design.copies import reloaded
from tests.design.learning import learn

FOLDER = Path(__file__).with_name("r")
DATA = pd.read_csv(FOLDER / "data.csv", dtype={"numerals": str}).assign(y=np.arange(16) / 3)
VALUES = pd.read_csv(FOLDER / "values.csv", index_col=["term", "column"])
TERMS = VALUES.index.unique("term")


@pytest.mark.parametrize("term", TERMS)
def test_values_and_missing_rows_are_those_of_r(term):
    expected = VALUES.loc[term].to_numpy().T
    defined = ~np.isnan(expected).any(axis=1)
    design, sample = learn(f"y ~ {term}", DATA)
    assert sample.kept.tolist() == np.flatnonzero(defined).tolist()
    np.testing.assert_allclose(sample.matrix()[:, 1:], expected[defined], rtol=1e-12, atol=1e-12)
    encoded = reloaded(design).encode(DATA)
    np.testing.assert_array_equal(encoded.complete, defined)
    np.testing.assert_array_equal(encoded.x[defined], sample.matrix())


def test_every_function_is_checked_against_r():
    assert [name for name in FUNCTIONS if f"{name.replace('_', '.')}(" not in " ".join(TERMS)] == []


@pytest.mark.parametrize(
    ("term", "message"),
    [
        *(
            (f"{name}(z, x)", "takes 1 positional argument")
            for name in ("sqrt", "exp", "abs", "log2", "ceiling")
        ),
        *((term, "argument too many") for term in ("np.log(z, x)", "np.maximum(x, z, k)", "expit(x, z)")),
        ("round(x, 1, z)", "positional arguments"),
        ("ifelse(a, 1, 0)", "must be true or false"),
        ("I(a == 'u' | a)", "must be true or false"),
        ("as.numeric(level)", "number the levels"),
        ("as.numeric(day)", "no one unit"),
        ("I(k %% 2)", "Write R's %%"),
        ("I(k %in% c(1, 2))", r"x.isin\(c\(1, 2\)\)"),
        ("I(t && t)", "Write R's"),
        ("max(x, z)", "cannot be evaluated"),
        ("scale(x, ddof=0)", "ddof"),
    ],
)
def test_what_would_not_mean_the_same_is_refused(term, message):
    data = DATA.assign(level=DATA.k.astype("category"), day=pd.date_range("2024", periods=16))
    with pytest.raises(FormulaError, match=message):
        learn(f"y ~ {term}", data, namespace={"expit": special.expit})


def test_a_log_imported_from_numpy_takes_a_base():
    _, sample = learn("y ~ 0 + log(z, 3)", DATA, namespace={"log": np.log})
    np.testing.assert_allclose(3 ** sample.matrix()[:, 0], DATA.z)


def test_pythons_functions_get_pythons_comparisons():
    _, sample = learn("y ~ 0 + np.where(gaps.isna(), 9, np.where(gaps > 1, 1, 2))", DATA)
    assert sample.matrix()[:5, 0].tolist() == [2, 9, 1, 2, 9]
