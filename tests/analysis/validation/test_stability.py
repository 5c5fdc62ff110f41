"""stability(), and the subsamples behind it."""

import pickle

import numpy as np
import pandas as pd
import pytest

import mmstats
from mmstats.analysis.validation.splits import Subsampler
from mmstats.errors import DataError, OptionError, UnavailableError


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((400, 4)), columns=["x", "a", "b", "c"])
    frame["g"] = np.tile(list("pqrs"), 100)
    noise = rng.standard_normal(400)
    return frame.assign(
        y=frame["x"] + noise, split=np.where(frame["g"] < "r", 2, -2) * frame["x"] + noise / 2
    )


def test_one_model(data):
    result = mmstats.fit("y ~ x + a + b + c", data)
    found = pickle.loads(pickle.dumps(mmstats.stability(result, 60)))
    assert found.frequency["x"] == 1 and found.frequency[["a", "b", "c"]].max() < 0.9
    assert found.weights.loc["x", "sd"] == pytest.approx(result.bse["x"], rel=0.25)
    assert found.weights.loc["x", "5%"] < result.params["x"] < found.weights.loc["x", "95%"]
    assert found.terms.loc["x", "precision_50%"] == pytest.approx(result.params["x"] ** -2, rel=0.1)
    assert np.isinf(found.terms["precision_95%"]).any() and not found.terms.isna().any(axis=None)
    assert "60 subsamples" in str(found)
    with pytest.raises(UnavailableError, match="multilevel"):
        _ = found.together


def test_groups_of_two_kinds(data):
    found = mmstats.stability(mmstats.fit("split ~ x + a", data, "g"), 15)
    np.testing.assert_allclose(
        found.together.loc[list("pqrs"), list("pqrs")], np.kron(np.eye(2), np.ones((2, 2))), atol=0.2
    )
    np.testing.assert_allclose(found.weights.xs("x", level="column")["50%"], [2, 2, -2, -2], atol=0.15)
    assert found.n_models.idxmax() == 2 and "Least settled pairs" in str(found)


def test_k_means_segments_and_components_are_recognised_in_each_repeat(data):
    apart = data.assign(a=data["a"] / 5 + 3 * (data["g"] < "r"))
    by_k_means = mmstats.fit("split ~ x + a", apart, mmstats.KMeans(2))
    for result in (by_k_means, mmstats.fit("split ~ x", data, components=2)):
        slopes = mmstats.stability(result, 4).weights.xs("x", level="column")
        assert slopes["sd"].max() < 0.2 and (slopes["50%"] - slopes["estimate"]).abs().max() < 0.2
        np.testing.assert_allclose(sorted(slopes["50%"]), [-2, 2], atol=0.2)


def test_the_answer_depends_on_the_seed_alone(data, capsys):
    def halve(values):
        return values / 2

    result = mmstats.fit("split ~ halve(x)", data, data["g"].to_numpy(), offset=data["a"].to_numpy())
    alone = mmstats.stability(result, 4, progress=True).weight_draws
    assert "Resampling" in capsys.readouterr().err
    pd.testing.assert_frame_equal(
        alone, mmstats.stability(result, 4, n_jobs=2).weight_draws, check_exact=True
    )
    assert not alone.equals(mmstats.stability(result, 4, random_state=1).weight_draws)


def test_clusters_stay_whole_so_repeated_rows_add_no_certainty(data):
    repeated = data.iloc[np.repeat(np.arange(60), 9)].assign(id=np.repeat(np.arange(60), 9))
    result = mmstats.fit("y ~ x", repeated, clusters="id")
    assert mmstats.stability(result, 40).weights.loc["x", "sd"] == pytest.approx(result.bse["x"], rel=0.35)


def test_frequency_weights_count_as_rows(data):
    result = mmstats.fit("y ~ x", data[:60], freq_weights=np.full(60, 9))
    assert mmstats.stability(result, 40).weights.loc["x", "sd"] == pytest.approx(result.bse["x"], rel=0.35)


@pytest.mark.parametrize("rare", ["a", "z"])
def test_a_level_that_a_subsample_lacks_has_no_weight_there(data, rare):
    frame = data.assign(g=[rare, *data["g"][1:]], y=data["y"] + 5 * (data["g"] == "q"))
    draws = mmstats.stability(mmstats.fit("y ~ x + g", frame), 10).weight_draws
    assert 0 < draws["g[T.z]" if rare == "z" else "g[T.q]"].isna().sum() < 10 and draws["x"].notna().all()


def test_every_group_gives_its_share():
    groups, rng = np.repeat([0, 1, 2], [1, 10, 100]), np.random.default_rng(0)
    rows, _ = Subsampler.of(111, 0.3, groups, None, None).draw(rng)
    assert np.bincount(groups[rows]).tolist() == [1, 3, 30] and len(set(rows)) == 34


@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_groups_that_are_single_clusters_are_drawn_whole(data):
    found = mmstats.stability(mmstats.fit("y ~ x", data, "g", clusters="g"), 4)
    assert ((found.assignment_draws >= 0).sum(axis=1) == 2).all()
    assert found.weight_draws.isna().sum(axis=1).eq(4).all()


@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_refusals(data):
    result = mmstats.fit("y ~ x", data)
    for name, value in (
        ("resamples", 1),
        ("fraction", 1),
        ("quantiles", [2]),
        ("random_state", -1),
        ("n_jobs", 0),
    ):
        with pytest.raises(OptionError, match=name):
            mmstats.stability(result, **{name: value})
    with pytest.raises(DataError, match="3 of 3 subsamples could not be fitted"):
        mmstats.stability(mmstats.fit("y ~ x + a + b + c", data[:7], select=False), 3)
    result.remove_data()
    with pytest.raises(UnavailableError, match="training rows"):
        mmstats.stability(result)
