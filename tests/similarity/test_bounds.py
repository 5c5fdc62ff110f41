import math
from fractions import Fraction

import numpy as np
import pytest

from mmstats.errors import LimitError, OptionError
from mmstats.similarity import Gaussian, critical_s_score, model_count_bounds, s_score


def test_the_thesis_values():
    assert model_count_bounds(3, angle=math.pi / 6) == (14, 58)
    assert model_count_bounds(3, angle=math.pi / 3) == (4, 14)


@pytest.mark.parametrize("approximate", [False, True])
def test_the_plane_gives_pi_and_two_pi_over_the_angle(approximate):
    for k in [*range(1, 200), 10**6, 10**10]:
        assert model_count_bounds(2, angle=math.pi / k, approximate=approximate) == (k, 2 * k)
    assert model_count_bounds(2, angle=1.0, approximate=approximate) == (3, 6)


@pytest.mark.parametrize("dim", [3, 11, 101, 999])
@pytest.mark.parametrize("cosine", [Fraction(-1, 2), Fraction(4, 5), Fraction(99, 100)])
def test_odd_dimensions_against_exact_arithmetic(dim, cosine):
    # A cap's area is the integral of the polynomial (1 - x²)^m from the cosine to 1.
    m = (dim - 3) // 2
    terms = [(Fraction((-1) ** k * math.comb(m, k), 2 * k + 1), 2 * k + 1) for k in range(m + 1)]
    half = sum(c for c, _ in terms)
    exact = math.floor(2 * half / (half - sum(c * cosine**n for c, n in terms)))
    lower, _ = model_count_bounds(dim, angle=math.acos(cosine))
    assert type(lower) is int
    assert 0 <= exact - lower <= exact // 10**10
    if cosine > 0:
        _, upper = model_count_bounds(dim, angle=2 * math.acos(cosine))
        assert 0 <= upper - exact <= exact // 10**10


@pytest.mark.parametrize(("dim", "angle"), [(2, 0.4), (3, math.pi / 6), (3, math.pi / 3), (5, 1.0)])
def test_a_greedy_packing_lands_between_the_bounds(dim, angle):
    points = np.random.default_rng(dim).standard_normal((20_000, dim))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    packed = 0
    while len(points):
        points = points[points @ points[0] <= math.cos(angle)]
        packed += 1
    lower, upper = model_count_bounds(dim, angle=angle)
    assert lower <= packed <= upper


def test_a_threshold_is_the_score_of_two_means_at_the_angle():
    means = 3 * np.array([[1, 0, 0], [math.cos(math.pi / 6), math.sin(math.pi / 6), 0]])
    threshold = s_score(Gaussian(means[0], 0.2), Gaussian(means[1], 0.2))
    assert model_count_bounds(3, norm=3, variance=0.2, threshold=threshold) == (14, 58)


def test_alpha_sets_the_threshold_even_where_that_underflows():
    by_threshold = model_count_bounds(6, norm=9, variance=0.5, threshold=critical_s_score(6, 0.01))
    assert model_count_bounds(6, norm=9, variance=0.5, alpha=0.01) == by_threshold
    assert model_count_bounds(2000, norm=100, variance=1, alpha=0.05)[0] > 10**400


def test_edges():
    assert model_count_bounds(1, angle=0.01) == model_count_bounds(1, angle=math.pi) == (2, 2)
    assert model_count_bounds(1000, angle=math.pi) == (1, 2)
    assert model_count_bounds(1000, angle=math.pi / 2)[0] == 2
    assert model_count_bounds(3, norm=1, variance=1, threshold=math.exp(-1)) == (1, 2)
    for dim in (1, 3):
        for norm, variance in [(0.999, 1), (0, 1), (1, math.inf)]:
            assert model_count_bounds(dim, norm=norm, variance=variance, threshold=math.exp(-1)) == (1, 1)
    assert math.log10(model_count_bounds(3, angle=1e-200)[0]) == pytest.approx(400 + math.log10(4))


def test_small_angle_approximations():
    assert model_count_bounds(3, angle=1.0, approximate=True) == (4, 16)
    assert model_count_bounds(3, norm=2, variance=1, threshold=math.exp(-1), approximate=True) == (4, 16)
    assert model_count_bounds(50, angle=3.0, approximate=True) == (1, 1)
    for dim in (4, 30, 1000):
        exact, rough = (model_count_bounds(dim, angle=1e-3, approximate=flag) for flag in (False, True))
        assert [x / y for x, y in zip(exact, rough, strict=True)] == pytest.approx([1, 1], abs=1e-3)


@pytest.mark.parametrize(
    ("dim", "options", "message"),
    [
        (0, {"angle": 1}, "whole number"),
        (2.5, {"angle": 1}, "whole number"),
        (3, {}, "Give angle"),
        (3, {"angle": 0}, "above 0"),
        (3, {"angle": 30}, "radians"),
        (3, {"angle": 1, "alpha": 0.05}, "alone"),
        (3, {"norm": 1, "alpha": 0.05}, "both norm and variance"),
        (3, {"norm": 1, "variance": 1, "alpha": 0.05, "threshold": 0.5}, "exactly one"),
        (3, {"norm": 1, "variance": 1, "threshold": 1}, "threshold must lie between 0 and 1, not 1"),
        (3, {"norm": 1, "variance": 0, "alpha": 0.05}, "variance must be .* above 0, not 0"),
        (3, {"norm": -1, "variance": 1, "alpha": 0.05}, "norm must be .* above 0, not -1"),
    ],
)
def test_bad_arguments_are_refused(dim, options, message):
    with pytest.raises(OptionError, match=message):
        model_count_bounds(dim, **options)


def test_the_dimension_has_a_limit():
    with pytest.raises(LimitError, match="100,000"):
        model_count_bounds(10**9, angle=0.1)
