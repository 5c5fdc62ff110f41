import math
import pickle

import numpy as np
import pandas as pd
import pytest

from mmstats.errors import DataError, OptionError
from mmstats.similarity import Gaussian, Separation, separation


def test_pandas_inputs_are_matched_by_label():
    cov = pd.DataFrame([[0.5, 4.0], [1.0, 0.5]], index=["b", "a"], columns=["a", "b"])
    gaussian = pickle.loads(pickle.dumps(Gaussian(pd.Series({"a": 1.0, "b": 2.0}), cov)))
    assert gaussian.names == ("a", "b")
    assert gaussian.cov.tolist() == [[1.0, 0.5], [0.5, 4.0]]
    assert gaussian.marginal(["b", "a"]).mean.tolist() == [2.0, 1.0]


def test_the_callers_arrays_are_copied():
    mean = np.zeros(2)
    gaussian = Gaussian(mean, 1.0)
    mean[0] = 5
    assert gaussian.mean[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a", 1), "not an array of numbers"),
        (([[0, 1]], 1), "number or a vector"),
        ((math.nan, 1), "missing or infinite"),
        ((0, -1), "variance at position 0"),
        (([0, 0], [1, math.nan]), "variance at position 1"),
        (([0, 0], np.eye(3)), "has shape"),
        (([0, 0], [[1, math.nan], [math.nan, 1]]), "off its diagonal"),
        (([0, 0], [[1, 0.5], [0, 1]]), "not symmetric"),
        (([0, 0], [[1e-20, 2], [2, 1e20]]), "semi-definite"),
        (([0, 0], [[0, 1e-9], [1e-9, 1]]), "semi-definite"),
        (([0, 0], 1, ["a", "a"]), "repeated"),
        (([0, 0], 1, ["a"]), "names for 2"),
        ((pd.Series({"a": 0}), pd.Series({"b": 1})), "disagree on the label"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        Gaussian(*arguments)


def test_what_cannot_be_aligned_is_refused():
    with pytest.raises(DataError, match="Give both names"):
        separation(Gaussian([0, 0], 1), Gaussian(0, 1))
    with pytest.raises(OptionError, match="no coefficient 'z'"):
        Gaussian(0, 1, ["x"]).marginal(["z"])


def test_unknown_coefficients_are_left_out():
    assert separation(Gaussian([math.nan, 3], [math.inf, 0.5]), Gaussian([9, 1], 0.5)) == Separation(4.0, 1)
    assert separation(Gaussian(0, 1, ["x"]), Gaussian(9, 1, ["y"])) == Separation(0.0, 0)


def test_a_coefficient_that_both_know_exactly():
    assert separation(Gaussian([0.3, 2], [0, 1]), Gaussian([0.1 + 0.2, 0], 0)) == Separation(4.0, 1)
    assert separation(Gaussian([1e-30, 2], [0, 1]), Gaussian([0, 0], 0)) == Separation(math.inf, 1)


@pytest.mark.parametrize("seed", range(20))
def test_singular_covariances_in_any_units(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 5
    units = 10.0 ** rng.uniform(-12, 12, 6)
    basis = units[:, None] * rng.standard_normal((6, rank))
    centre, step = 100 * units * rng.standard_normal(6), rng.standard_normal(rank)
    cov = basis @ basis.T / 2
    inside = separation(Gaussian(centre + basis @ step, cov), Gaussian(centre, cov))
    assert (inside.statistic, inside.df) == (pytest.approx(step @ step), rank)
    outside = separation(Gaussian(centre + 0.01 * units * rng.standard_normal(6), cov), Gaussian(centre, cov))
    assert outside == Separation(math.inf, rank)


def test_an_ill_conditioned_covariance_keeps_its_rank():
    year = np.arange(1990.0, 2021.0)
    root = np.linalg.inv(np.linalg.qr(np.vander(year, 3))[1])
    found = separation(Gaussian(root @ np.ones(3), root @ root.T), Gaussian(np.zeros(3), 0))
    assert (found.statistic, found.df) == (pytest.approx(3, rel=1e-3), 3)
