"""Which results hold the training rows, and for how long."""

import gc
import json
import pickle
import weakref

import pytest

import mmstats
from mmstats.errors import UnavailableError
from tests.hard_cases import KINDS, fit, make_frame

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_gc")
@pytest.mark.parametrize("kind", ["single", "multilevel", "mixture"])
@pytest.mark.parametrize("summarised", [False, True])
def test_reference_counting_alone_frees_a_result_and_its_rows(kind, summarised):
    result = mmstats.fit("y ~ x + a", make_frame(), **KINDS[kind])
    if summarised:
        result.summary()
    parts = (result, result.record, result.training.sample, result.training.problem.rows)
    references = list(map(weakref.ref, parts))
    del result, parts
    assert [reference() for reference in references] == [None] * 4


def test_an_unpruned_fit_is_evaluated_with_its_own_coefficients(tmp_path):
    frame, new = make_frame(), make_frame(seed=1)
    unpruned = fit("event ~ x + a + t", frame, "single").unpruned
    plain = fit("event ~ x + a + t", frame, "single", select=False)
    unpruned.save(tmp_path / "model.json")
    for result in (unpruned, mmstats.load(tmp_path / "model.json")):
        assert str(result.evaluate(new).summary()) == str(plain.evaluate(new).summary())


@pytest.mark.parametrize("kind", ["multilevel", "mixture"])
def test_the_file_of_one_model_lacks_the_tables_of_the_whole_fit(kind, tmp_path):
    fit("y ~ x + a", make_frame(), kind).models["M1"].save(tmp_path / "model.json")
    assert "development" not in json.loads((tmp_path / "model.json").read_text())["inference"]


def test_a_component_holds_no_rows():
    frame = make_frame()
    result = mmstats.fit("y ~ x", frame, **KINDS["mixture"])
    response = frame.y.to_numpy().tobytes()
    assert response in pickle.dumps(result)
    assert response not in pickle.dumps(result.models["M1"])
    with pytest.raises(UnavailableError, match="The null model needs a model's own rows"):
        _ = result.models["M1"].null


def test_a_mixtures_relativities_have_the_totals_of_all_the_rows():
    frame = make_frame()
    table = fit("claims ~ x + a", frame, "mixture", family="poisson").relativities()
    assert table[table.term == "a"].groupby("model").rows.sum().tolist() == [len(frame)] * 2
