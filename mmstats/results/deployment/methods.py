"""The methods of a result that hand it over, and watch it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.checks import require_probability, require_whole
from mmstats.encoding import as_frame, is_dask_frame
from mmstats.errors import OptionError
from mmstats.results.bands import bands
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.results.deployment.reasons import reasons_table
from mmstats.results.deployment.scorecard import Scorecard
from mmstats.scoring.development import Development
from mmstats.scoring.model import require_given
from mmstats.scoring.rows import ScoredRows
from mmstats.scoring.snapshot import Snapshot

MAX_REASONS = 100
# Dates or numbers with many values are cut into so many periods.
_PERIODS = 12


class Deployable(ABC):
    record: Any

    @abstractmethod
    def _development(self, what: str) -> Development: ...

    def scorecard(self, pdo: float = 20, base_points: float = 600, base_odds: float = 50) -> Scorecard:
        """A logistic model of bins and factors as whole points. At ``base_points`` the odds against the event
        are ``base_odds``, and every ``pdo`` points double them."""
        return Scorecard(self.record, pdo, base_points, base_odds)

    def reasons(self, new: Any, n: int = 4, unseen: str = "error", **given: Any) -> pd.DataFrame:
        """For each row, the ``n`` terms that raise its prediction most: ``reason_1`` and so on, and then
        ``cost_1`` and so on.

        A cost is on the scale of the linear predictor, from the term's average in the fit's rows. A row with
        fewer such terms has None. Terms that contain one another count as one, and a segment is a reason too.
        ``given`` is as for `predict`.
        """
        require_given("reasons", given)
        if require_whole("n", n) > MAX_REASONS:
            raise OptionError(f"n may be at most {MAX_REASONS}, not {n}.")
        return reasons_table(
            self.record, self.record.scoring.encode(new, only_needed=True, unseen=unseen, **given), n
        )

    def to_sql(
        self,
        table: str | Sequence[str] = "data",
        dialect: str = "duckdb",
        column: str = "prediction",
        unseen: str = "nan",
    ) -> str:
        """One SELECT that gives the columns of ``table`` and the prediction, in any dialect that sqlglot
        knows.

        It gives NULL where `predict` refuses a row or gives NaN. ``unseen="pooled"`` is as in `predict`.
        """
        from mmstats.scoring.sql.query import to_sql  # noqa: PLC0415

        return to_sql(self.record.scoring, table, dialect, column, unseen)

    def evaluate(self, new: Any, by: str | None = None, alpha: float = 0.05, **given: Any) -> Evaluation:
        """How the model does on new rows, beside its development, with ``alarms`` for what has changed.

        Without a response it gives stability alone. ``by`` names a column, such as a quarter, to show the
        trend over. New groups and levels are pooled, and counted. ``given`` may hold `predict`'s ``offset``,
        ``exposure`` and ``groups``.
        """
        require_given("evaluate", given)
        require_probability("alpha", alpha)
        if (record := self.record).is_one_of_several:
            raise OptionError(
                "evaluate() takes the whole result, not one of its models. With groups, its by_segment has "
                "each model."
            )
        if is_dask_frame(new):
            raise OptionError(
                "evaluate() takes rows in memory. Pass a sample, as new.sample(frac=0.1).compute()."
            )
        old = self._development("evaluate()").snapshot
        rows = ScoredRows.of(record.scoring, as_frame(new), unseen="pooled", **given).predictable()
        periods = {}
        if by is not None:
            whole = replace(rows, kept=np.arange(len(rows.whole)))
            codes, names, _ = bands(whole.column(by, "by"), np.ones(len(rows.whole)), _PERIODS)
            for code, period in enumerate(names):
                periods[str(period)] = Snapshot.of(record.scoring, rows.within(codes == code), old)
        name = by if by is None or isinstance(by, str) else str(getattr(by, "name", None) or "period")
        return Evaluation(record, old, Snapshot.of(record.scoring, rows, old), periods, name, alpha)
