"""Each component in the records of a single model."""

from dataclasses import replace
from functools import partial

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.likelihood import line_statistics
from mmstats.families import Family
from mmstats.inference.unpruned import UnprunedFit
from mmstats.mixture.expectation import add_up, group_membership, pieces, row_membership
from mmstats.mixture.parameters import Gating, Mixture
from mmstats.mixture.sample import MixtureProblem
from mmstats.mixture.unpruned import Unpruned
from mmstats.mixture.variational import Variational, weighted_evidences
from mmstats.selection.evidence import Variances
from mmstats.single import ModelFit


def estimates(sample: MixtureProblem, unpruned: Unpruned) -> list[UnprunedFit]:
    """The unpruned coefficients, each with its marginal covariance in the whole mixture."""
    reached, has_dispersion = unpruned.climb, sample.problem.family.has_dispersion
    size, width = reached.mixture.coefs.shape
    cov = unpruned.cov.reshape(size, -1, size, len(unpruned.cov) // size)
    rows = reached.point.expectation.rows
    # As in least squares, the fitted coefficients have made the residuals too small.
    df_resid = np.maximum(rows - width, 1)
    inflation = rows / df_resid if has_dispersion else np.ones(size)
    return [
        UnprunedFit(
            coefs=reached.mixture.coefs[k],
            cov=cov[k, :width, k, :width] * inflation[k],
            null=np.zeros((width, 0)),
            rank=width,
            dispersion=float(reached.mixture.dispersion[k] * inflation[k]),
            df=float(df_resid[k]) if has_dispersion else np.inf,
            cov_type="nonrobust",
            separated=unpruned.held,
            separating_direction=np.zeros(width),
            converged=reached.converged,
            passes=reached.steps,
        )
        for k in range(size)
    ]


def models(sample: MixtureProblem, fit: Variational | Unpruned) -> list[ModelFit]:
    """The components of this fit. Their measures of fit weight each row by its responsibility."""
    if isinstance(fit, Variational):
        evidences, posteriors = fit.evidences, fit.posteriors
    else:
        evidences = weighted_evidences(sample, fit.climb.point)
        posteriors = [evidence.at(Variances(np.full(len(evidence.terms), np.inf))) for evidence in evidences]
    rows, mixture = sample.problem.rows, replace(fit.climb.mixture, covs=None)
    of_groups = None if sample.group_gates is None else group_membership(sample, mixture)[0]
    visit = partial(_statistics, sample.problem.family, sample.gating, mixture, of_groups)
    parts = rows.collect(visit, rows.together if of_groups is None else rows.apart)
    llf, deviance, pearson = add_up(parts)[0].T
    return [
        ModelFit(
            coefs=mixture.coefs[k],
            variances=posterior.variances.shared * posterior.dispersion,
            edf=evidence.degrees_of_freedom(posterior),
            log_bayes_factors=evidence.log_bayes_factors(posterior),
            leverage=posterior.common.full_cov(),
            dispersion=float(mixture.dispersion[k]),
            llf=float(llf[k]),
            deviance=float(deviance[k]),
            pearson=float(pearson[k]),
            log_evidence=np.nan,
            converged=fit.climb.converged,
            passes=fit.climb.steps,
        )
        for k, (evidence, posterior) in enumerate(zip(evidences, posteriors, strict=True))
    ]


def _shares(
    family: Family, gating: Gating, mixture: Mixture, of_groups: Floats | None, block: Block
) -> Floats:
    if of_groups is not None:
        return of_groups[:, block.unit_of_row()]
    return np.hstack(
        [row_membership(family, gating, mixture, piece)[0] for _, piece in pieces(block, mixture)]
    )


def _statistics(
    family: Family, gating: Gating, mixture: Mixture, of_groups: Floats | None, block: Block
) -> Parts:
    shares = _shares(family, gating, mixture, of_groups, block)
    sums = [
        np.where(share > 0, line_statistics(family, block, eta, dispersion), 0) @ share
        for eta, dispersion, share in zip(
            block.predictors(mixture.coefs), mixture.dispersion, shares, strict=True
        )
    ]
    return (np.array(sums),)
