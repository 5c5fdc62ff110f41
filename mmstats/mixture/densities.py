"""Each row's log density under each component, with its derivatives. Arrays are components × rows."""

from typing import NamedTuple

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block
from mmstats.families import Family, logistic_bound
from mmstats.mixture.parameters import Mixture


class Densities(NamedTuple):
    """For one row of each line: a line's rows choose their components apart, but a row's trials share one.

    A family without dispersion leaves out a constant that all components share.

    ``score`` and ``weight`` are the slope and the curvature in η. ``spread`` is the curvature that sets a
    posterior's covariance. The last two are the slope and the expected curvature in the log dispersion.
    """

    log: Floats
    score: Floats
    weight: Floats
    spread: Floats
    dispersion_score: Floats | None = None
    dispersion_weight: Floats | float = 0.0


def densities(family: Family, mixture: Mixture, block: Block, bounded: bool = False) -> Densities:
    """The log densities, or their expectations if the mixture holds posteriors.

    ``bounded`` asks for Jaakkola and Jordan's bound on the logistic expectation.
    """
    y, eta, spread = block.y, block.predictors(mixture.coefs), None
    if mixture.covs is None:
        terms = family.row_terms(eta, y)
    elif bounded:
        terms, spread = logistic_bound(eta, block.quadratics(mixture.covs), y)
    else:
        terms = family.expected_terms(eta, np.maximum(block.quadratics(mixture.covs), 0), y)
    # One precision for all the lines spares its logarithm.
    precision = np.ones(1) if block.is_unweighted else block.weight / block.rows
    if family.has_dispersion:
        precision = precision / mixture.dispersion[:, None]
    log, slope, curvature = family.dispersion_terms(precision * terms.loss, y, precision)
    weight = precision * terms.weight
    return Densities(
        log,
        precision * terms.score,
        weight,
        weight if spread is None else precision * spread,
        slope,
        curvature,
    )
