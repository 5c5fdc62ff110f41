from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmstats
from benchmarks.calibration import FORMULA, RESPONSES, quiet_fit, simulate
from benchmarks.merging import KINDS, METHODS, outcomes
from mmstats.models.multilevel.merging import largest_clique


def draw(groups, kinds, rows=100, seed=0):
    return simulate(np.random.default_rng(seed), "linear", [rows] * groups, KINDS[np.arange(groups) % kinds])[
        0
    ]


@pytest.mark.parametrize("merge", METHODS)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.integers(2, 150), min_size=2, max_size=12),
    response=st.sampled_from(list(RESPONSES)),
    spread=st.sampled_from([0, 0.3, 1]),
    alpha=st.sampled_from([0.01, 0.05, 0.3]),
    null=st.sampled_from(["robust", "chi2"]),
)
def test_every_pair_of_models_differs(merge, sizes, response, spread, alpha, null):
    rng, sizes = np.random.default_rng(sizes), [*sizes, 60]
    data = simulate(rng, response, sizes, rng.normal(0, spread, (len(sizes), 4)))[0]
    family = RESPONSES[response][0]
    result = quiet_fit(FORMULA, data, groups="g", family=family, merge=merge, alpha=alpha, null=null)
    assert len(result.comparisons) == result.n_models * (result.n_models - 1) // 2
    assert (result.comparisons.pvalue <= alpha).all()


@pytest.mark.parametrize("merge", ["pairwise", "clique"])
def test_each_step_is_the_thesis_rule_on_refitted_models(merge):
    data = draw(6, 2, 60, seed=3)
    result, parts = quiet_fit(FORMULA, data, groups="g", merge=merge), [(g,) for g in range(6)]
    assert set(result.history.action) == {"merge"}
    assert len(result.history) > 1
    for step in result.history.itertuples():
        current = data.g.map({g: k for k, part in enumerate(parts) for g in part})
        apart = quiet_fit(FORMULA, data, groups=current.to_numpy(), merge=False)
        part_of = {label: parts[k] for k, label in apart.assignment.items()}
        p = {
            frozenset([part_of[c.first], part_of[c.second]]): c.pvalue for c in apart.comparisons.itertuples()
        }
        sizes = [2] if merge == "pairwise" else range(2, len(parts) + 1)
        within = {
            frozenset(some): [p[frozenset(pair)] for pair in combinations(some, 2)]
            for size in sizes
            for some in combinations(parts, size)
        }
        sign = 1 if merge == "pairwise" else -1
        best = max(
            (s for s in within if min(within[s]) > 0.05), key=lambda s: (len(s), sign * sum(within[s]))
        )
        assert (set(step.parts), step.pvalue) == (best, pytest.approx(min(within[best]), abs=0.03))
        parts = [part for part in parts if part not in best] + [tuple(sorted(sum(best, ())))]
    assert sorted(parts) == sorted(
        tuple(part.index) for _, part in result.assignment.groupby(result.assignment)
    )


def test_the_history_of_the_tree_has_its_joins_and_its_tests():
    result = quiet_fit(FORMULA, draw(6, 2, 300), groups="g")
    history = result.history
    assert history.action.tolist() == ["join"] * 5 + ["keep", "split", "keep", "keep", "confirm"]
    assert history.tested[5:].tolist() == ["slopes"] + ["intercepts"] * 4
    assert set(history.parts[7]) == {(0, 2, 4), (1, 3, 5)}
    assert history.pvalue[[7, 6]].tolist() == result.tests.pvalue.tolist()
    # Half of the groups, and half of alpha.
    assert history.pvalue_adjusted[8] == pytest.approx(min(4 * history.pvalue[8], 1))


@pytest.mark.parametrize("kinds", [1, 3])
def test_the_clique_search_ends_on_200_groups(kinds):
    result = quiet_fit("y ~ x2", draw(200, kinds, 30), groups="g", merge="clique")
    assert kinds <= result.n_models < 20
    assert (result.comparisons.pvalue <= 0.05).all()


def test_a_search_that_cannot_end_is_cut_short():
    # Each model differs from one partner alone, which makes 2¹⁰⁰ cliques of 100.
    partner = np.arange(200)[:, None] // 2 == np.arange(200) // 2
    members, complete = largest_clique(np.where(partner, 0.01, 0.5), 0.05)
    assert ([m // 2 for m in members], complete) == (list(range(100)), False)


def test_pairwise_merging_splits_identical_groups_more_often_than_the_tree():
    found = outcomes(10, 1, 12, ("tree", "pairwise"))
    assert found["tree"][0] <= 2 / 12
    assert found["pairwise"][0] >= 0.4


def test_bounds_are_those_of_the_models_size_and_precision():
    data = draw(2, 2, 400)
    result = quiet_fit("y ~ x1", data, groups="g", select=False, shrink=False)
    z = (data.x1 - data.x1.mean()) / data.x1.std()
    lines = [np.polyfit(z[data.g == g], (data.y - data.y.mean())[data.g == g], 1, cov=True) for g in (0, 1)]
    expected = mmstats.model_count_bounds(
        2,
        norm=max(np.linalg.norm(line) for line, _ in lines),
        variance=np.mean([np.diag(cov) for _, cov in lines]),
        alpha=0.05,
    )
    lower, upper = result.bounds()
    assert (lower, upper) == pytest.approx(expected, abs=1)
    assert result.bounds(1e-6)[1] < upper
    assert f"roughly {lower} to {upper} models" in str(result.summary())


def test_k_means_segments_are_fitted_and_found_again_for_new_rows():
    data = draw(2, 1, 300).drop(columns="g")
    side = np.repeat([-1, 1], 300)
    data = data.assign(x1=data.x1 + 8 * side, x2=data.x2 + 8 * side, y=data.y + 2 * side * data.x3)
    result = quiet_fit(FORMULA, data, groups=mmstats.KMeans(2))
    assert sorted(result.params.loc["x3"]) == pytest.approx([-1.8, 2.2], abs=0.2)
    new = data.drop(columns="y").iloc[::-7]
    assert result.predict(new).tolist() == pytest.approx(result.predict()[new.index].tolist())
    assert result.augment(data).groupby(side)[".model"].nunique().tolist() == [1, 1]
