"""What one model consists of."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.inference.unpruned import UnprunedFit
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results.context import Context
from mmstats.single import ModelFit


@dataclass(frozen=True)
class ModelRecord:
    """``groups`` are those whose rows the model was fitted on; None means all rows. ``estimate`` is None when
    there are more columns than rows.

    The last two are computed from the rows on demand. ``unpruned`` is the estimate seen as a model of its
    own. ``null`` holds the intercept, log-likelihood and deviance of the model without features.
    """

    context: Context
    fit: ModelFit
    estimate: UnprunedFit | None
    groups: tuple[int, ...] | None = None
    unpruned: ModelFit | None = None
    null: tuple[float, float, float] | None = None

    @property
    def units(self) -> Ints:
        """Units for a pass over the model's rows."""
        groups = np.arange(len(self.context.totals.count))
        return np.zeros_like(groups) if self.groups is None else np.where(np.isin(groups, self.groups), 0, -1)

    def total(self, values: Floats) -> float:
        """Add up one number a group over the model's groups."""
        return float(values.sum() if self.groups is None else values[list(self.groups)].sum())

    @property
    def is_unpruned(self) -> bool:
        """Whether the coefficients that predict are the estimate's."""
        return self.estimate is not None and np.array_equal(self.fit.coefs, self.estimate.coefs)


def model_records(context: Context, fit: MultilevelFit) -> list[ModelRecord]:
    """A record for each model of a fit with groups."""
    models = zip(fit.models, fit.estimates, fit.partition.parts, strict=True)
    return [ModelRecord(context, model, estimate, groups) for model, estimate, groups in models]
