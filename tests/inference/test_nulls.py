import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import mmstats
from benchmarks.calibration import FORMULA, quiet_fit, simulate
from benchmarks.compare import NULLS, Segments, Source, false_splits
from mmstats.engine.copies import gather
from mmstats.errors import OptionError
from mmstats.inference.shuffles import shuffles

FEW = {"permutations": 99}


def draw(response, sizes, shifts=0.0, seed=0):
    return simulate(np.random.default_rng(seed), response, sizes, shifts)[0]


def overall(data, formula=FORMULA, **options):
    return quiet_fit(formula, data, groups="g", merge=False, **options).overall


@pytest.mark.parametrize("sizes", [[9, 14], [30, 12, 50]])
def test_chi2_is_chows_exact_f_for_linear_models(sizes):
    data = draw("linear", sizes)
    f, pvalue, df = (
        smf.ols("y ~ (x1 + x2 + x3) * C(g)", data).fit().compare_f_test(smf.ols(FORMULA, data).fit())
    )
    found = overall(data, null="chi2")
    assert found[["statistic", "df", "pvalue"]].tolist() == pytest.approx([f * df, df, pvalue])


@pytest.mark.parametrize(
    ("response", "family"), [("logistic", sm.families.Binomial), ("counts", sm.families.Poisson)]
)
def test_chi2_is_the_score_test_of_the_interactions(response, family):
    data = draw(response, [150, 90, 200])
    pooled = smf.glm(FORMULA, data, family=family()).fit()
    extra = np.hstack([pooled.model.exog * (data.g == g).to_numpy()[:, None] for g in (1, 2)])
    expected = pooled.score_test(exog_extra=extra)
    found = overall(data, null="chi2", family=family())
    assert [found.statistic, found.pvalue] == pytest.approx(np.hstack([expected[0], expected[1]]), rel=1e-3)


def test_permutations_depend_on_the_seed_and_not_on_the_order_of_rows():
    data = draw("linear", [30, 40], [[0] * 4, [0.3, 0, 0, 0]])
    first = overall(data, null="permutation").pvalue
    assert overall(data.sample(frac=1, random_state=1), null="permutation").pvalue == first
    assert overall(data, null="permutation", random_state=1).pvalue != first
    assert 0.3 < first / overall(data).pvalue < 3
    assert overall(
        data.assign(y=data.y + 5 * data.g), null="permutation", control=FEW
    ).pvalue == pytest.approx(0.01)


def test_a_shuffle_keeps_every_trial_and_the_sizes_of_the_groups():
    cells = pd.DataFrame({"s": [3, 1, 0, 4], "f": [2, 5, 2, 1], "x": [0, 1, 0, 1], "g": [0, 0, 1, 1]})
    rows = quiet_fit("s + f ~ x", cells, groups="g").training.problem.rows
    ((copies, sizes),) = shuffles(gather(rows, rows.apart), np.zeros(2), 5, np.random.default_rng(0))
    (block,) = copies.blocks
    assert sizes.tolist() == np.diff(block.edges).tolist() == [7, 11] * 5
    assert block.sum(block.y).reshape(5, 2).sum(axis=1).tolist() == [8] * 5


def test_permutations_refuse_what_they_cannot_shuffle():
    data = draw("linear", [30, 30])
    with pytest.raises(OptionError, match="whole frequency weights"):
        overall(data, null="permutation", freq_weights=np.full(60, 1.5))
    with pytest.raises(OptionError, match="independent"):
        overall(data, null="permutation", clusters=np.arange(60) // 2)


def test_duplicated_rows_in_clusters_add_no_evidence():
    data = draw("linear", [120, 150], [[0] * 4, [0.5, 0, 0, 0]]).reset_index()
    copied = pd.concat([data] * 5)
    assert overall(copied, clusters="index").pvalue == pytest.approx(overall(data).pvalue, rel=0.35)
    assert overall(copied).pvalue < overall(data).pvalue / 1000


@pytest.mark.parametrize("case", NULLS)
def test_identical_groups_are_seldom_called_different(case):
    assert false_splits(NULLS[case], 20)[0] <= stats.binom.isf(0.01, 20, 0.05) / 20


@pytest.mark.filterwarnings("ignore", category=mmstats.MMStatsWarning)
def test_clusters_leave_real_differences_to_be_seen():
    for case in (Segments((Source(300),) * 2, spanning=True), Segments((Source(400, clusters=20),) * 2)):
        assert case.fit(np.random.default_rng(0), [0, 1]).n_models == 2
