import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from mmstats.errors import DataError, OptionError, UnavailableError
from mmstats.similarity import (
    Gaussian,
    bhattacharyya,
    hellinger,
    jensen_shannon,
    kl_divergence,
    log_s_score,
    s_score,
)

quick = settings(derandomize=True, deadline=None, max_examples=20)
RIVALS = [kl_divergence, jensen_shannon, hellinger, bhattacharyya]


def draw(rng, dim):
    root = rng.standard_normal((dim, dim + 2))
    return Gaussian(rng.standard_normal(dim), root @ root.T, list("abcde")[:dim])


@st.composite
def pairs(choose):
    rng, dim = np.random.default_rng(choose(st.integers(0, 10**6))), choose(st.integers(1, 5))
    return draw(rng, dim), draw(rng, dim)


@quick
@given(pairs())
def test_the_score_is_the_defining_ratio_symmetric_and_between_0_and_1(pair):
    a, b = pair
    overlap = stats.multivariate_normal(b.mean, a.cov + b.cov).pdf
    assert s_score(a, b) == pytest.approx(overlap(a.mean) / overlap(b.mean))
    assert s_score(a, b) == pytest.approx(s_score(b, a))
    assert 0 <= s_score(a, b) <= 1


@quick
@given(pairs())
def test_equal_means_score_1(pair):
    a, b = pair
    assert s_score(a, a) == s_score(a, Gaussian(a.mean, b.cov)) == 1


@quick
@given(pairs(), st.integers(1, 5))
def test_a_missing_feature_is_an_unknown_one_and_never_lowers_the_score(pair, kept):
    a, b = pair
    fewer = b.marginal(b.names[:kept][::-1])
    vague = Gaussian(b.mean, b.cov + np.diag(1e12 * (np.arange(len(b.mean)) >= kept)))
    assert s_score(a, fewer) == pytest.approx(s_score(a, vague))
    assert s_score(a, fewer) >= s_score(a, b) - 1e-12


@quick
@given(pairs(), st.floats(0, 100))
def test_widening_never_lowers_the_score(pair, amount):
    a, b = pair
    assert s_score(a, Gaussian(b.mean, b.cov + amount * np.outer(a.mean, a.mean))) >= s_score(a, b) - 1e-12


@quick
@given(pairs())
def test_only_the_score_finds_an_uninformative_belief_similar(pair):
    a, b = pair
    vague = Gaussian(b.mean, 1e14 * b.cov)
    assert s_score(a, vague) == pytest.approx(1)
    assert kl_divergence(a, vague) > 10
    assert bhattacharyya(a, vague) > 5
    assert hellinger(a, vague) > 0.99
    assert jensen_shannon(a, vague) > 0.99 * math.log(2)


def test_the_thesis_example_of_models_that_differ():
    expected = special.log_ndtr(-27) - math.log(special.ndtr(1.5) - special.ndtr(-1.5))
    assert log_s_score(stats.norm(0, 0.1), stats.uniform(-3, 0.3)) == pytest.approx(expected, abs=1e-8)


def test_the_thesis_example_of_models_that_cannot_be_told_apart():
    assert s_score(stats.norm(0, 1), stats.norm(5, 20)) == pytest.approx(math.exp(-25 / 802))
    assert jensen_shannon(Gaussian(0, 1), Gaussian(5, 20**2)) > 0.7 * math.log(2)


def standard_normal_in_disguise(mean):
    return stats.gennorm(2, mean, math.sqrt(2))


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (stats.uniform(0, 1), stats.uniform(loc=0.75, scale=2), math.log(0.25)),
        (stats.uniform(0, 1), stats.uniform(3, 2), -math.inf),
        (stats.cauchy(500, 100), stats.cauchy(0, 1e-3), -math.log1p((500 / 100.001) ** 2)),
        (stats.expon(0, 1), stats.expon(2, 5), -2),
        (standard_normal_in_disguise(1e9), Gaussian(1e9 + 1e4, 1), -1e8 / 4),
        (Gaussian(1, 1e-40), stats.expon(), -1),
        (Gaussian(1, 0), stats.laplace(), -1),
        (Gaussian(1, math.inf), stats.laplace(), 0),
        (
            stats.uniform(6, 1),
            stats.gamma(0.1, 5),
            math.log(special.gammainc(0.1, 2) / special.gammainc(0.1, 1) - 1),
        ),
        (stats.rv_histogram(([1, 0, 3], [0, 1, 2, 3]))(), stats.uniform(0.2, 1), math.log(0.8 / 3)),
    ],
)
def test_the_general_definition_against_closed_forms(a, b, expected):
    assert log_s_score(a, b) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (stats.poisson(3), stats.norm(), OptionError, "frozen continuous"),
        (stats.norm, stats.norm(), OptionError, "frozen continuous"),
        (stats.norm(0, -1), stats.norm(), OptionError, "invalid or array"),
        (stats.norm([0, 1]), stats.norm(), OptionError, "invalid or array"),
        (Gaussian([0, 0], 1), stats.uniform(), OptionError, "marginal"),
        (stats.chi2(1), stats.chi2(1), UnavailableError, "undefined"),
        (Gaussian(1, 0), stats.chi2(1), UnavailableError, "undefined"),
        (stats.beta(1, 0.1), stats.uniform(), UnavailableError, "too sharp"),
    ],
)
def test_what_has_no_score_is_refused(a, b, error, message):
    with pytest.raises(error, match=message):
        s_score(a, b)


def test_the_rivals_equal_their_definitions_on_a_grid():
    a, b = Gaussian([0, 1], [[1, 0.6], [0.6, 2]]), Gaussian([1.5, 0], [[3, -1], [-1, 0.8]])
    grid, cell = np.moveaxis(np.mgrid[-14:14:0.05, -14:14:0.05], 0, -1), 0.05**2
    log_p, log_q = (stats.multivariate_normal(g.mean, g.cov).logpdf(grid) for g in (a, b))
    p, q, log_m = cell * np.exp(log_p), cell * np.exp(log_q), np.logaddexp(log_p, log_q) - math.log(2)
    assert kl_divergence(a, b) == pytest.approx(np.sum(p * (log_p - log_q)))
    assert jensen_shannon(a, b) == pytest.approx(np.sum(p * (log_p - log_m) + q * (log_q - log_m)) / 2)
    assert hellinger(a, b) == pytest.approx(np.linalg.norm(np.sqrt(p) - np.sqrt(q)) / math.sqrt(2))
    assert bhattacharyya(a, b) == pytest.approx(-np.log(np.sqrt(p * q).sum()))


@pytest.mark.parametrize("rival", RIVALS)
def test_the_rivals_are_0_for_equals_and_need_densities(rival):
    a = draw(np.random.default_rng(0), 3)
    assert rival(a, a.marginal(["c", "a"])) == pytest.approx(0, abs=1e-7)
    for variance in (0, math.inf):
        with pytest.raises(DataError, match="singular or infinite"):
            rival(a, Gaussian(a.mean, variance))
    with pytest.raises(DataError, match="share no coefficient"):
        rival(a, Gaussian(0, 1, ["z"]))
