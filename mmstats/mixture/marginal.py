"""The marginal likelihood of a mixture under a fixed prior, and the bound on a p-value that it gives.

If the data come from fewer components, the marginal likelihood over their true likelihood has expectation 1,
whatever the prior. So does an unbiased estimate of it, and dividing by their *highest* likelihood only lowers
it. By Markov's inequality, highest likelihood / marginal likelihood is then a valid p-value, at any sample
size.
"""

from itertools import product

import numpy as np
from scipy import special, stats

from mmstats.mixture.climb import decompose
from mmstats.mixture.expectation import block_diagonal, log_likelihood
from mmstats.mixture.objective import Point
from mmstats.mixture.sample import MixtureProblem

_PAIRS_OF_DRAWS = 12
# Prior standard deviations of a log dispersion, about the pooled one, and of a gate's coefficient.
_DISPERSION_SD, _GATE_SD = 3.0, 1.5
# The coefficients' prior is an equal mixture of the weak prior narrowed by these factors, for the first
# column and for the rest. One wide prior would charge many small coefficients far too much.
_NARROWINGS = tuple(product((1, 1 / 5), (1, 1 / 3, 1 / 10, 1 / 30)))


def log_marginal(sample: MixtureProblem, point: Point, rng: np.random.Generator) -> float:
    """Importance sampling about the mode. It covers one labelling of the components, and so errs low."""
    mixture, found = point.mixture, point.expectation
    size, width = mixture.size, mixture.coefs.shape[1]
    centre, sd = np.zeros_like(point.gradient), np.full_like(point.gradient, _GATE_SD)
    centre[:, width : mixture.first_gate] = sample.pooled.log_dispersion
    sd[:, :width], sd[:, width : mixture.first_gate] = sample.weak_precision**-0.5, _DISPERSION_SD
    prior = sd[:, None] ** -2.0 * np.eye(sd.shape[1])
    observed = block_diagonal(found.complete) if found.observed is None else found.observed
    spectrum = decompose(observed + block_diagonal(prior), found.complete + prior)
    root = spectrum.directions / np.sqrt(np.maximum(np.abs(spectrum.retained), 1e-9))
    # Rounding can turn the eigenvectors, and so change the draws. The triangular root is unique.
    root = np.linalg.qr(root.T).R.T
    root *= np.sign(np.diag(root))

    mixture = mixture.take(np.arange(size))
    normal = rng.standard_normal((_PAIRS_OF_DRAWS, len(root)))
    normal = np.vstack([normal, -normal])
    steps = (normal @ root.T).reshape(-1, *sd.shape)
    with np.errstate(all="ignore"):
        llf = np.array([log_likelihood(sample, mixture.moved(step)) for step in steps])
    factors = np.ones((len(_NARROWINGS), 1, 1, sd.shape[1]))
    factors[:, 0, 0, :width] = np.repeat(_NARROWINGS, [1, width - 1], axis=1)
    by_prior = stats.norm.logpdf(mixture.table + steps, centre, sd * factors).sum(axis=(2, 3))
    log_prior = special.logsumexp(by_prior, axis=0) - np.log(len(factors))
    log_proposal = stats.norm.logpdf(normal).sum(axis=1) - np.linalg.slogdet(root)[1]
    ratios = np.where(np.isfinite(llf), llf, -np.inf) + log_prior - log_proposal
    return float(special.logsumexp(ratios) - np.log(len(steps)))
