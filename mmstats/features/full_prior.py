"""What the evidence would choose if the prior could correlate the coefficients."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmstats.errors import OptionError, UnavailableError
from mmstats.results.adapter.result import ModelResult
from mmstats.selection.full_prior import FLOOR, maximise_full_prior


@dataclass(frozen=True, eq=False, repr=False)
class FullCovariancePrior:
    """The prior with the highest evidence, in the user's units.

    Attributes
    ----------
    covariance, precision
        The prior covariance of the coefficients, and its inverse.
    strengths
        The prior variance along each principal direction, in sampling variances, the largest first.
    trace
        The log Bayes factor against the model without features, at the start and after each step.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> prior = mmstats.full_covariance_prior(mmstats.fit("bad ~ duration_months + age", credit))
    >>> prior.covariance.shape, prior.rank
    ((2, 2), 1)
    """

    covariance: pd.DataFrame
    precision: pd.DataFrame
    strengths: np.ndarray
    trace: tuple[float, ...]
    converged: bool

    @property
    def correlation(self) -> pd.DataFrame:
        """The precision matrix scaled to a unit diagonal, which is the thesis's estimated correlation."""
        scale = np.sqrt(np.diag(self.precision))
        return self.precision / np.outer(scale, scale)

    @property
    def rank(self) -> int:
        """The number of directions in which the evidence wants any variance."""
        return int(np.count_nonzero(self.strengths > 10 * FLOOR))

    @property
    def log_bayes_factor(self) -> float:
        """The log evidence gained over the model without features."""
        return self.trace[-1]

    def __repr__(self) -> str:
        return (
            f"Full prior covariance of rank {self.rank} in {len(self.strengths)} dimensions, log Bayes "
            f"factor {self.log_bayes_factor:.4g}\nCorrelation in the precision matrix:\n{self.correlation}"
        )


def full_covariance_prior(result: ModelResult) -> FullCovariancePrior:
    """Maximise a one-model result's evidence over a full prior covariance, as a diagnostic.

    The best covariance collapses onto the line through the estimates, whatever the features' own
    correlations. That is why `fit` gives each term one precision, and combines collinear features instead.

    The likelihood is taken as Gaussian about the unpruned fit, and the intercept stays unpenalised. Every
    direction keeps 1/10,000 of its sampling variance, or there would be no precision matrix.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> prior = mmstats.full_covariance_prior(mmstats.fit("bad ~ duration_months + age", credit))
    >>> prior.rank, float(prior.correlation.loc["duration_months", "age"].round(3))
    (1, 1.0)
    """
    if not isinstance(result, ModelResult):
        raise OptionError(
            f"full_covariance_prior takes the result of one model, not {type(result).__name__}. "
            "Of a result with several, pass one of its models."
        )
    inference, names = result.inference, result.params.index
    if inference.estimate.separated:
        raise UnavailableError("The response is separated, so the best prior has no finite variance.")
    chosen = inference.known & (names != "Intercept")
    if not chosen.any():
        raise UnavailableError("The model has no feature that its rows can estimate, so it has no prior.")
    cov, names = inference.cov[np.ix_(chosen, chosen)], names[chosen]
    sd = np.sqrt(np.diag(cov))
    coefs = inference.estimate.coefs[chosen]
    if not (np.abs(coefs) < 1e5 * sd).all() or np.linalg.eigvalsh(cov / np.outer(sd, sd))[0] < 1e-12:
        raise UnavailableError(
            "The estimates have no usable covariance: the fit is perfect, or has too few rows or clusters."
        )
    found = maximise_full_prior(coefs, cov)
    return FullCovariancePrior(
        covariance=pd.DataFrame(found.cov, names, names),
        precision=pd.DataFrame(found.precision, names, names),
        strengths=found.strengths,
        trace=found.trace,
        converged=found.converged,
    )
