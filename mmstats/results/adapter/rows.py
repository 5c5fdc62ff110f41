"""The methods of ``GLMResults`` that look at single rows: residuals, influence, margins and their plots."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg
from statsmodels.genmod.generalized_linear_model import GLM, GLMResults
from statsmodels.stats.outliers_influence import GLMInfluence

from mmstats.arrays import Floats
from mmstats.caching import cached_property
from mmstats.encoding import Encoded
from mmstats.errors import UnavailableError
from mmstats.records.training import encode_sample
from mmstats.results.adapter.arguments import either
from mmstats.results.single.result import SingleResult


class _Influence(GLMInfluence):
    """statsmodels' own changes of the coefficients would ignore the prior."""

    def __init__(
        self, results: GLMResults, residual: Floats, hat: Floats, change: Floats, edf: float
    ) -> None:
        super().__init__(results, resid=residual, hat_matrix_diag=hat)
        self.k_vars, self._change = max(edf, 1e-9), change

    @property
    def d_params(self) -> Floats:
        return self._change


class RowMethods(SingleResult, GLMResults):
    """statsmodels does the work where it is right, on a plain ``GLMResults`` with our coefficients."""

    @cached_property
    def model(self) -> GLM:
        """A statsmodels GLM of this model's rows. Its offset includes the log of the exposure, and the
        effects of coded factors."""
        rows = self._rows
        assert rows.y is not None
        endog: Any = pd.Series(rows.y, rows.index, name=self.design.response)
        if rows.trials is not None:
            endog = pd.DataFrame(
                {"successes": rows.y * rows.trials, "failures": (1 - rows.y) * rows.trials}, rows.index
            )
        exog = pd.DataFrame(rows.x, rows.index, self.params.index, copy=False)
        weights = {"freq_weights": rows.freq_weights, "var_weights": rows.var_weights}
        offset = rows.offset + self.record.scoring.level_effects(rows)
        model = GLM(endog, exog, self.family, offset=offset if offset.any() else None, **weights)
        model.df_model, model.df_resid = self.df_model, self.df_resid
        return model

    @property
    def fittedvalues(self) -> pd.Series:
        """The expected response of the rows used."""
        return self._series(self.mu)

    @cached_property
    def mu(self) -> Floats:
        return self.record.scoring.predict_encoded(self._rows).to_numpy()

    @property
    def null(self) -> Floats:
        """The fitted values of the model without features."""
        return self.record.family.mean(self._null.intercept + self._rows.offset)

    @property
    def resid_response(self) -> pd.Series:
        """In the response's own units: a proportion's is a proportion, and two columns' is in successes."""
        is_counts = len(self.design.outcome.parts) == 2
        return self._series(self._plain.resid_response if is_counts else self.model.endog - self.mu)

    @property
    def resid_pearson(self) -> pd.Series:
        return self._series(self._plain.resid_pearson)

    @property
    def resid_deviance(self) -> pd.Series:
        return self._series(self._plain.resid_deviance)

    @property
    def resid_anscombe_scaled(self) -> pd.Series:
        return self._series(self._plain.resid_anscombe_scaled)

    @property
    def resid_anscombe_unscaled(self) -> pd.Series:
        return self._series(self._plain.resid_anscombe_unscaled)

    @property
    def resid_working(self) -> pd.Series:
        """On the scale of the linear predictor. (statsmodels multiplies it by the trials, twice.)"""
        return self._series((self.model.endog - self.mu) * self.family.link.deriv(self.mu))

    def llf_scaled(self, scale: float | None = None) -> float:
        """The log-likelihood at another dispersion."""
        return self.llf if scale is None else self._plain.llf_scaled(scale)

    def get_hat_matrix_diag(self, observed: bool = True) -> Floats:
        """Each row's leverage. The prior is allowed for, so they add up to the effective degrees of
        freedom."""
        return self._leverage(observed)[0]

    def get_influence(self, observed: bool = True) -> GLMInfluence:
        """What leaving out each line of data would do to ``params``, in one step and with the prior held."""
        rows = self._rows
        hat, gain = self._leverage(observed)
        score = (
            self._weight * self.record.family.row_terms(self.record.scoring.eta(rows), self.model.endog).score
        )
        residual = self._plain.resid_pearson * np.sqrt(self.model.freq_weights / self.scale)
        change = gain * (score / np.maximum(1 - hat, 1e-12))[:, None]
        return _Influence(self._plain, residual, hat, change, self.df_model + 1)

    def get_margeff(self, *args: Any, **kwargs: Any) -> Any:
        """Marginal effects of the unpruned fit's columns, with statsmodels' arguments."""
        uses = Counter(
            name
            for term in self.design.terms
            for name in term.variables
            for _ in range(term.width if term.numeric else 1)
        )
        if shared := [name for name, count in uses.items() if count > 1] + [
            term.name for term in self.design.terms if len(term.variables) > 1
        ]:
            raise UnavailableError(
                f"statsmodels' margins would move one column of {shared[0]} and hold the others. Use "
                "margins()."
            )
        if self._rows.offset.any() or self.design.coded:
            raise UnavailableError(
                "statsmodels' margins ignore an offset or exposure, and a coded factor. Use margins()."
            )
        return self._textbook("Margins").get_margeff(*args, **kwargs)

    def score_test(self, *args: Any, **kwargs: Any) -> Any:
        """statsmodels' score test, at the unpruned fit."""
        if self.unpruned.cov_type != "nonrobust":
            raise UnavailableError("The score test would ignore the robust covariance. Use wald_test.")
        return self._textbook("The score test").score_test(*args, **kwargs)

    def plot_added_variable(self, *args: Any, **kwargs: Any) -> Any:
        """statsmodels' plot, for the unpruned fit."""
        return self._textbook("This plot").plot_added_variable(*args, **kwargs)

    def plot_partial_residuals(self, *args: Any, **kwargs: Any) -> Any:
        """statsmodels' plot, for the unpruned fit."""
        return self._textbook("This plot").plot_partial_residuals(*args, **kwargs)

    def plot_ceres_residuals(self, *args: Any, **kwargs: Any) -> Any:
        """statsmodels' plot, for the unpruned fit."""
        return self._textbook("This plot").plot_ceres_residuals(*args, **kwargs)

    def get_distribution(
        self,
        new: Any = None,
        exposure: Any = None,
        offset: Any = None,
        var_weights: Any = 1.0,
        n_trials: Any = 1.0,
        *,
        exog: Any = None,
    ) -> Any:
        """The frozen SciPy distribution of each row's response, at ``params``."""
        if not hasattr(self.family, "get_distribution"):
            raise UnavailableError(f"SciPy has no {self.record.family.title} distribution.")
        mean = self.predict(either(new=new, exog=exog), offset=offset, exposure=exposure).to_numpy()
        trials = {"n_trials": n_trials} if self.record.family.has_trials else {}
        return self.family.get_distribution(mean, self.scale, var_weights=var_weights, **trials)

    @cached_property
    def _rows(self) -> Encoded:
        return encode_sample(self._sample("This method"), self._own_rows())

    @property
    def _weight(self) -> Floats:
        return self.model.iweights * self.model.n_trials

    @cached_property
    def _plain(self) -> GLMResults:
        width = len(self.params)
        cov = (
            np.full((width, width), np.nan)
            if self.record.model.estimate is None
            else self.cov_params().to_numpy()
        )
        return GLMResults(self.model, self.params.to_numpy(), cov / self.scale, self.scale, use_t=self.use_t)

    def _textbook(self, what: str) -> GLMResults:
        """The unpruned fit as statsmodels would hold it, for its methods that need a plain case."""
        if (self._weight != 1).any():
            raise UnavailableError(
                f"{what} in statsmodels would mistreat weights or trials. Fit one row a case."
            )
        if self.unpruned.bse.isna().any() or self.unpruned.inference.estimate.separated:
            raise UnavailableError(
                f"{what} needs a maximum-likelihood estimate of every coefficient: see warnings."
            )
        return self.unpruned._plain

    def _leverage(self, observed: bool) -> tuple[Floats, Floats]:
        """The hat values, and how each row's score moves the coefficients."""
        rows = self._rows
        family, training = self.record.family, self._training("Leverage")
        basis, matrix = training.problem.basis, training.fit.leverage
        z, eta = basis.columns(rows.x), self.record.scoring.eta(rows)
        expected = weight = self._weight * family.row_terms(eta, self.model.endog).weight
        if observed:
            weight = self._weight * family.observed_weight(eta, self.model.endog)
            matrix = linalg.solve(np.eye(len(matrix)) + matrix @ (z.T * (weight - expected)) @ z, matrix)
        gain = z @ matrix.T
        return weight * np.vecdot(gain, z), gain @ basis.to_user.T

    def _series(self, values: Floats) -> pd.Series:
        return pd.Series(np.asarray(values), self._rows.index)
