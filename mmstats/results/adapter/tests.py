"""The tests and intervals of ``GLMResults``, answered by the unpruned fit."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.genmod.generalized_linear_model import GLMResults
from statsmodels.stats.contrast import ContrastResults, MultiCompResult, WaldTestResults, t_test_multi

from mmstats.arrays import Floats
from mmstats.errors import OptionError, UnavailableError
from mmstats.formula.constraints import read_constraints
from mmstats.results.adapter.arguments import refuse
from mmstats.results.single.result import SingleResult

_INSTEAD = "Choose the covariance with fit(..., cov_type=...)."
# Stands in for the infinite degrees of freedom of a known dispersion, which SciPy's F lacks.
_ENDLESS_DF = 1e10


class TestMethods(SingleResult, GLMResults):
    """The inherited versions would test the shrunken estimates, and call a dropped term certainly zero."""

    __test__ = False

    @property
    def bse(self) -> pd.Series:
        """Standard errors of the unpruned estimates."""
        return pd.Series(self.inference.bse, self.params.index)

    @property
    def tvalues(self) -> pd.Series:
        """The unpruned estimates over their standard errors."""
        return pd.Series(self.inference.tvalues, self.params.index)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values: from Student's t, unless the family's variance is taken as known."""
        return pd.Series(np.exp(self.inference.log_pvalues), self.params.index)

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        return self.cov_params() / self.scale

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals around the unpruned estimates."""
        return pd.DataFrame(self.inference.conf_int(alpha), self.params.index)

    def cov_params(
        self,
        r_matrix: Any = None,
        column: Any = None,
        scale: Any = None,
        cov_p: Any = None,
        other: Any = None,
    ) -> Any:
        """The covariance of the unpruned estimates."""
        if cov_p is None:
            cov_p = self.inference.cov * (1 if scale is None else scale / self.scale)
        cov = super().cov_params(r_matrix, column, None, np.asarray(cov_p), other)
        whole = r_matrix is None and column is None
        return pd.DataFrame(cov, self.params.index, self.params.index) if whole else cov

    def t_test(self, r_matrix: Any, cov_p: Any = None, use_t: bool | None = None) -> ContrastResults:
        """Test linear constraints one by one, such as ``"x1 = 0, x2 = x3"``."""
        refuse(_INSTEAD, cov_p=cov_p)
        wald, (matrix, values) = self.inference, read_constraints(r_matrix, self.design.columns)
        effect, sd = matrix @ wald.estimate.coefs, np.sqrt(np.diag(wald.cov_of(matrix)))
        statistic = (effect - values) / np.where(sd > 0, sd, np.nan)
        if self.use_t and use_t is not False:
            return ContrastResults(
                effect=effect, t=statistic, sd=sd, df_denom=_one_or_each(wald.estimate.degrees(matrix))
            )
        return ContrastResults(
            effect=effect, statistic=statistic, sd=sd, df_denom=np.inf, distribution="norm"
        )

    def wald_test(
        self,
        r_matrix: Any,
        cov_p: Any = None,
        invcov: Any = None,
        use_f: bool | None = None,
        df_constraints: Any = None,
        scalar: bool = True,
    ) -> ContrastResults:
        """Test linear constraints together."""
        refuse(_INSTEAD, cov_p=cov_p, invcov=invcov, df_constraints=df_constraints)
        constraints = read_constraints(r_matrix, self.design.columns)
        if use_f or (self.use_t and use_f is None):
            statistic, df, df_denom = self.inference.f_test(*constraints)
            return ContrastResults(F=statistic, df_denom=min(df_denom, _ENDLESS_DF), df_num=df)
        statistic, df = self.inference.joint(*constraints)
        return ContrastResults(
            chi2=statistic, df_denom=df, statistic=statistic, distribution="chi2", distargs=(df,)
        )

    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Any = None,
        combine_terms: Any = None,
        scalar: bool = True,
    ) -> WaldTestResults:
        """A test for each term. One that the rows cannot determine gets NaN."""
        identity = np.eye(len(self.inference.names))
        own = [(term.name, identity[term.start : term.stop]) for term in self.design.terms]
        tests = [(name, matrix) for name, matrix in own if len(matrix) > skip_single]
        for part in combine_terms or ():
            tests.append((part, np.vstack([identity[:0], *(matrix for name, matrix in own if part in name)])))
        rows = {}
        for name, matrix in [*tests, *(extra_constraints or ())]:
            try:
                test = self.wald_test(matrix)
                df = test.df_num if self.use_t else test.df_denom
                rows[name] = test.statistic, float(test.pvalue), df, test.df_denom
            except UnavailableError:
                rows[name] = (np.nan, np.nan, 0, np.nan)
        table = pd.DataFrame.from_dict(
            rows, "index", columns=["statistic", "pvalue", "df_constraint", "df_denom"]
        )
        if not self.use_t:
            del table["df_denom"]
        return WaldTestResults(None, "F" if self.use_t else "chi2", None, table=table)

    def t_test_pairwise(
        self, term_name: str, method: Any = "hs", alpha: float = 0.05, factor_labels: Any = None
    ) -> MultiCompResult:
        """Compare all pairs of a factor's levels, with an adjustment for their number."""
        if (effect := self.design.layout.main_effect(term_name)) is None:
            raise OptionError(
                f"{term_name!r} is not a factor with a term of its own in {self.design.formula!r}."
            )
        start, coding = effect
        levels = self.design.factor_levels[term_name] if factor_labels is None else factor_labels
        if len(levels) != len(coding):
            raise OptionError(f"{term_name} has {len(coding)} levels, but {len(levels)} labels were given.")
        pairs = list(combinations(range(len(levels)), 2))
        contrasts = np.zeros((len(pairs), len(self.params)))
        contrasts[:, start : start + coding.shape[1]] = [coding[j] - coding[i] for i, j in pairs]
        labels = [f"{levels[j]}-{levels[i]}" for i, j in pairs]
        frame = t_test_multi(self, contrasts, method=method, alpha=alpha, contrast_names=labels)
        return MultiCompResult(
            result_frame=frame,
            contrasts=contrasts,
            term=term_name,
            contrast_labels=labels,
            term_encoding_matrix=coding,
        )


def _one_or_each(df: Floats) -> Floats | float:
    """statsmodels has one number, which stays so where the constraints agree."""
    return float(df[0]) if (df == df[0]).all() else df
