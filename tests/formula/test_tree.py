import pickle

import numpy as np
import pandas as pd
import patsy
import pytest

from mmstats.cli.tables import column_uses, possible_columns
from mmstats.design.learning import learn_table, read_table
from mmstats.formula.tree import Builtin, Call, ColumnRef, Constant, Given, Learned, Method, Operator
from mmstats.options import Control
from tests.design.copies import reloaded
from tests.design.learning import learn


def test_names_are_resolved_into_nodes(frame):
    design, _ = learn(
        "y ~ center(numpy.log(z / cap)) + x.clip(upper=1)", frame, namespace={"cap": 2, "numpy": np}
    )
    ratio = Operator("/", (ColumnRef("z"), Given("cap")))
    assert [item.tree for item in design.expressions] == [
        Learned("center", (Call(Builtin("np.log"), (ratio,)),), (), 0),
        Method(ColumnRef("x"), "clip", (), (("upper", Constant(1)),)),
    ]


@pytest.mark.parametrize(
    "term",
    [
        "np.maximum(*[x,z])",
        "I(x*float(f'{cap:.1f}'))",
        "I(x if 1<cap<=3 and not 0 else 1/0)",
        "I(x*(cap or 1/0)- -z**-1)",
        "x.clip(**{'lower':-1,**{'upper':+1}})",
        "I(a.str[1:][:]  .str.len()-1)",
        "I(~flag|(x!=0)&(k%2==0))",
    ],
)
def test_python_means_and_is_named_what_it_is_in_patsy(frame, term):
    expected = patsy.dmatrix(term, {**frame, "cap": 2})
    design, sample = learn(f"y ~ {term}", frame, namespace={"cap": 2})
    assert list(design.columns) == expected.design_info.column_names
    np.testing.assert_allclose(sample.matrix(), expected)


@pytest.mark.parametrize(
    ("term", "meaning"),
    [
        ("center(x.apply(lambda v: np.exp(v) * cap))", "center(np.exp(x) * 2)"),
        ("x.map(lambda z: max(z, 0))", "x.clip(0)"),
        ("np.array([v.upper() == 'U' for v in b if v])", "I(b == 'u')"),
        ("I(sum(np.abs(v) for v in (x, center(z))))", "I(abs(x) + abs(center(z)))"),
    ],
)
def test_lambdas_and_comprehensions(frame, term, meaning):
    _, sample = learn(f"y ~ {term}", frame, namespace={"cap": 2})
    np.testing.assert_allclose(sample.matrix(), patsy.dmatrix(meaning, frame))


def test_a_long_sum_is_saved_and_pickled(frame):
    design, sample = learn(f"y ~ I({' + '.join(['x'] * 250)})", frame)
    for twin in (reloaded(design), pickle.loads(pickle.dumps(design))):
        np.testing.assert_array_equal(twin.encode(frame).x, sample.matrix())


@pytest.mark.parametrize(
    "contrast",
    [
        *(patsy.Treatment("top"), patsy.Sum(0), patsy.Poly([1, 2, 4]), patsy.Helmert(), patsy.Diff()),
        patsy.ContrastMatrix([[1], [0], [2]], ["[mine]"]),
    ],
)
def test_a_plan_pickles_with_patsys_contrasts(frame, contrast):
    plan, table = read_table("y ~ C(a, coding)", frame, Control(), namespace={"coding": contrast})
    _, sample = learn_table(plan, table)
    (feature,) = pickle.loads(pickle.dumps(plan)).features.values()
    expected = patsy.dmatrix("C(a, coding)", {"a": frame.a, "coding": contrast})
    np.testing.assert_array_equal(sample.matrix(), expected)
    np.testing.assert_array_equal(
        patsy.dmatrix("C(a, coding)", {"a": frame.a, "coding": feature.contrast}), expected
    )


def test_labels_of_mixed_types_are_in_patsys_order():
    data = pd.DataFrame({"y": np.arange(5.0), "v": ["b", 2, (1,), "a", 1]})
    assert list(learn("y ~ C(v)", data)[0].columns) == patsy.dmatrix("C(v)", data).design_info.column_names


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ log(a) + offset(b)", {"a": "feature", "b": "feature"}),
        ("y ~ I(a == 'b')", {"a": "feature"}),
        ("y ~ C(a, Treatment('b')) + as.factor(Q('log'))", {"a": "factor", "log": "factor"}),
        ("y ~ C(a > 0) + b - b", {"a": "feature", "b": "feature"}),
        ("y ~ . - (a + b)", {"a": "subtracted", "b": "subtracted", "log": "dot"}),
        ("y ~ .:log - a - b", {"a": "dot", "b": "dot", "log": "feature"}),
        ("y ~ a + ~ . - a - b", {"a": "feature subtracted", "b": "subtracted", "log": "dot"}),
    ],
)
def test_the_uses_of_columns(formula, expected):
    uses = column_uses(formula, ["y", "a", "b", "log"], ["y", "a", "b", "log"])
    assert uses == {"y": {"response"}} | {name: set(words.split()) for name, words in expected.items()}


def test_possible_columns():
    found = possible_columns("y ~ `a b` + Q('2020') + Sepal.Length.abs() + unit price + I(x + 1) - 1")
    assert found >= {"y", "a b", "2020", "Sepal.Length", "unit price", "x"}
    assert "1" not in found
