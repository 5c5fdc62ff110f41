import inspect
import json
import pydoc
from dataclasses import fields

import numpy as np
import pytest

import mmstats
from mmstats.errors import OptionError
from mmstats.options import KEYWORDS, Options

DATA = {"x": [1, 2, 3, 4, 5], "y": [2, 1, 4, 3, 6]}


def test_fit_shows_every_keyword_with_its_default_and_description():
    shown = " ".join(pydoc.render_doc(mmstats.fit, renderer=pydoc.plaintext).split())
    assert list(inspect.signature(mmstats.fit).parameters) == ["formula", "data", "groups", *KEYWORDS]
    assert {each.name for each in fields(Options)} < set(KEYWORDS)
    for name, keyword in KEYWORDS.items():
        assert f"{name}={keyword.default!r}" in shown
        assert f"{name} {keyword.help}" in shown


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match=r"fit\(\) got an unexpected keyword argument 'selcet'"):
        mmstats.fit("y ~ x", DATA, selcet=False)


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, {}),
        ({"select": True, "merge": True, "alpha": None, "keep": None, "control": {}}, {}),
        ({"select": None, "merge": None}, {"select": False, "merge": False}),
        ({"keep": "x", "cov_type": "sandwich"}, {"keep": ["x"], "cov_type": "HC2"}),
        (
            {"clusters": "x", "precision": {"x": np.float32(2)}},
            {"cov_type": "cluster", "precision": {"x": 2}},
        ),
        ({"components": np.int64(1), "gating": ["x"]}, {"components": 1, "gating": "~ x"}),
        ({"control": mmstats.Control(threads=np.int64(2))}, {"control": {"threads": 2}}),
    ],
)
def test_changed_options_survive_json(given, changed):
    options = mmstats.fit("y ~ x", DATA, **given).options
    assert json.loads(json.dumps(options.changed())) == options.changed() == changed
    assert Options.restored(changed) == options


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ([], "given by name"),
        ({"family": "poisson"}, "not 'family'"),
        ({"alpha": "0.1"}, "alpha must lie between 0 and 1"),
        ({"min_log_bayes_factor": 10**400}, "must be a finite number"),
        ({"precision": {"x": -1}}, "The precision of 'x' must be"),
        ({"random_state": 0.5}, "random_state must be a whole number, 0 or more"),
        ({"keep": 3}, "keep takes term names"),
        ({"signs": ["x"]}, "^signs takes a dict from term to 1 or -1"),
        ({"control": {"speed": 1}}, "^control takes .*speed"),
        ({"control": {"restarts": 0}}, "restarts must be a whole number"),
        ({"control": {"progress": []}}, "progress must be one of"),
        ({"components": 2, "gating": 3}, "gating must be a formula"),
        ({"gating": "~ x"}, "Pass components= too"),
        ({"select": "diagonal"}, "also pass shrink=False"),
    ],
)
def test_restored_options_are_checked(changed, message):
    with pytest.raises(OptionError, match=message):
        Options.restored(changed, grouped=True)
