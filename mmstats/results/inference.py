"""Standard errors, intervals and Wald tests of an unpruned fit, in the user's units."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from statsmodels.formula._manager import FormulaManager
from statsmodels.stats.contrast import ContrastResults

from mmstats.arrays import Bools, Floats
from mmstats.engine.basis import Basis
from mmstats.engine.linalg import inverse_root
from mmstats.errors import OptionError, UnavailableError
from mmstats.inference.unpruned import UnprunedFit
from mmstats.results.prediction import quantile
from mmstats.similarity import chi2_logsf, f_logsf


@dataclass(frozen=True)
class Inference:
    """A coefficient that the rows cannot determine has NaN for its standard error, interval and p-value."""

    basis: Basis
    estimate: UnprunedFit
    names: tuple[str, ...]

    @cached_property
    def params(self) -> Floats:
        return self.basis.user_coefs(self.estimate.coefs)

    @cached_property
    def known(self) -> Bools:
        return self.estimate.is_estimable(self.basis.to_user) & self.basis.to_user.any(axis=1)

    @cached_property
    def cov(self) -> Floats:
        return np.where(np.outer(self.known, self.known), self.basis.user_cov(self.estimate.cov), np.nan)

    @cached_property
    def bse(self) -> Floats:
        return np.sqrt(np.maximum(np.diag(self.cov), 0))

    @property
    def tvalues(self) -> Floats:
        return self.params / np.where(self.bse > 0, self.bse, np.nan)

    @property
    def log_pvalues(self) -> Floats:
        return self.log_p(self.tvalues**2, 1)

    def log_p(self, statistic: Any, df: Any) -> Any:
        """ln p of a Wald statistic."""
        df_resid = self.estimate.df_tests
        return f_logsf(statistic / df, df, df_resid) if df_resid else chi2_logsf(statistic, df)

    def conf_int(self, alpha: float) -> Floats:
        reach = quantile(alpha, self.estimate.df_tests or np.inf) * self.bse
        return np.column_stack([self.params - reach, self.params + reach])

    def t_test(self, hypothesis: Any, use_t: bool | None) -> ContrastResults:
        """Each constraint by itself, in any form that statsmodels takes."""
        matrix, values = self._constraints(hypothesis)
        effect, sd = matrix @ self.params, np.sqrt(np.diag(self._cov_of(matrix)))
        statistic = (effect - values) / np.where(sd > 0, sd, np.nan)
        if self._small_sample(use_t):
            return ContrastResults(effect=effect, t=statistic, sd=sd, df_denom=self.estimate.df_tests)
        return ContrastResults(
            effect=effect, statistic=statistic, sd=sd, df_denom=np.inf, distribution="norm"
        )

    def wald_test(self, hypothesis: Any, use_f: bool | None) -> ContrastResults:
        """All the constraints at once."""
        statistic, df = self.wald(*self._constraints(hypothesis))
        if not df:
            raise UnavailableError(
                "These constraints have no variance in this fit, so they cannot be tested."
            )
        if use_f or self._small_sample(use_f):
            # With a known dispersion the denominator has infinite degrees of freedom, which SciPy's F lacks.
            return ContrastResults(F=statistic / df, df_denom=self.estimate.df_tests or 1e10, df_num=df)
        return ContrastResults(
            chi2=statistic, df_denom=df, statistic=statistic, distribution="chi2", distargs=(df,)
        )

    def wald(self, matrix: Floats, values: Floats | float = 0.0) -> tuple[float, int]:
        """The statistic and its degrees of freedom."""
        cov = self._cov_of(matrix)
        # Scaling first keeps the rank free of the features' units.
        sd = np.sqrt(np.maximum(np.diag(cov), 1e-300))
        root = inverse_root(cov / np.outer(sd, sd))
        if self.estimate.cov_type == "cluster" and root.rank < np.linalg.matrix_rank(matrix):
            raise UnavailableError("There are too few clusters to test so many constraints at once.")
        return float(((((matrix @ self.params - values) / sd) @ root.inverse) ** 2).sum()), int(root.rank)

    def _small_sample(self, asked: bool | None) -> bool:
        return self.estimate.df_tests is not None and asked is not False

    def _constraints(self, hypothesis: Any) -> tuple[Floats, Floats]:
        try:
            parsed = FormulaManager().get_linear_constraints(hypothesis, list(self.names))
        except Exception as error:
            raise OptionError(f"The hypothesis cannot be read: {error}") from error
        return np.asarray(parsed.constraint_matrix), np.ravel(parsed.constraint_values)

    def _cov_of(self, matrix: Floats) -> Floats:
        directions = matrix @ self.basis.to_user
        if matrix[:, list(self.basis.aliased)].any() or not self.estimate.is_estimable(directions).all():
            unknown = [
                name for name, bad in zip(self.names, matrix.any(axis=0) & ~self.known, strict=True) if bad
            ]
            raise UnavailableError(
                f"These rows cannot determine {', '.join(unknown)}, so this cannot be tested."
            )
        if np.isnan(self.estimate.cov).any():
            raise UnavailableError(
                "There are too few rows or clusters to measure the uncertainty of this model."
            )
        return directions @ self.estimate.cov @ directions.T
