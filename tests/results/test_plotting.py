import io
import sys
from itertools import pairwise

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats
from sklearn.metrics import roc_auc_score

import mmstats
from mmstats.errors import OptionError, UnavailableError

AWKWARD = ["_first", r"$\frac{$", "a $5 to $9", "last"]


def make(names, rows=150, seed=0):
    rng = np.random.default_rng(seed)
    code = np.repeat(np.arange(len(names)), rows)
    x, noise = rng.normal(size=(2, len(code))) * [[3], [1]]
    y = rng.random(len(code)) < 1 / (1 + np.exp(np.where(code % 2, 0.6, -0.6) * x - 0.5))
    return pd.DataFrame({"y": y * 1, "x": x, "$z^$": noise, "g": np.array(names)[code]})


@pytest.fixture(scope="module")
def frame():
    return make(AWKWARD)


@pytest.fixture(scope="module")
def result(frame):
    return mmstats.fit("y ~ x + `$z^$`", frame, groups="g")


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = np.where(np.arange(200) < 120, 3 + 2 * x, -3 - x) + rng.normal(0, 0.3, 200)
    return mmstats.fit("y ~ x", {"x": x, "y": y}, components=2)


def draw(subject, kind=None, **options):
    return subject.plot(kind, ax=Figure(), **options)


def row_names(ax):
    return [label.get_text().replace(r"\$", "$") for label in ax.get_yticklabels()]


def texts(ax):
    return [text.get_text() for text in ax.texts]


@pytest.mark.parametrize("kind", mmstats.MultilevelResult.plot_kinds)
def test_every_kind_renders_with_names_that_look_like_mathematics(result, kind):
    ax = draw(result, kind, **({"between": "groups"} if kind == "heatmap" else {}))
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    assert ax.get_title(loc="left").split("\n")[0] in svg.getvalue()
    if kind in ("tree", "heatmap"):
        assert all(name in svg.getvalue() for name in AWKWARD)


def test_tree_shows_each_group_with_its_model_and_each_test(result):
    ax = draw(result)
    assert sorted(row_names(ax)) == sorted(f"{group}  {model}" for group, model in result.assignment.items())
    tested = result.history.query("action == 'split' or (action == 'keep' and tested == 'intercepts')")
    assert sorted(map(float, texts(ax))) == pytest.approx(sorted(tested["pvalue_adjusted"]), rel=0.01, abs=0)
    (cut,) = ax.get_xticks()
    assert all((text.xy[0] > cut) == (float(text.get_text()) <= 0.05) for text in ax.texts)


def test_tree_claims_no_merges_that_did_not_happen():
    credit = mmstats.datasets.load("german_credit")
    result = mmstats.fit("bad ~ duration_months + age", credit, groups="checking_status")
    assert set(result.history["action"]) == {"join", "split", "keep", "confirm"}
    assert draw(result).get_title("left").endswith("are below 0.05")


def test_pairwise_merges_make_a_tree_too(frame):
    merged = mmstats.fit("y ~ x", frame, groups="g", merge="pairwise")
    assert sorted(map(float, texts(draw(merged)))) == pytest.approx(
        sorted(merged.history["pvalue"]), rel=0.01
    )


def test_sixty_names_do_not_overlap_and_hundreds_are_folded():
    ax = draw(mmstats.fit("y ~ x", make([f"school {i}" for i in range(60)], 60), groups="g"))
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 60
    assert not any(box.overlaps(below) for box, below in pairwise(boxes))
    many = draw(mmstats.fit("y ~ x", make(range(200), 60), groups="g"))
    sizes = [int(name.split()[0]) if "groups" in name else 1 for name in row_names(many)]
    assert sum(sizes) == 200
    assert len(sizes) < 20


def test_heat_map_holds_the_comparisons(result):
    (pair,) = result.comparisons.itertuples()
    for value, log in (("pvalue_adjusted", pair.log_pvalue_adjusted), ("s_score", -pair.statistic / 2)):
        cells = draw(result, "heatmap", value=value).images[0].get_array()
        assert cells[0, 1] == cells[1, 0] == pytest.approx(log / np.log(10))


def test_heat_map_of_groups_matches_a_fit_without_merging(result, frame):
    apart = mmstats.fit("y ~ x + `$z^$`", frame, groups="g", merge=False)
    group_of = dict(zip(apart.assignment, apart.assignment.index, strict=True))
    ax = draw(result, "heatmap", between="groups")
    cells = pd.DataFrame(ax.images[0].get_array(), row_names(ax), row_names(ax))
    for pair in apart.comparisons.itertuples():
        found = cells.loc[group_of[pair.first], group_of[pair.second]]
        assert found == pytest.approx(pair.log_pvalue_adjusted / np.log(10), rel=1e-3)


