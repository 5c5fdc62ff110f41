"""What the results with several models share."""

from abc import abstractmethod
from typing import TypeVar

import numpy as np
import pandas as pd

from mmstats.caching import cached_property
from mmstats.display.document import Summary
from mmstats.errors import OptionError
from mmstats.records.record import SeveralRecord
from mmstats.records.training import Training
from mmstats.results.adapter.result import ModelResult
from mmstats.results.base import Result
from mmstats.results.everyday.source import Inferred
from mmstats.results.single.result import tidy_models

R = TypeVar("R", bound=SeveralRecord)
T = TypeVar("T", bound=Training)


class SeveralModels(Result[R, T]):
    """Models labelled M1, M2, ..., the largest first."""

    def __init__(self, record: R, training: T | None = None) -> None:
        super().__init__(record, training)
        self.n_models, self.labels = len(record.models), record.scoring.labels
        self.nobs = int(record.totals.lines.sum())
        self.llf, self.log_evidence, self.converged = record.llf, record.log_evidence, record.converged

    @cached_property
    def models(self) -> dict[str, ModelResult]:
        """Each model as a result of its own, by label."""
        return {label: self._model(m) for m, label in enumerate(self.labels)}

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients that predict: a row a column of the design, and a column a model."""
        return pd.DataFrame(self.record.scoring.coefs.T, self.design.columns, self.labels, copy=True)

    def bounds(self, alpha: float | None = None) -> tuple[int, int]:
        """Lower and upper bounds on how many models of this size and precision could all be told apart.

        The thesis's bounds are for coefficients of one length with one variance. So this is an approximation:
        it takes the longest model's standardised coefficients, and the models' average precision.
        """
        return self.record.bounds(alpha)

    def summary(self, alpha: float | None = None, *, exponentiate: bool = False) -> Summary:
        if alpha is not None:
            raise OptionError(
                "The summary of several models shows no intervals, so it takes no alpha. Use tidy(alpha) or "
                "models['M1'].summary(alpha). The level of the tests is set by fit(..., alpha=...)."
            )
        return self._with_ratios(self._summary(), self.options.alpha) if exponentiate else self._summary()

    def tidy(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """A row for each coefficient of each model, with the test and interval of its ``unpruned``
        estimate."""
        table = tidy_models(list(self.models.values()), alpha, exponentiate)
        table.insert(0, "model", np.repeat(self.labels, len(self.design.columns)))
        return table

    def _effects(self, alpha: float) -> pd.DataFrame:
        tables = {label: model._effects(alpha) for label, model in self.models.items()}
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    def _each_inferred(self, what: str) -> dict[str, Inferred]:
        return {label: model._each_inferred(what)["M1"] for label, model in self.models.items()}

    @abstractmethod
    def _model(self, m: int) -> ModelResult: ...

    @abstractmethod
    def _summary(self) -> Summary: ...
