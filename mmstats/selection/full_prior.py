"""The evidence as a function of a full prior covariance C.

With the likelihood N(ŵ, V), the evidence is the density of ŵ under N(0, V + C). In coordinates where V = I
and ŵ = z, the log Bayes factor against C = 0 is ½(zᵀz − zᵀ(I + C)⁻¹z − ln|I + C|).
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats

# Every direction keeps this share of its sampling variance, so that the precision matrix exists.
FLOOR = 1e-4


@dataclass(frozen=True)
class FullPrior:
    """``strengths`` are the eigenvalues of V⁻¹C, the largest first. ``trace`` is the log Bayes factor at the
    start and after each step."""

    cov: Floats
    precision: Floats
    strengths: Floats
    trace: tuple[float, ...]
    converged: bool


def maximise_full_prior(coefs: Floats, cov: Floats, max_steps: int = 200) -> FullPrior:
    """Fisher scoring over all C ≥ FLOOR·V, from a diagonal C of full rank. No form is assumed for C."""
    sd, eye = np.sqrt(np.diag(cov)), np.eye(len(coefs))
    colour = linalg.cholesky(cov / np.outer(sd, sd), lower=True)
    whiten = linalg.solve_triangular(colour, eye, lower=True) / sd
    colour, z = colour * sd[:, None], whiten @ coefs
    excess = whiten * (coefs**2 + sd**2) @ whiten.T
    trace, converged = [_log_bayes_factor(z, excess)], False
    while not converged and len(trace) <= max_steps:
        step = _scoring_target(z, excess) - excess
        for length in 0.5 ** np.arange(30):
            if (value := _log_bayes_factor(z, excess + length * step)) > trace[-1]:
                excess = excess + length * step
                trace.append(value)
                converged = value - trace[-2] < 1e-10
                break
        else:
            converged = True
    strengths, axes = np.linalg.eigh(excess)
    strengths = np.maximum(strengths, 0) + FLOOR
    wide, narrow = colour @ axes, whiten.T @ axes
    return FullPrior(
        wide * strengths @ wide.T, narrow / strengths @ narrow.T, strengths[::-1], tuple(trace), converged
    )


def _log_bayes_factor(z: Floats, excess: Floats) -> float:
    values, axes = np.linalg.eigh(excess)
    total = 1 + FLOOR + np.maximum(values, 0)
    return float(z @ z - ((z @ axes) ** 2 / total).sum() - np.log(total).sum()) / 2


def _scoring_target(z: Floats, excess: Floats) -> Floats:
    """The highest point of the expected quadratic model that has no negative variance."""
    values, axes = np.linalg.eigh(excess)
    root = np.sqrt(1 + FLOOR + np.maximum(values, 0))
    # In these coordinates the information about C is the identity, so the constraint only clips eigenvalues.
    seen = z @ axes / root
    values, turn = np.linalg.eigh(np.outer(seen, seen) - np.diag((1 + FLOOR) / root**2))
    back = axes * root @ turn
    return back * np.maximum(values, 0) @ back.T
