import numpy as np
import pytest
import statsmodels.api as sm

from mmstats import MMStatsError
from mmstats.families import make_family, resolve_family
from mmstats.results.adapter import statsmodels_family

SPECS = [
    "binomial",
    "probit",
    "cloglog",
    "binomial(loglog)",
    "binomial(cauchy)",
    "gaussian",
    "gaussian(log)",
    "poisson",
    "poisson(sqrt)",
    "gamma",
    "gamma(inverse)",
    "negative_binomial",
    "tweedie",
    "inverse_gaussian",
]


@pytest.mark.parametrize("spec", SPECS)
def test_terms_are_the_derivatives_of_statsmodels_likelihood(spec):
    family = resolve_family(spec)
    reference = statsmodels_family(family)
    eta = np.linspace(0.2, 1.5, 6)
    y = np.array([0, 1, 1, 0, 1, 0.0]) if family.has_trials else np.array([1, 3, 2, 1, 5, 2.0])

    def loss(at):
        return reference.resid_dev(y, reference.link.inverse(at)) ** 2 / 2

    terms, step = family.row_terms(eta, y), 1e-4
    assert terms.loss - family.row_terms(eta + 0.3, y).loss == pytest.approx(loss(eta) - loss(eta + 0.3))
    assert terms.score == pytest.approx(
        (loss(eta - step) - loss(eta + step)) / (2 * step), rel=1e-5, abs=1e-7
    )
    assert terms.weight == pytest.approx(reference.weights(reference.link.inverse(eta)))
    curvature = (loss(eta + step) - 2 * loss(eta) + loss(eta - step)) / step**2
    assert family.observed_weight(eta, y) == pytest.approx(curvature, rel=1e-4, abs=1e-5)


@pytest.mark.parametrize(
    "spec", ["binomial", "probit", "cloglog", "poisson", "gamma", "negative_binomial", "tweedie"]
)
@pytest.mark.parametrize("y", [0.0, 1.0])
def test_terms_stay_finite_at_extreme_predictors(spec, y):
    terms = resolve_family(spec).row_terms(np.array([-800, -40, 40, 800.0]), np.full(4, y))
    assert np.isfinite(terms).all()
    assert (terms.weight >= 0).all()


def test_the_logistic_tail_keeps_its_digits():
    terms = resolve_family("binomial").row_terms(np.array([40, 800.0]), np.array([1, 0.0]))
    assert terms.loss == pytest.approx([np.exp(-40), 800], rel=1e-12, abs=0)
    assert terms.weight[0] == pytest.approx(np.exp(-40), rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("Gamma", make_family("gamma", "log")),
        ("binomial(link='probit')", make_family("binomial", "probit")),
        ("Negative Binomial", make_family("negative_binomial", "log")),
        (sm.families.Binomial(sm.families.links.CLogLog()), make_family("binomial", "cloglog")),
        (sm.families.Tweedie(var_power=1.3), make_family("tweedie", "log", 1.3)),
        (sm.families.Poisson, make_family("poisson", "log")),
    ],
)
def test_family_spellings(spec, expected):
    assert resolve_family(spec) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [("poison", "no family 'poison'"), ("poisson(logit)", "cannot have the logit link"), (3, "not int")],
)
def test_unknown_families_are_named(spec, message):
    with pytest.raises(MMStatsError, match=message):
        resolve_family(spec)
