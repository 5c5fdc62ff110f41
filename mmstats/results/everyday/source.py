"""What these tables read of a result."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Bools, Floats
from mmstats.caching import cached_property
from mmstats.inference.nested import Constrained
from mmstats.inference.wald import Wald
from mmstats.records.record import Record, SingleRecord

# As in tidy(), after the estimate that predicts.
INFERRED = ("unpruned", "std_error", "pvalue", "conf_low", "conf_high")


@dataclass(frozen=True, eq=False)
class Inferred:
    """A record with its tests of whole terms, and the estimate that the other tests are about: the unpruned
    one or, with groups, the common one. With the rows at hand, that can be ``refit`` under constraints."""

    record: Record
    wald: Wald
    refit: Constrained | None

    @property
    def is_plain(self) -> bool:
        """Whether it is the fit that R's glm gives, with the family's own variance."""
        record, estimate = self.record, self.wald.estimate
        return (
            isinstance(record, SingleRecord)
            and not (
                record.options.select or estimate.is_pooled or record.design.coded or record.totals.sampled
            )
            and estimate.cov_type == "nonrobust"
        )

    @cached_property
    def null(self) -> Floats:
        """The directions (columns × any number) in which the coefficients are not determined."""
        parts = (self.record.columns.aliases, self.wald.estimate.null)
        return np.hstack(
            [np.zeros((len(self.wald.names), 0)), *(each.toarray() for each in parts if each is not None)]
        )

    def is_estimable(self, rows: Floats, rounding: float = 1e-7) -> Bools:
        """Whether the data determine each of these combinations (rows × columns) of the coefficients."""
        return (np.abs(rows @ self.null) <= rounding * (np.abs(rows) @ np.abs(self.null))).all(axis=1)

    def of_rows(self, rows: Floats, alpha: float) -> dict[str, Floats]:
        """The columns `INFERRED`, of combinations of the coefficients. One that the rows do not determine has
        only its value."""
        table = self.wald.of_rows(rows * ~np.isin(np.arange(rows.shape[1]), self.wald.aliased), alpha)
        table[1:, ~self.is_estimable(rows)] = np.nan
        return dict(zip(INFERRED, table, strict=True))
