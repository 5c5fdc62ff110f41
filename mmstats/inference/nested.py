"""Tests that some contrasts of one model's coefficients are 0, given that some others are."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.engine.blocks import Block
from mmstats.engine.linalg import inverse_root, solve
from mmstats.engine.newton import newton
from mmstats.engine.problem import Problem
from mmstats.engine.rows import MappedRows
from mmstats.engine.sums import expand
from mmstats.inference.firth import fit_firth
from mmstats.inference.unpruned import UnprunedFit
from mmstats.inference.wald import Wald
from mmstats.similarity import chi2_logsf, f_logsf


class NestedTest(NamedTuple):
    """``statistic`` is a χ² if ``df_resid`` is infinite, and else an F ratio. ``deviance`` is the rise in it,
    where the smaller model was fitted."""

    kind: str
    statistic: float = np.nan
    df: float = np.nan
    df_resid: float = np.nan
    log_p: float = np.nan
    deviance: float = np.nan

    @classmethod
    def of_ratio(
        cls, kind: str, ratio: float, df: int, df_resid: float, deviance: float = np.nan
    ) -> "NestedTest":
        """From the statistic over its degrees of freedom."""
        if df_resid == np.inf:
            return cls(kind, ratio * df, df, df_resid, float(chi2_logsf(ratio * df, df)), deviance)
        return cls(
            kind, ratio, df, df_resid, float(f_logsf(ratio, df, df_resid)) if df_resid else np.nan, deviance
        )


@dataclass(frozen=True, eq=False)
class Constrained:
    """Fits unit 0 again, with contrasts (any number × the user's columns) held at 0. ``fit`` is the free
    one."""

    problem: Problem
    units: Ints
    fit: UnprunedFit

    @cached_property
    def information(self) -> Floats:
        return expand(self.problem.rows, self.problem.family, self.units, self.fit.coefs[None]).information[0]

    def deviance(self, contrasts: Floats, penalised: bool) -> float:
        """Less a constant, and perhaps with Firth's penalty."""
        problem, basis, fit = self.problem, self.problem.basis, self.fit
        rules = contrasts @ basis.to_user
        lengths = np.linalg.norm(rules, axis=1)
        rules, values = rules / lengths[:, None], -contrasts @ basis.origin / lengths
        axes = np.linalg.svd(np.vstack([rules, np.zeros(basis.width)]))[2]
        point, free = np.linalg.pinv(rules) @ values, axes[len(rules) :].T
        near = (
            solve(free.T @ self.information @ free, free.T @ self.information @ (fit.coefs - point))
            if free.size
            else free[0]
        )
        if not free.size:
            sums = expand(problem.rows, problem.family, self.units, point[None])
            return float(2 * sums.loss[0] - penalised * np.linalg.slogdet(sums.information[0])[1])
        if penalised:
            return float(
                2 * fit_firth(problem, self.units, fit.null[None], (point + free @ near)[None], free)[2][0]
            )
        rows = MappedRows(problem.rows, partial(_within, point, free))
        start = near[None] * (not fit.separated)
        return float(
            2 * newton(rows, problem.family, self.units, start, problem.count(self.units)).sums.loss[0]
        )

    def rise(self, contrasts: Floats, given: Floats, penalised: bool = False) -> float:
        """The deviance that ``contrasts``, which include those ``given``, add to that of the latter."""
        return max(self.deviance(contrasts, penalised) - self.deviance(given, penalised), 0)


def _within(point: Floats, free: Floats, block: Block) -> Block:
    return replace(block, offset=block.predictors(point[None])[0]).combined(free)


def wald_test(wald: Wald, contrasts: Floats, given: Floats, refit: Constrained | None) -> NestedTest:
    """Wald's test of what ``contrasts`` add to those ``given``. Under Firth's fit, the likelihood ratio takes
    the place of its model-based part, as it does for one coefficient."""
    added = _beyond(wald, contrasts, given)
    ratio, df, df_resid = wald.f_test(added, np.zeros(len(added)))
    if len(added) == 1 == np.count_nonzero(added):
        column = int(np.flatnonzero(added)[0])
        test = NestedTest.of_ratio("Wald", float(wald.tvalues[column]) ** 2, 1, df_resid)
        return (
            test._replace(kind="penalised LR") if column in [each.column for each in wald.profiles] else test
        )
    if refit is None or not refit.fit.is_firth or refit.problem.offset_cov is not None:
        return NestedTest.of_ratio("Wald", ratio, df, df_resid)
    reach = added @ refit.problem.basis.to_user @ inverse_root(refit.information).inverse
    plain = (np.linalg.lstsq(reach, added @ wald.estimate.coefs)[0] ** 2).sum()
    return NestedTest.of_ratio(
        "penalised LR", float(ratio * refit.rise(contrasts, given, True) / (plain + 1e-300)), df, df_resid
    )


def _beyond(wald: Wald, contrasts: Floats, given: Floats) -> Floats:
    """The combinations of the contrasts that are uncorrelated with those given (Fox and Weisberg's type
    II)."""
    if not len(given):
        return contrasts
    both = np.vstack([contrasts, given])
    cov = wald.cov_of(both)
    sd, size = np.sqrt(np.maximum(np.diag(cov), 1e-300)), len(contrasts)
    axes = np.linalg.svd((cov / np.outer(sd, sd))[size:, :size])[2]
    return axes[len(given) :] @ (contrasts / sd[:size, None])


def estimable_part(contrasts: Floats, null: Floats, sizes: Floats) -> Floats:
    """The combinations of the contrasts that no column of ``null`` changes. ``sizes`` are those of the
    design's columns."""
    scaled, null = contrasts / sizes, null * sizes[:, None]
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    moved = scaled @ (null / np.linalg.norm(null, axis=0))
    moved[np.abs(moved) < 1e-8] = 0
    hit = moved.any(axis=1)
    return (
        np.vstack([contrasts[~hit], linalg.null_space(moved[hit].T, 1e-8).T @ scaled[hit] * sizes])
        if hit.any()
        else contrasts
    )
