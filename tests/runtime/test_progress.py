import pickle
import threading

import numpy as np
import pytest

import mmstats
from mmstats.engine.blocks import make_blocks
from mmstats.engine.rows import MemoryRows


@pytest.mark.parametrize(
    ("groups", "title"),
    [
        (None, "Fitting"),
        ("checking_status", "Comparing groups"),
        (mmstats.Search(["housing", "purpose"]), "Searching:   0%|          | 0/2"),
    ],
)
def test_a_bar_shows_when_asked_for_and_leaves_nothing_behind(capsys, groups, title):
    credit = mmstats.datasets.load("german_credit")
    mmstats.fit("bad ~ age", credit, groups)
    assert capsys.readouterr().err == ""
    result = mmstats.fit("bad ~ age", credit, groups, control=mmstats.Control(progress=True))
    assert title in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(result)).llf == result.llf


def test_an_interrupted_pass_leaves_no_thread_running():
    def interrupt(block):
        raise KeyboardInterrupt

    rows = MemoryRows(make_blocks(np.ones((300_000, 1)), np.zeros(300_000)), 1, threads=2)
    before = set(threading.enumerate())
    assert rows.threads == 2
    with pytest.raises(KeyboardInterrupt):
        rows.total(interrupt, rows.together)
    assert set(threading.enumerate()) <= before
