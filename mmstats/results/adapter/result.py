"""One model as a ``GLMResults``, with statsmodels' attributes, and its arguments beside our own."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.checks import require_choice
from mmstats.display.document import Summary
from mmstats.encoding import Encoded
from mmstats.errors import DataError, OptionError, UnavailableError
from mmstats.records.record import SingleRecord
from mmstats.records.training import ModelTraining
from mmstats.results.adapter.arguments import either, refuse
from mmstats.results.adapter.families import statsmodels_family
from mmstats.results.adapter.rows import RowMethods
from mmstats.results.adapter.tests import TestMethods
from mmstats.results.parts import COVARIANCES
from mmstats.results.prediction import Prediction
from mmstats.scoring.model import require_given

_INSTEAD = "Leave it out, and work on the frame that tidy() or predict() gives."


@dataclass(frozen=True)
class _Matrix:
    """New rows that are already columns of the design."""

    values: Any


class ModelResult(TestMethods, RowMethods):
    """One generalised linear model: a statsmodels ``GLMResults`` with evidence-based selection.

    ``params`` are the estimates that predict: shrunken, and exactly 0 for a dropped term. ``bse``,
    ``pvalues``, ``conf_int`` and all tests are those of ``unpruned``, the maximum-likelihood fit, because
    intervals computed after selection are too short. ``df_model`` and the information criteria use
    effective degrees of freedom. A model of some groups takes its tests from their partial pooling instead.

    Attributes
    ----------
    params
        The coefficients that predict, by column of the design.
    nobs, scale, converged
        The number of lines of data used, the dispersion, and whether the fit converged.
    log_evidence
        The log marginal likelihood.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age + dependents", credit)
    >>> result.selected
    ['duration_months', 'age']
    >>> float(result.params["dependents"]), float(result.pvalues["dependents"].round(2))
    (0.0, 0.7)
    """

    def __init__(self, record: SingleRecord, training: ModelTraining | None = None) -> None:
        # GLMResults.__init__ wants the design matrix, which is built here only if a method needs it.
        super().__init__(record, training)
        self.family = statsmodels_family(record.family)
        self.k_constant = int(record.columns.has_constant)
        self.method = "Newton" if record.model.is_unpruned else "ARD"
        self.fit_history = {"iteration": record.model.measures.passes}
        self.use_t = record.model.estimate is not None and record.model.estimate.df < np.inf
        self.cov_kwds = {
            "use_t": self.use_t,
            "description": f"Standard errors are {COVARIANCES[self.cov_type]}.",
        }

    @property
    def pearson_chi2(self) -> float:
        return self.record.model.measures.pearson

    @property
    def llnull(self) -> float:
        return self._null.llf

    @property
    def null_deviance(self) -> float:
        return self._null.deviance

    @property
    def bic_deviance(self) -> float:
        return self.deviance - self.df_resid * np.log(self.record.model.rows)

    def info_criteria(self, crit: str, scale: float | None = None, dk_params: float = 0) -> float:
        """One of "aic", "bic" or "qaic". An estimated negative binomial alpha counts as a parameter."""
        return super().info_criteria(crit, scale, dk_params + self.design.family.needs_shape)

    def pseudo_rsquared(self, kind: str = "cs") -> float:
        """McFadden's ("mcf") or Cox and Snell's ("cs") measure. Frequency weights count as repeated rows."""
        value = super().pseudo_rsquared(kind)
        if kind.lower().startswith("mcf"):
            return value
        return -np.expm1(2 * (self.llnull - self.llf) / self.record.model.rows)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Intervals around the unpruned estimates."""
        # summary_col reads params, bse and pvalues as one fit's. It has no hook, so only its call shows it.
        if (
            sys._getframe(1).f_globals.get("__name__") == "statsmodels.iolib.summary2"
            and self.unpruned is not self
        ):
            raise UnavailableError(
                "This table would put the unpruned fit's errors and stars on shrunken coefficients. Pass "
                "result.unpruned, as in summary_col([result.unpruned])."
            )
        return super().conf_int(alpha)

    def summary(
        self,
        alpha: float | None = None,
        *,
        exponentiate: bool = False,
        title: str | None = None,
        **unsupported: Any,
    ) -> Summary:
        """A report in the manner of R. With ``alpha``, it also shows intervals at that level, and with
        ``exponentiate`` odds or rate ratios.

        Names come from the formula, so statsmodels' ``yname`` and ``xname`` are refused.
        """
        refuse(_INSTEAD, **unsupported)
        summary = super().summary(alpha, exponentiate=exponentiate)
        return summary if title is None else replace(summary, title=str(title))

    summary2 = summary

    def predict(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        exog: Any = None,
        transform: bool = True,
        **given: Any,
    ) -> pd.Series:
        """The expected response of each row of ``new`` (or ``exog``); of the rows used, if it is left out.

        ``given`` may hold ``offset``, ``exposure`` and ``which``. With ``transform=False``, the rows are a
        design matrix with the columns of ``params``.
        """
        require_given("predict", given, "which")
        return super().predict(_rows(new, exog, transform), unseen, **given)

    def get_prediction(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        exog: Any = None,
        transform: bool = True,
        which: str | None = None,
        row_labels: Any = None,
        **given: Any,
    ) -> Prediction:
        """Like `predict`, with intervals: call ``summary_frame()`` or ``conf_int()`` on what comes back."""
        refuse(
            _INSTEAD, average=given.pop("average", None) or None, agg_weights=given.pop("agg_weights", None)
        )
        require_given("get_prediction", given)
        require_choice("which", which, ("mean", "linear", None))
        found = super().get_prediction(_rows(new, exog, transform), unseen, **given)
        if row_labels is not None:
            if not hasattr(row_labels, "__len__") or len(row_labels) != len(found.index):
                raise OptionError(f"row_labels must hold a label for each of the {len(found.index):,} rows.")
            found = replace(found, index=pd.Index(list(row_labels)))
        return replace(found.linpred if which == "linear" else found, generic_names=which is not None)

    def save(self, path: Any = None, remove_data: bool = False, *, fname: Any = None) -> None:
        """Write the model to a JSON file, without its rows. `mmstats.load` reads it.

        As in statsmodels, ``remove_data=True`` also makes this result let go of its rows.
        """
        super().save(either(path=path, fname=fname))
        if remove_data:
            self.remove_data()

    def _encode(self, new: Any, **given: Any) -> Encoded:
        if not isinstance(new, _Matrix):
            return super()._encode(new, **given)
        design, roles = self.design, ("offset", "exposure")
        if design.coded:
            raise OptionError(
                "A factor that is held as codes has no columns, so transform=False cannot give it."
            )
        needed = {role for role in roles if role in design.roles} | ({"offset"} if design.offsets else set())
        if {role for role in (*roles, "groups") if given.get(role) is not None} != needed:
            wanted = " and ".join(f"{role}=" for role in sorted(needed)) or "no offset or exposure"
            raise OptionError(f"With transform=False, this model takes {wanted}, as it was fitted.")
        matrix, columns = new.values, list(design.columns)
        if isinstance(matrix, pd.DataFrame) and set(matrix.columns) == set(columns):
            matrix = matrix[columns]
        try:
            x, offset = np.array(matrix, dtype=float, ndmin=2), np.zeros(1)
            if x.shape[1:] != (len(columns),):
                raise ValueError(f"its shape is {x.shape}")
            for role in needed:
                values = np.broadcast_to(np.asarray(given[role], dtype=float), len(x))
                with np.errstate(divide="ignore", invalid="raise"):
                    offset = offset + (np.log(values) if role == "exposure" else values)
        except (TypeError, ValueError, FloatingPointError) as error:
            raise DataError(
                f"With transform=False, give a matrix of numbers with the {len(columns)} columns of params, "
                f"and any offset or exposure for each of its rows ({error})."
            ) from None
        complete = np.isfinite(x).all(axis=1) & (offset < np.inf)
        index = matrix.index if isinstance(matrix, pd.DataFrame) else pd.RangeIndex(len(x))
        return Encoded(index, np.where(complete[:, None], x, 0), complete, np.where(complete, offset, 0))

    def _var_weights(self, new: Any, encoded: Encoded) -> Any:
        return super()._var_weights(None if isinstance(new, _Matrix) else new, encoded)


def _rows(new: Any, exog: Any, transform: bool) -> Any:
    rows = either(new=new, exog=exog)
    return rows if transform or rows is None else _Matrix(rows)
