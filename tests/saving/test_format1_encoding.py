import base64
import copy
import json
import re
import zlib
from pathlib import Path

import numpy as np
import patsy
import pytest

import mmstats
from mmstats.errors import ModelFileError
from mmstats.families import resolve_family
from mmstats.formula.tree import Syntax, children, walk
from mmstats.saving.encoding import read_design, write_design
from mmstats.saving.format1_encoding import decode, migrate_design
from tests.design.copies import as_text, peak_memory, reloaded
from tests.design.learning import learn
from tests.saving.design_cases import CASES, DATA, FUNCTIONS, NAMESPACE, encoded
from tests.saving.format1_meanings import write as meanings

FOLDER = Path(__file__).parent
RELEASED = json.loads((FOLDER / "format1_designs.json").read_text())


def opened(saved):
    migrated = json.loads(as_text(migrate_design(json.loads(as_text(saved)))))
    return read_design(migrated, resolve_family(saved["outcome"]["family"]["name"]), FUNCTIONS)


def packed(array, level=1):
    items = base64.b64encode(zlib.compress(array.tobytes(), level)).decode()
    return {"array": [array.dtype.kind, list(array.shape), "C", items]}


@pytest.mark.parametrize("name", CASES)
def test_old_and_new_designs_encode_as_the_release_did(name):
    (formula, options), released = CASES[name], RELEASED[name]
    # Format 1's scale() was standardize().
    learned = learn(formula, DATA, namespace=NAMESPACE | {"scale": patsy.standardize}, **options)[0]
    migrated = opened(released["design"])
    for design in (migrated, reloaded(migrated, FUNCTIONS), learned, reloaded(learned, FUNCTIONS)):
        arrays, about = encoded(design)
        assert (arrays.keys(), about) == (released["arrays"].keys(), released["about"])
        for key, expected in released["arrays"].items():
            np.testing.assert_allclose(arrays[key], expected, rtol=1e-11, atol=1e-12)
    assert list(map(shape, migrated.expressions)) == list(map(shape, learned.expressions))


def shape(expression):
    """The nodes in order, without the marks by which format 1's meaning differs from today's."""
    nodes = (node for node in walk(expression.tree) if getattr(node, "symbol", "") != "fill")
    return [
        (
            type(node),
            len(children(node)),
            re.sub(
                "python |np[.]",
                "",
                repr([part for part in vars(node).values() if not isinstance(part, tuple | Syntax)][:1]),
            ),
        )
        for node in nodes
    ]


@pytest.mark.parametrize("name", meanings.FORMULAS)
def test_formulas_that_now_mean_something_else_predict_as_they_did(name, tmp_path):
    expected = json.loads((meanings.FOLDER / "predictions.json").read_text())[name]
    result = mmstats.load(meanings.FOLDER / f"{name}.model.json", meanings.FUNCTIONS)
    result.save(tmp_path / "again.json")
    for model in (result, mmstats.load(tmp_path / "again.json", meanings.FUNCTIONS)):
        np.testing.assert_allclose(model.predict(meanings.NEW), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "path", sorted(FOLDER.parent.glob("saved/v1/*.model.json")), ids=lambda path: path.name
)
def test_the_saved_models_migrate_to_what_would_be_written_now(path):
    saved = json.loads(path.read_text())["record"]["context"]["design"]
    before = copy.deepcopy(saved)
    assert write_design(opened(saved)) == migrate_design(saved)
    assert saved == before


def test_indicators_become_a_reference_level():
    saved = copy.deepcopy(RELEASED["ints"]["design"])
    for matrix, reference in ((np.eye(1000), None), (np.delete(np.eye(1000), 7, axis=1), 7)):
        saved["layout"]["blocks"][1]["contrasts"] = [packed(matrix)]
        part = {"factor": 0, "reference": reference, "contrast": None}
        assert migrate_design(saved)["model"]["products"][1] == [part]


def test_decode():
    matrix = {"array": ["i", [2, 2], "F", [1, 2, 3, 4]]}
    (number, pair), listed, unpacked = decode(
        [[{"float": "-inf"}, {"tuple": [1, "a"]}], matrix, packed(np.zeros(10**6))]
    )
    assert (number, pair, listed.tolist()) == (-np.inf, (1, "a"), [[1, 3], [2, 4]])
    assert unpacked.shape == (10**6,) and not unpacked.any()


STATE = [["degree", 2], ["centres", {"array": ["f", [80_000, 80_000, 0], "C", []]}]]


@pytest.mark.parametrize(
    "change",
    [
        {"constants": [["k", packed(np.zeros(10**6), level=9)]]},
        {"constants": [["k", {"array": ["f", [10**9], "C", packed(np.zeros(200))["array"][3]]}]]},
        {"constants": [["k", {"decimal": "1e99999999"}]]},
        {"constants": [["k", {"tuple": {"range": [0, 10**6, 1]}}]]},
        {"code": "_step(0, Q('ints'))", "steps": [{"kind": "poly", "state": STATE}]},
        {
            "code": "_step(0, Q('ints')) + _step(0, Q('ints'))",
            "steps": [{"kind": "min", "state": [["value", 1]]}],
        },
        {"code": "[" + "Q('ints')," * 20_000 + "]"},
        {"code": "Q('ints')" + "+1" * 20_000},
    ],
)
def test_a_small_file_cannot_ask_for_much(change):
    saved = copy.deepcopy(RELEASED["ints"]["design"])
    saved["layout"]["factors"][0][1]["expression"] |= change
    with peak_memory(10**7), pytest.raises((ValueError, KeyError, RecursionError)):
        opened(saved)


def test_a_back_reference_copies_nothing():
    saved = copy.deepcopy(RELEASED["ints"]["design"])
    saved["layout"]["factors"] += [[f"again {at}", {"=": 0}] for at in range(1000)]
    assert len(migrate_design(saved)["factors"]) == 1


@pytest.mark.parametrize(
    "code",
    [
        "open('a')",
        "np.load('a')",
        "Q('x').to_csv('a')",
        "Q('x').__class__",
        "[v for v in 'a']",
        "np",
        "Q(pi)",
    ],
)
def test_code_outside_the_allow_list_is_refused(code):
    saved = copy.deepcopy(RELEASED["ints"]["design"])
    saved["layout"]["factors"][0][1]["expression"]["code"] = code
    with pytest.raises(ModelFileError, match="may not run"):
        opened(saved)
