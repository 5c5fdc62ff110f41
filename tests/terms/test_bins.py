"""bins(): the best merging, and the table that describes it."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from statsmodels.genmod import families

import mmstats
from mmstats.data.histogram import Histogram
from mmstats.errors import FormulaError
from mmstats.selection.cuts import best_bins

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")


def simulate(rows=8000, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "age": rng.uniform(18, 78, rows),
            "job": rng.choice(list("abcdef"), rows),
            "noise": rng.normal(size=rows),
        }
    )
    eta = -1 + 1.2 * (data.age >= 30) - 0.9 * (data.age >= 60) + data.job.isin(["b", "e"])
    time = rng.uniform(0.5, 2, rows)
    return data.assign(
        bad=rng.binomial(1, expit(eta)),
        y=rng.normal(eta),
        time=time,
        claims=rng.poisson(time * np.exp(eta)),
        cost=rng.gamma(2, np.exp(eta)),
    )


DATA = simulate()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(1, 7), st.sampled_from([-1, 0, 1]), st.sampled_from([0, 0.3]))
def test_the_merging_is_the_best_of_all(seed, size, direction, least):
    rng = np.random.default_rng(seed)
    information, target, shares = (
        rng.uniform(0.5, 3, size),
        rng.normal(0, 4, size),
        rng.dirichlet(np.ones(size)),
    )

    def merit(bins):
        weight, total, share = (np.bincount(bins, values) for values in (information, target, shares))
        allowed = share.min() >= least and (direction * np.diff(total / (weight + 0.5)) >= 0).all()
        return (total**2 / (weight + 0.5)).sum() - 3 * bins.max() if allowed else -np.inf

    bins, found = best_bins(information, target, shares, least, 3, 0.5, direction)
    best = max(merit(np.cumsum([0, *cuts])) for cuts in product([0, 1], repeat=size - 1))
    assert found == pytest.approx(best) == merit(bins)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.sampled_from([1e-6, 1, 1e7]), st.sampled_from([0, 0.6]))
def test_fine_cuts_are_round_and_leave_no_bin_empty(seed, unit, zeros):
    rng = np.random.default_rng(seed)
    x = unit * rng.lognormal(size=2000) * (rng.random(2000) >= zeros)
    cuts = Histogram.of(x, np.ones(2000)).cuts(32)
    sizes = np.bincount(np.searchsorted(cuts, x, side="right"), minlength=len(cuts) + 1)
    assert 24 <= len(cuts) <= 34 and sizes.min() > 0 and sizes[1:].max() < 2000 / 12
    assert all(cut == float(f"{cut:.3g}") for cut in cuts)
    assert not zeros or sizes[0] == (x == 0).sum()


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("bad", {}),
        ("y", {}),
        ("claims", {"family": "poisson", "exposure": "time"}),
        ("cost", {"family": "gamma"}),
    ],
)
def test_the_true_bins_are_found_in_every_family(response, options):
    result = mmstats.fit(
        f"{response} ~ bins(age, min_share=0.1) + bins(job, min_share=0.2) + bins(noise, min_share=0.1)",
        DATA,
        **options,
    )
    assert result.bins.bin.tolist() == ["< 30", "[30, 60)", ">= 60", "a, c, d, f", "b, e", "any value"]
    assert result.relevance.kept.tolist() == [True, True, True, False]


def test_the_table_has_each_bins_totals_and_evidence():
    table = mmstats.fit("bad ~ bins(age, cuts=[30, 60])", DATA).bins
    totals = DATA.groupby(np.digitize(DATA.age, [30, 60])).bad.agg(["size", "sum", "mean"])
    np.testing.assert_allclose(table[["rows", "events", "rate"]], totals)
    good, bad = (totals["size"] - totals["sum"]) / (1 - DATA.bad).sum(), totals["sum"] / DATA.bad.sum()
    np.testing.assert_allclose(
        table[["woe", "iv"]].T, [np.log(good / bad), (good - bad) * np.log(good / bad)]
    )
    np.testing.assert_allclose(np.diff(table.effect), -np.diff(table.woe), atol=0.01)


def test_a_rate_is_for_each_unit_of_exposure():
    table = mmstats.fit("claims ~ bins(age, cuts=[30])", DATA, family="poisson", exposure="time").bins
    totals = DATA.groupby(DATA.age >= 30)[["claims", "time"]].sum()
    np.testing.assert_allclose(
        table[["events", "exposure", "rate"]], totals.assign(rate=totals.claims / totals.time)
    )


def test_own_cuts_are_a_plain_factor():
    result = mmstats.fit("bad ~ bins(age, cuts=[25, 30, 45])", DATA, select=False)
    plain = smf.glm("bad ~ C(np.digitize(age, [25, 30, 45]))", DATA, family=families.Binomial()).fit()
    np.testing.assert_allclose([result.params, result.pvalues], [plain.params, plain.pvalues], rtol=1e-4)


def test_chosen_bins_have_no_p_values_of_their_own():
    result = mmstats.fit("bad ~ bins(age) + noise", DATA)
    assert result.pvalues.isna().tolist() == ["bins" in name for name in result.params.index]


def test_a_term_is_binned_given_the_others():
    data = DATA.assign(proxy=DATA.age + np.random.default_rng(1).normal(0, 5, len(DATA)))
    assert len(mmstats.fit("y ~ bins(proxy)", data).bins) > 3
    for terms in ("bins(proxy) + bins(age)", "bins(age) + bins(proxy)"):
        assert mmstats.fit(f"y ~ {terms} + job", data).bins.query("term == 'bins(proxy)'").bin.tolist() == [
            "any value"
        ]


@pytest.mark.parametrize(("monotone", "sign"), [("up", 1), ("down", -1), ("auto", 1)])
def test_monotone_bins(monotone, sign):
    effects = mmstats.fit(f"bad ~ bins(age, monotone='{monotone}') + job", DATA).bins.effect
    assert len(effects) > 1 and (sign * np.diff(effects) >= 0).all()


def test_an_ordered_factor_merges_only_neighbours():
    data = DATA.assign(job=pd.Categorical(DATA.job, list("becadf"), ordered=True))
    assert mmstats.fit("y ~ bins(job)", data).bins.bin.tolist() == ["b, e", "c to f"]
    data = DATA.assign(job=pd.Categorical(DATA.job, ordered=True))
    assert mmstats.fit("y ~ bins(job)", data).bins.bin.tolist() == ["a", "b", "c, d", "e", "f"]


def test_special_and_missing_values_stay_apart():
    data = DATA.assign(age=DATA.age.mask(DATA.index % 200 == 0).mask(DATA.index % 200 == 1, -999))
    result = mmstats.fit("y ~ bins(age, special=[-999], min_share=0.25)", data)
    assert result.nobs == len(data) and result.predict(data).notna().all()
    assert result.bins.bin.tolist()[-2:] == ["= -999", "missing"]
    assert result.bins.rows.tolist()[-2:] == [40, 40] and result.bins.rows[:-2].min() >= 2000


def test_weights_count_as_rows():
    data = DATA[:2000].assign(w=1 + DATA.index[:2000] % 3)
    found = mmstats.fit("bad ~ bins(age) + bins(job)", data, freq_weights="w").bins
    expected = mmstats.fit("bad ~ bins(age) + bins(job)", data.loc[data.index.repeat(data.w)]).bins
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("bins(age, 5)", "not their number"),
        ("bins(age, monotone=True)", "monotone must be"),
        ("bins(age, min_share=5)", "share of the rows"),
        ("bins(job, monotone='up')", "ordered Categorical"),
        ("bins(age, cuts=age)", "Write them out"),
        ("log(bins(age))", "outermost"),
        ("s(age, k=5)", r"Write s\(data, knots\)"),
        ("s(poly(age, 2))", "one column"),
    ],
)
def test_mistakes_are_named(term, message):
    with pytest.raises(FormulaError, match=message):
        mmstats.fit(f"y ~ {term}", DATA)


def test_a_bin_that_gives_the_response_away_is_named():
    data = DATA.assign(age=DATA.age.mask((DATA.bad == 1) & (DATA.noise > 1)), leak=DATA.bad + DATA.noise / 20)
    assert mmstats.fit("bad ~ bins(age)", data).warnings == [
        "There are only events where bins(age) is missing."
    ]
    assert "almost perfectly" in mmstats.fit("bad ~ s(leak)", data).warnings[0]


def test_a_response_in_large_units():
    found, expected = (mmstats.fit(f"{left} ~ bins(age)", DATA).bins for left in ("I(1e5 + 1e3 * y)", "y"))
    np.testing.assert_allclose(found.effect, 1e3 * expected.effect, rtol=1e-6)


def test_an_own_bin_without_rows_joins_its_neighbour():
    result = mmstats.fit("bad ~ bins(age, cuts=[10, 30, 90, 100], monotone='up')", DATA)
    assert result.bins.bin.tolist() == ["< 30", ">= 30"]


def test_a_column_without_values_is_left_out():
    result = mmstats.fit("y ~ bins(age) + bins(none)", DATA.assign(none=np.nan))
    assert result.relevance.status["bins(none)"] == "aliased" and result.predict({"age": [40]}).notna().all()


def test_a_sign_may_name_ordered_bins_whose_levels_are_all_special(frame):
    data = frame.assign(b=pd.Categorical(frame.b, ordered=True))
    formula = "y ~ bins(b, special=['u', 'v']) + x"
    signed, free = (mmstats.fit(formula, data, select=False, signs=signs) for signs in ({"b": 1}, None))
    assert signed.params.equals(free.params)
