import builtins
import copy
import json
import sys

import numpy as np
import pandas as pd
import pytest
from cattrs.errors import ForbiddenExtraKeysError

from mmstats.design.groupings import KMeans
from mmstats.errors import ModelFileError
from mmstats.families import resolve_family
from mmstats.saving.encoding import read_design, write_design
from mmstats.saving.serialiser import read_value, write_value
from tests.design.copies import as_text, peak_memory, reloaded
from tests.design.learning import learn

DAMAGE = (ValueError, TypeError, KeyError, ArithmeticError, RecursionError, ForbiddenExtraKeysError)
X = {"column": "x"}


def read(saved):
    return read_design(saved, resolve_family("gaussian"), {})


def test_the_schema_is_fixed():
    data = {"y": [1.0, 2.0, 4.0, None], "x": [1.0, 2.0, 6.0, 0.0], "a": list("uvuv"), "g": [1, 1, 2, 2]}

    def expression(name, tree):
        return {"name": name, "tree": tree, "constants": {}, "functions": []}

    def term(name, column, variables, numeric):
        return {"name": name, "columns": [column], "parents": [], "variables": variables, "numeric": numeric}

    centred = {"learned": "center", "state": {"mean": 3.0}, "args": [X], "keywords": []}
    kinds = {"y": "number", "a": "label", "x": "number"}
    assert write_design(learn("y ~ a + center(x)", data, groups="g")[0]) == {
        "formula": "y ~ a + center(x)",
        "family_guessed": True,
        "rows_used": 3,
        "rows_dropped": [["missing y", 1]],
        "columns": [
            {"name": n, "kind": kind, "categories": None, "ordered": False} for n, kind in kinds.items()
        ],
        "roles": {},
        "response": {
            "name": "y",
            "parts": [expression("y", {"column": "y"})],
            "levels": None,
            "proportion": False,
        },
        "offsets": [],
        "factors": [
            {"expression": expression("a", {"column": "a"}), "width": 1, "levels": ["u", "v"]},
            {"expression": expression("center(x)", centred), "width": 1, "levels": None},
        ],
        "model": {
            "factors": [0, 1],
            "products": [
                [],
                [{"factor": 0, "reference": 0, "contrast": None}],
                [{"factor": 1, "reference": None, "contrast": None}],
            ],
            "terms": [
                term("Intercept", "Intercept", [], True),
                term("a", "a[T.v]", ["a"], False),
                term("center(x)", "center(x)", ["x"], True),
            ],
        },
        "gating": None,
        "groups": {"names": ["g"], "columns": ["g"], "labels": [1, 2]},
        "segments": None,
    }


def test_a_saved_design_does_not_grow_with_the_rows(frame):
    formula, options = "y ~ bs(x, df=5) + cr(z, df=3) + a", {"groups": KMeans(2), "clusters": "y"}
    small, large = (
        write_design(learn(formula, rows, **options)[0]) for rows in (frame, pd.concat([frame] * 50))
    )
    assert len(json.dumps(large)) < 1.05 * len(json.dumps(small))


@pytest.mark.parametrize("right", ["C(f, Treatment(7))", "0 + C(f)"])
def test_a_thousand_levels_need_no_square_matrix(right):
    data = {"y": np.arange(2000.0), "f": np.arange(2000) % 1000}
    design, sample = learn(f"y ~ {right}", data)
    text = as_text(write_design(design))
    assert len(text) < 50_000
    with peak_memory(10**6):
        loaded = read(json.loads(text))
    np.testing.assert_array_equal(loaded.encode(data).x, sample.matrix())
    start, contrast = loaded.layout.factor_contrast(right.removeprefix("0 + "))
    np.testing.assert_array_equal(contrast, sample.matrix()[:1000, start:])


def test_a_loaded_design_runs_no_python(frame, monkeypatch):
    design, sample = learn("y ~ center(log(z)) + I(x.clip(0, 1) if TRUE else 0)", frame)
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "eval", None)
        matrix = reloaded(design).encode(frame).x
    np.testing.assert_array_equal(matrix, sample.matrix())


