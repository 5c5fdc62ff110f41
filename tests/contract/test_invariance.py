"""Units, reference levels, row order and group names change nothing."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

import mmstats

FORMULA = "y ~ x + I(x**2) + twin1 + twin2 + noise + f * z"
DRAWS = {
    "binomial": lambda rng, eta: rng.binomial(1, expit(eta)),
    "gaussian": lambda rng, eta: rng.normal(eta),
    "poisson": lambda rng, eta: rng.poisson(np.exp(eta / 2)),
}


def simulate(rng, family, n=900):
    data = pd.DataFrame(rng.normal(size=(n, 5)), columns=["x", "z", "twin1", "twin2", "noise"])
    data = data.assign(
        twin2=data.twin1 + 0.4 * data.twin2, f=rng.choice(list("abc"), n), g=rng.integers(0, 6, n)
    )
    eta = data.x * (data.g % 2) + 0.3 * data.twin1 + (data.f == "b") * (0.5 + 0.3 * data.z) - 0.2 * data.x**2
    return data.assign(y=DRAWS[family](rng, eta))


def disguise(rng, data):
    return data.assign(
        x=data.x * 1e4 + 3e4,
        z=data.z * 1e-5 - 2e-5,
        twin2=-7 * data.twin2,
        f=pd.Categorical(data.f, ["c", "a", "b"]),
        g=data.g.map(dict(enumerate("qwerty"))),
    ).iloc[rng.permutation(len(data))]


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from(list(DRAWS)))
def test_one_model(seed, family):
    rng = np.random.default_rng(seed)
    data = simulate(rng, family)
    first, second = (mmstats.fit(FORMULA, frame, family=family) for frame in (data, disguise(rng, data)))
    assert second.predict().sort_index().to_numpy() == pytest.approx(
        first.predict().to_numpy(), rel=1e-6, abs=1e-8
    )
    pd.testing.assert_frame_equal(first.relevance, second.relevance, rtol=1e-5)
    assert second.log_evidence == pytest.approx(first.log_evidence)
    # Lower-order terms are tested where the higher ones are zero, and moving the origin moves that.
    highest = ["I(x ** 2)", "twin1", "twin2", "noise", "f:z"]
    tables = [result.wald_test_terms().table.loc[highest] for result in (first, second)]
    pd.testing.assert_frame_equal(*(table[:-1] for table in tables))
    # The degrees of freedom of a joint test are built from the coefficients' own, so they are only nearly
    # free of the reference level.
    chi2 = [
        result.wald_test(
            np.eye(len(first.params))[["f" in name and ":" in name for name in result.params.index]],
            use_f=False,
        )
        for result in (first, second)
    ]
    assert chi2[0].statistic == pytest.approx(chi2[1].statistic)
    assert tables[0].pvalue["f:z"] == pytest.approx(tables[1].pvalue["f:z"], rel=0.05, abs=0.002)


@settings(derandomize=True, deadline=None, max_examples=18)
@given(
    st.integers(0, 10**6),
    st.sampled_from(list(DRAWS)),
    st.sampled_from(
        [{}, {}, {"merge": False}, {"shrink": False}, {"merge": "pairwise"}, {"merge": "clique"}]
    ),
)
def test_groups(seed, family, options):
    rng = np.random.default_rng(seed)
    data = simulate(rng, family)
    first, second = (
        mmstats.fit(FORMULA, frame, "g", family=family, **options) for frame in (data, disguise(rng, data))
    )
    assert second.assignment[list("qwerty")].tolist() == first.assignment.tolist()
    pd.testing.assert_frame_equal(first.comparisons, second.comparisons, rtol=1e-5)
    pd.testing.assert_series_equal(first.overall, second.overall, rtol=1e-5)
    pd.testing.assert_frame_equal(first.heterogeneity, second.heterogeneity, rtol=1e-4, atol=1e-6)
    intervals = [result.get_prediction().summary_frame().sort_index() for result in (first, second)]
    if options == {"shrink": False}:
        # Under the sandwich, a prediction's degrees of freedom are approximate in the same way.
        ends = [frame[["mean_ci_lower", "mean_ci_upper"]].diff(axis=1).iloc[:, 1] for frame in intervals]
        pd.testing.assert_series_equal(*ends, rtol=0.25)
        intervals = [frame[["mean", "mean_se"]] for frame in intervals]
    pd.testing.assert_frame_equal(*intervals, rtol=1e-5, atol=1e-7)


@pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")
def test_curves_whose_heavy_values_coincide_do_not_depend_on_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    u, v = rng.integers(1, 40, (2, 600)) * (rng.random(600) < 0.7)
    data = pd.DataFrame({"u": u, "v": v, "y": rng.normal(np.sin(u / 5) + np.sin(v / 4), 0.3)})
    first, *others = (
        mmstats.fit("y ~ s(u) + s(v)", data.sample(frac=1, random_state=seed)).predict(data)
        for seed in range(4)
    )
    np.testing.assert_allclose(others, [first] * 3, atol=1e-7)
