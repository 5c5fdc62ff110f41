import copy
import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstats.errors import FormulaError
from tests.design.copies import reloaded
from tests.design.learning import learn

KNOTS = [2.0, 3.0]
FORMULAS = [
    "1",
    "x + z",
    "0 + x",
    "-1 + a + b",
    "x*a + z:b - 1",
    "a*b*flag",
    "a:b",
    "a/x + b/a",
    "(x + z + a + b)**3 - x:z",
    "np.log(z) + I(x**2) + I(x>0) + np.sqrt( z+1 ):a",
    "C(k) + C(a, Sum) + C(b, Treatment('v')):x",
    "C(k, Poly) + C(a, Helmert)*C(b, Diff)",
    "C(k // 2) + C(a, levels=['top', 'low', 'Mid'])",
    "C(a, [[1, 0], [0, 2], [3, 3]])",
    "center(x) + standardize(z, ddof=1) + standardize(x):a + center(np.log(z))",
    "bs(z, df=5) + bs(x, 4, degree=2, include_intercept=True):b",
    "bs(z, knots=KNOTS, degree=1) + bs(center(x), df=4) + bs(x, df=3, degree=0)",
    "cr(z, df=4) + cc(x, df=4, constraints='center') + cr(x, knots=[0], constraints='center')",
    "te(cr(x, df=3), cc(z, df=3), constraints='center')",
    "Q('x') + pd.cut(z, [0, 2, 4, 6]) + a.str.upper() + z.clip(2, 4)",
    "I(x - x.mean()) + I(z / z.std()) + I(z / np.std(z) + np.max(x)) + I(z > z.median())",
    "np.where(a == 'low', x, 0) + np.column_stack([x, z]) + a.isin(['top'])",
]


@pytest.mark.parametrize("right", FORMULAS)
def test_equals_patsy_and_survives_copies(frame, right):
    expected = patsy.dmatrix(right, frame)
    design, sample = learn(f"y ~ {right}", frame, namespace={"KNOTS": KNOTS})
    assert list(design.columns) == expected.design_info.column_names
    assert {t.name: slice(t.start, t.stop) for t in design.spans} == expected.design_info.term_name_slices
    np.testing.assert_allclose(sample.matrix(), expected, atol=1e-10)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(sample)).matrix(), sample.matrix())
    loaded = reloaded(design)
    assert (loaded.spans, loaded.counts, loaded.factor_levels) == (
        design.spans,
        design.counts,
        design.factor_levels,
    )
    for twin in (design, loaded, copy.deepcopy(design), pickle.loads(pickle.dumps(design))):
        np.testing.assert_array_equal(twin.encode(frame).x, sample.matrix())
        np.testing.assert_allclose(twin.encode(frame.iloc[[7]]).x, sample.matrix()[[7]], atol=1e-12)
        assert twin.encode(frame.iloc[:0]).x.shape == (0, len(design.columns))


SUMS = st.recursive(
    st.sampled_from(["x", "z", "a", "b", "flag"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("++-*:/"), inner),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(SUMS, st.sampled_from(["", " - 1", " + 0", " + 1", " - 0"]), st.sampled_from(["", "0 + ", "-1 + "]))
def test_random_formulas_equal_patsy(terms, ending, start):
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(30, 3)), columns=["y", "x", "z"])
    data = data.assign(a=list("pqr") * 10, b=list("uv") * 15, flag=data.x > 0)
    right = f"{start}np.exp(z) + {terms}{ending}"
    expected = patsy.dmatrix(right, data)
    design, sample = learn(f"y ~ {right}", data)
    assert list(design.columns) == expected.design_info.column_names
    np.testing.assert_allclose(sample.matrix(), expected)


def test_parents_are_subsets_and_lower_powers(frame):
    design, _ = learn("y ~ a*(x + I(x^2)) + I(x**3) + z + log(z) + I(log(z)**2)", frame)
    parents = {t.name: {design.spans[at].name for at in t.parents} for t in design.spans}
    assert parents["x"] == parents["Intercept"] == parents["log(z)"] == set()
    assert parents["a:x"] == {"a", "x"}
    assert parents["I(x ** 3)"] == {"x", "I(x ** 2)"}
    assert parents["a:I(x ** 2)"] == {"a", "x", "a:x", "I(x ** 2)"}
    assert parents["I(log(z) ** 2)"] == {"log(z)"}
    term = next(t for t in design.spans if t.name == "a:x")
    assert (term.variables, term.numeric) == (("a", "x"), False)


def test_matrix_is_new_fortran_and_follows_the_order(frame):
    frame.loc[3, "x"] = np.nan
    _, sample = learn("y ~ a*x + bs(z, df=4)", frame, gating="~ z + b")
    first, order = sample.matrix(), np.array([5, 0, 118, 5])
    assert first.flags.f_contiguous and first.flags.writeable
    np.testing.assert_array_equal(sample.matrix(order), first[order])
    np.testing.assert_array_equal(sample.gating_matrix(order), patsy.dmatrix("z + b", frame.drop(3))[order])
    first[:] = 0
    frame.loc[:, "x"] = 0.0
    assert sample.matrix()[:, 3].all()


def test_a_factor_with_one_level_makes_no_term(frame):
    design, _ = learn("y ~ b + x", frame.assign(b="u"))
    assert [term.name for term in design.spans] == ["Intercept", "x"]


def test_an_absent_reference_level_is_explained(frame):
    with pytest.raises(FormulaError, match=r"contrast of C.*'Mid', 'low', 'top'"):
        learn("y ~ C(a, Treatment('none'))", frame)