@pytest.mark.parametrize(
    "tree",
    [
        {"call": {"builtin": "open"}, "args": [X], "keywords": []},
        {"call": {"builtin": "np.load"}, "args": [X], "keywords": []},
        {"method": "to_csv", "of": X, "args": [], "keywords": []},
        {"method": "apply", "of": X, "args": [{"constant": "abs"}], "keywords": []},
        {"method": "clip", "of": X, "args": [], "keywords": [["upper", {"builtin": "eval"}]]},
        {"attribute": "__class__", "of": X},
        {"operator": "lambda", "args": [X]},
        {"builtin": "np"},
    ],
)
def test_loading_checks_expressions_against_the_allow_list(frame, tree):
    saved = write_design(learn("y ~ log(x)", frame)[0])
    saved["factors"][0]["expression"]["tree"] = tree
    with pytest.raises(ModelFileError, match="may not run"):
        read(saved)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("x.apply(lambda v: v * v)", "function of your own"),
        ("x.map(lambda v: v * v)", "function of your own"),
        ("I(x if TRUE else center(z))", "the state of center"),
        ("I(x + long[0])", "range of at most"),
    ],
)
def test_what_could_not_be_loaded_is_not_saved(frame, term, message):
    design, _ = learn(f"y ~ {term}", frame, namespace={"long": range(10**8)})
    with pytest.raises(ModelFileError, match=message):
        write_design(design)


def test_numpy_strings_can_name_columns(frame):
    data = frame.set_axis(pd.Index(list(np.array(frame.columns.tolist())), dtype=object), axis=1)
    design, sample = learn("y ~ .", data)
    np.testing.assert_array_equal(reloaded(design).encode(data).x, sample.matrix())


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize("groups", ["g", KMeans(2)])
def test_every_key_is_needed_and_no_other_is_taken(frame, groups):
    saved = write_design(learn("y ~ bs(x.clip(0), df=4) + C(a, Sum)", frame, groups=groups)[0])
    for part in list(objects_in(saved)):
        whole = dict(part)
        damaged = [{key: value for key, value in whole.items() if key != lost} for lost in whole]
        for bad in damaged + [whole | {"surplus": "1"}] * bool(whole):
            part.clear()
            part.update(bad)
            with pytest.raises(DAMAGE):
                read(saved)
        part.clear()
        part.update(whole)
    read(saved)


DEEP = X
for _ in range(400):
    DEEP = {"operator": "negate", "args": [DEEP]}
COLLIDING = [at * sys.hash_info.modulus for at in range(1, 500)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("formula", 3),
        ("rows_used", 1.5),
        ("family_guessed", 1),
        ("groups.names", "g"),
        ("groups.labels", ["a", "a"]),
        ("groups.labels", [["a"]]),
        ("groups.labels", COLLIDING),
        ("groups.labels", [{"range": [0, 10**6, 1]}]),
        ("groups.labels", {"range": [0, 10**6, 1]}),
        ("columns", []),
        ("model.factors", [0]),
        ("model.products", [[]]),
        ("model.products.1.0.reference", 3),
        ("model.products.1.0.contrast", [[1.0, 0.0]]),
        ("model.terms.1.parents", [9]),
        ("factors.0.width", 10**12),
        ("factors.0.expression.tree", DEEP),
        ("factors.0.expression.tree", {"given": "absent"}),
        ("factors.0.expression.tree.state.degree", 10**9),
        ("factors.0.expression.tree.state.knots", [0.0] * 20_000),
        ("factors.0.expression.tree.state.knots", [{"range": [0, 10**6, 1]}]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_designs(frame, path, value):
    saved = part = copy.deepcopy(write_design(learn("y ~ bs(x, df=4) + a", frame, groups="g")[0]))
    *keys, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in keys:
        part = part[key]
    part[last] = value
    with peak_memory(10**6), pytest.raises(DAMAGE):
        read(saved)


RANGE = {"range": [0, 10**6, 1]}


@pytest.mark.parametrize(
    "saved",
    [
        {"decimal": "1e99999999"},
        {"decimal": "1" * 10_000 + "e-10000"},
        {"duration": "1 days " * 10_000},
        {"range": [0, 10**15, 1]},
        *({name: RANGE} for name in ("tuple", "set", "index", "dict")),
        {"index": [RANGE]},
        {"series": [RANGE, RANGE]},
        {"array": ["f", [10**6], "C", RANGE]},
        {"array": ["f", [1, 10**6], "C", [RANGE]]},
        {"array": ["f", [10**12, 0], "C", []]},
        {"bytes": 10**9},
        {"set": COLLIDING},
        {"dict": [[key, 0] for key in COLLIDING]},
    ],
    ids=lambda saved: str(saved)[:30],
)
def test_a_short_value_cannot_ask_for_much(saved):
    with peak_memory(10**6), pytest.raises(DAMAGE):
        read_value(saved)


def test_one_long_item_does_not_pad_the_others():
    words = ["a" * 5000] + ["b"] * 5000
    tuples = [tuple(range(2000))] + [(at,) for at in range(2000)]
    saved = [{"array": ["U", [5001], "C", words]}, {"index": write_value(tuples)}]
    with peak_memory(3 * 10**6):
        array, index = read_value(saved)
    assert (array.tolist(), index.tolist()) == (words, tuples)
