"""Each row's log density under each component, with its derivatives. Arrays are components × rows."""

from typing import NamedTuple

import numpy as np
from scipy import special

from mmstats.glm.arrays import Floats
from mmstats.glm.families import Family
from mmstats.glm.kernels import RowTerms, row_terms
from mmstats.glm.rows import Block
from mmstats.glm.trials import repeats
from mmstats.multimodel.mixture.parameters import Mixture

FAMILIES = ("binomial", "gaussian", "poisson", "gamma")


class Densities(NamedTuple):
    """For one repeat of each row: repeats choose their components apart, whereas a row's trials share one.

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
    y, columns = block.y, block.x.T
    eta = mixture.coefs @ columns + block.offset
    if mixture.covs is None:
        terms = row_terms(family, eta, y)
        spread = terms.weight
    else:
        variance = np.maximum(np.einsum("kjn,jn->kn", mixture.covs @ columns, columns), 0)
        terms, spread = _expected(family, eta, variance, y, bounded)
    precision = block.weight / repeats(block)
    if family.has_dispersion:
        precision = precision / mixture.dispersion[:, None]
    loss, weight = precision * terms.loss, precision * terms.weight
    slopes = (precision * terms.score, weight, weight if spread is terms.weight else precision * spread)
    if family.name == "gaussian":
        return Densities(np.log(precision / (2 * np.pi)) / 2 - loss, *slopes, loss - 0.5, 0.5)
    if family.name == "gamma":
        # The special functions are slow, and without variance weights one column of them serves every row.
        shape = precision[:, :1] if (precision[0] == precision[0, 0]).all() else precision
        kernel = shape * (np.log(shape) + np.log(y)) - loss
        return Densities(
            kernel - np.log(y) - special.gammaln(shape),
            *slopes,
            shape * (special.digamma(shape) - 1) - kernel,
            shape * (shape * special.zeta(2, shape) - 1),
        )
    return Densities(-loss, *slopes)


def draw(family: Family, mean: Floats, precision: Floats, rng: np.random.Generator) -> Floats:
    """A response for each row. ``precision`` is its trials times its variance weight, over the dispersion."""
    if family.name == "binomial":
        return rng.binomial(precision.round().astype(np.intp), np.clip(mean, 0, 1)) / precision
    if family.name == "poisson":
        return rng.poisson(np.clip(mean * precision, 0, 1e18)) / precision
    if family.name == "gamma":
        return np.maximum(rng.gamma(precision, np.abs(mean) / precision), 1e-300)
    return mean + rng.standard_normal(len(mean)) / np.sqrt(precision)


def _expected(
    family: Family, eta: Floats, variance: Floats, y: Floats, bounded: bool
) -> tuple[RowTerms, Floats]:
    """The row terms averaged over η ~ N(eta, variance), and the curvature for the covariance."""
    if bounded:
        xi = np.sqrt(eta**2 + variance + 1e-20)
        slope = np.tanh(xi / 2) / 2
        bend, along = slope / xi, (eta / xi) ** 2
        loss = np.log1p(np.exp(-xi)) + xi / 2 - (y - 0.5) * eta
        return RowTerms(loss, y - 0.5 - bend * eta, along * (0.25 - slope**2) + (1 - along) * bend), bend
    if (family.name, family.link) == ("poisson", "log"):
        terms = row_terms(family, eta + variance / 2, y)
        return terms._replace(loss=terms.loss + y * variance / 2), terms.weight
    # Two-point Gauss–Hermite quadrature, which is exact for a linear model.
    below, above = (row_terms(family, eta + side * np.sqrt(variance), y) for side in (-1, 1))
    terms = RowTerms(*((low + high) / 2 for low, high in zip(below, above, strict=True)))
    return terms, terms.weight
