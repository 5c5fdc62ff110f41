import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import mmstats
from benchmarks.calibration import FORMULA, quiet_fit, simulate
from benchmarks.compare import NULLS, Segments, Source, false_splits
from mmstats.errors import OptionError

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
@pytest.mark.parametrize("spread", [0, 0.4])
def test_the_statistics_are_close_to_the_likelihood_ratios(response, family, spread):
    data = draw(response, [300, 200, 400], np.random.default_rng(1).normal(0, spread, (3, 4)))
    one, intercepts, slopes = (
        smf.glm(formula, data, family=family()).fit().deviance
        for formula in (FORMULA, f"{FORMULA} + C(g)", "y ~ (x1 + x2 + x3) * C(g)")
    )
    result = quiet_fit(FORMULA, data, "g", null="chi2", family=family())
    found = [*result.tests.statistic, result.overall.statistic]
    assert found == pytest.approx(
        [one - intercepts, intercepts - slopes, one - slopes], rel=0.2 if spread else 0.05, abs=0.1
    )


def test_under_chi2_the_two_tests_are_those_of_the_analysis_of_covariance():
    data = draw("linear", [30, 12, 50, 25]).assign(w=lambda frame: frame.g**2)
    fits = [smf.ols(f"y ~ {terms}", data).fit() for terms in ("x1 + w", "x1 + C(g)", "x1 * C(g)")]
    tests = quiet_fit("y ~ x1 + w", data, "g", null="chi2").tests
    for found, small, large in zip(tests.itertuples(), fits, fits[1:], strict=False):
        f, pvalue, df = large.compare_f_test(small)
        assert (found.statistic, found.df, found.df_resid, found.pvalue) == pytest.approx(
            (f * df, df, large.df_resid, pvalue)
        )


def test_permutations_depend_on_the_seed_and_not_on_the_order_of_rows():
    data = draw("linear", [30, 40], [[0] * 4, [0.3, 0, 0, 0]])
    first = overall(data, null="permutation").pvalue
    assert overall(data.sample(frac=1, random_state=1), null="permutation").pvalue == first
    assert overall(data, null="permutation", random_state=1).pvalue != first
    assert 0.3 < first / overall(data).pvalue < 3
    assert overall(
        data.assign(y=data.y + 5 * data.g), null="permutation", control=FEW
    ).pvalue == pytest.approx(0.01)


def test_shuffled_trials_give_fishers_exact_test():
    cells = pd.DataFrame({"s": [9, 3], "f": [4, 10], "g": [0, 1]})
    assert overall(cells, "s + f ~ 1", null="permutation").pvalue == pytest.approx(
        stats.fisher_exact(cells[["s", "f"]]).pvalue, rel=0.4
    )


def test_shuffling_tests_slopes_beside_intercepts_that_differ():
    def slopes(seed, shift):
        data = draw("linear", [25, 25], [[0] * 4, [5, shift, 0, 0]], seed)
        return quiet_fit(FORMULA, data, "g", null="permutation", merge=False, control=FEW).tests.pvalue[
            "slopes"
        ]

    assert 0.35 < np.mean([slopes(seed, 0) for seed in range(20)]) < 0.7
    assert slopes(0, 2) < 0.05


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
