"""A quick, seeded version of benchmarks/thesis.py, on the bundled data."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mmstats

pytest.importorskip("sklearn")
from benchmarks import thesis


@pytest.fixture(scope="module")
def credit():
    return mmstats.datasets.load("german_credit").select_dtypes("number").rename(columns={"bad": "y"})


def test_merging_ten_segments_gives_fewer_models_and_a_better_auc(credit, tmp_path, capsys):
    sets, raw = {"credit": credit}, tmp_path / "scores.csv"
    thesis.run(sets, ["k-means 10"], 1, raw)
    scores = thesis.run(sets, ["k-means 10"], 2, raw)
    assert (scores["method"].value_counts() == 2).all()
    auc, models = (scores.groupby("method")[name].mean() for name in ("auc", "models"))
    assert models["original"] == models["maximum likelihood"] == 10
    assert models[["thesis", "default"]].max() < 5
    assert auc["default"] > auc[["original", "maximum likelihood"]].max()

    thesis.print_study(scores, "k-means")
    thesis.print_separate(scores)
    printed = capsys.readouterr().out
    assert f"| credit | 10 | 2 | {auc['pooled']:.3f} | {auc['original']:.3f} (10.0) |" in printed
    assert f"| mean | {auc['default'] - auc['original']:+.4f} |" in printed


def test_a_surplus_component_is_merged(credit):
    models = thesis.score_split(credit[["y", "duration_months", "age"]], "mixture 2", 0)
    assert models.set_index("method")["models"].to_dict() == {
        "pooled": 1,
        "original": 2,
        "thesis": 1,
        "default": 1,
    }


def test_the_t_statistics():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 50))
    plain, corrected = thesis.paired_t(pd.Series(ours - theirs))
    assert plain == pytest.approx(stats.ttest_rel(ours, theirs).statistic)
    assert corrected == pytest.approx(plain / np.sqrt(1 + 50 * 300 / 700))
    assert np.isnan(thesis.paired_t(pd.Series([0.0, 0.0]))).all()


@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_the_limit_on_parameters_admits_200_components_of_24_features():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(150, 30))).add_prefix("x").assign(y=rng.integers(2, size=150))
    options = {
        "components": 200,
        "concentration": 1e-6,
        "control": mmstats.Control(restarts=1, permutations=1),
    }
    assert mmstats.fit("y ~ .", data.iloc[:, 6:], **options).n_models == 1
    with pytest.raises(mmstats.MMStatsError, match="6,400 parameters, and the most is 6,000"):
        mmstats.fit("y ~ .", data, **options)