def test_null_is_that_of_the_p_value_and_marks_the_score():
    same = mmstats.fit("y ~ x", make(["a"], 400).assign(g=np.arange(400) % 4), groups="g")
    density, observed = draw(same, "null").lines
    test = same.tests.loc[same.tests.pvalue.idxmin()]
    null = stats.f(3, test.df_resid, scale=3) if test.df_resid < np.inf else stats.chi2(3)
    assert density.get_ydata() == pytest.approx(null.pdf(density.get_xdata()))
    assert observed.get_xdata()[0] == test.statistic


def test_coefficients_are_per_standard_deviation_unless_one_is_asked_for(result, frame):
    wanted = result.tidy().query("term == 'x'")
    ax = draw(result, "coefficients")
    assert "Intercept" not in row_names(ax)
    scaled = wanted[["conf_low", "conf_high"]].iloc[0].to_numpy() * frame["x"].std(ddof=0)
    assert ax.collections[0].get_segments()[0][:, 0] == pytest.approx(scaled)
    alone = draw(result, "coefficients", terms="x")
    assert alone.lines[1].get_xdata() == pytest.approx(sorted(wanted["unpruned"]))


def test_relevance_bars_are_the_log_bayes_factors(frame):
    single = mmstats.fit("y ~ x + `$z^$`", frame.query("g == 'last'"))
    factors = single.relevance["log_bayes_factor"].drop("Intercept").sort_values(ascending=False)
    assert [bar.get_width() for bar in draw(single, "relevance").patches] == pytest.approx(factors.tolist())


def test_roc_of_new_rows_has_the_auc_of_scikit_learn(result):
    new = make(AWKWARD, seed=1)
    new.loc[0, "x"] = np.nan
    auc = roc_auc_score(new["y"][1:], result.predict(new)[1:])
    assert f"AUC {auc:.3f}" in draw(result, "roc", data=new).get_legend().get_texts()[0].get_text()


def test_residuals_are_pearson_residuals(frame):
    single = mmstats.fit("y ~ x", frame.assign(n=1 + frame.index % 3), freq_weights="n", select=False)
    assert draw(single, "residuals").lines[0].get_ydata() == pytest.approx(single.resid_pearson.to_numpy())


def test_mixture_plots(mixture):
    first = draw(mixture).patches[0].get_data().values
    assert np.sort(first) == pytest.approx(np.sort(mixture.responsibilities["M1"]))
    ax = draw(mixture, "convergence")
    assert min(line.get_ydata()[-1] for line in ax.lines) == pytest.approx(0, abs=1e-6)
    assert len(draw(mixture, "coefficients").lines[1].get_xdata()) == 2


def test_a_loaded_result_plots_what_needs_no_rows(result, frame, tmp_path):
    result.save(tmp_path / "model.json")
    loaded = mmstats.load(tmp_path / "model.json")
    assert texts(draw(loaded)) == texts(draw(result))
    assert draw(loaded, "lift", data=frame).lines[0].get_ydata()[-1] == pytest.approx(1)
    with pytest.raises(UnavailableError, match="training rows"):
        draw(loaded, "lift")


def test_the_callers_axes_are_used_and_not_resized(result):
    ax = Figure(figsize=(3, 2)).add_subplot()
    assert result.plot("roc", ax=ax) is ax
    assert ax.figure.get_size_inches().tolist() == [3, 2]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("pie", {}, "no plot 'pie'. Choose from 'tree'"),
        ("tree", {"colour": "red"}, "no option 'colour'"),
        ("heatmap", {"value": "p"}, "value must be one of"),
        ("coefficients", {"terms": "w"}, "terms must name some of"),
        ("calibration", {"bins": 0}, "bins must be"),
    ],
)
def test_bad_options(result, kind, options, message):
    with pytest.raises(OptionError, match=message):
        draw(result, kind, **options)


def test_plots_that_a_result_does_not_have(frame):
    with pytest.raises(UnavailableError, match="binomial"):
        draw(mmstats.fit("x ~ y", frame, select=False), "roc")
    with pytest.raises(UnavailableError, match="never negative"):
        draw(mmstats.fit("x ~ y", frame, select=False), "lift")
    with pytest.raises(UnavailableError, match="no tree"):
        draw(mmstats.fit("y ~ x", frame, groups="g", merge=False), "tree")


def test_a_missing_matplotlib_is_named(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(UnavailableError, match=r"need matplotlib.*pip install matplotlib"):
        result.plot()
