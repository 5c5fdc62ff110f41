"""A model on new rows, beside its development."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mmstats.caching import cached_property
from mmstats.display.document import Summary
from mmstats.display.numbers import format_number
from mmstats.display.plots.actuals import banded_lines
from mmstats.display.plots.canvas import Target
from mmstats.display.plots.choosing import Plots, choose
from mmstats.display.plots.monitoring import stability_bars, trend_panels
from mmstats.errors import UnavailableError
from mmstats.records.record import Record
from mmstats.results.deployment import alarms
from mmstats.results.deployment.drift import LEVELS, RANKINGS, performance_table, stability_table
from mmstats.results.deployment.summary import TITLES, summarise_evaluation
from mmstats.scoring.snapshot import SCORE, Snapshot

_ALL, _SEGMENTS, _BANDS = range(3)
_SHOWN = ["development", "estimate", "conf_low", "conf_high"]


class Evaluation:
    """What ``evaluate()`` returns. It prints as its summary.

    The tables of performance are empty without a response. Their ``development`` figures are of the fit's own
    rows, which flatter it.

    Attributes
    ----------
    n_rows, n_scored
        The new rows, and how many of them could be predicted.
    """

    def __init__(
        self,
        record: Record,
        old: Snapshot,
        new: Snapshot,
        periods: Mapping[str, Snapshot],
        by: str | None,
        alpha: float,
    ) -> None:
        self.record, self.alpha, self.by = record, alpha, by
        self.n_rows, self.n_scored = int(new.total), int(new.scored)
        self._old, self._new, self._periods = old, new, periods

    @cached_property
    def alarms(self) -> list[str]:
        """What has changed by more than chance, and by enough to matter, in plain sentences. Empty when all
        is well."""
        found: list[str] = []
        if self._new.performance:
            parts = (
                [self._sets(_SEGMENTS).assign(where=lambda table: "in segment " + table["set"])]
                if self.record.scoring.pooled is not None
                else []
            )
            parts.append(
                self._sets(_BANDS).assign(where=lambda table: "where the prediction is " + table["set"])
            )
            parts += [
                self._table(each, _ALL).assign(where=f"where {self.by} is {name}")
                for name, each in self._periods.items()
                if each.performance
            ]
            found += alarms.of_performance(
                self._table(self._new, _ALL).set_index("measure"), pd.concat(parts)
            )
        return [*found, *alarms.of_stability(self.stability)]

    @property
    def overall(self) -> pd.DataFrame:
        """A row a measure, as in `cross_validate`: its ``development`` figure, and its ``estimate`` on the
        new rows with an interval."""
        return self._table(self._new, _ALL).set_index("measure")[_SHOWN]

    @property
    def by_segment(self) -> pd.DataFrame:
        """The same for each model of a fit with groups, with its ``rows``. A figure of fewer than 20 rows is
        NaN."""
        table = (
            self._sets(_SEGMENTS)
            if self.record.scoring.pooled is not None
            else self._sets(_SEGMENTS).iloc[:0]
        )
        return table.rename(columns={"set": "segment"}).set_index(["segment", "measure"])[["rows", *_SHOWN]]

    @property
    def by_band(self) -> pd.DataFrame:
        """A row for each band of the prediction, near the development's deciles: its ``share`` of the
        rows then and now and, with a response, the mean ``observed`` and ``expected``, and observed/expected
        or the mean error."""
        spreads = (each.spreads[0].counts for each in (self._old, self._new))
        table = pd.DataFrame(
            {
                name: each / each.sum()
                for name, each in zip(("share_development", "share"), spreads, strict=True)
            },
            pd.Index(self._band_names, name="band"),
        )
        if self._new.performance:
            then, now = self._old.performance[_BANDS], self._new.performance[_BANDS]
            table = table.assign(
                rows=now.rows,
                observed_development=then.observed / then.weight,
                observed=now.observed / now.weight,
                expected=now.expected / now.weight,
            )
            table[_SHOWN] = self._table(self._new, _BANDS)[_SHOWN].to_numpy()
        return table

    @cached_property
    def stability(self) -> pd.DataFrame:
        """A row for the "(score)" and for each feature. ``psi`` is its population stability index, and
        ``chance`` what that exceeds one time in twenty at these sizes. ``missing`` and ``new_levels`` are
        shares of the rows."""
        return stability_table(self._old, self._new)

    @property
    def trend(self) -> pd.DataFrame:
        """A row for each value of ``by``: its ``rows``, how many were ``scored``, the score's ``psi`` and
        ``chance``, and each measure with its interval."""
        rows = {}
        for name, period in self._periods.items():
            rows[name] = {"rows": period.total, "scored": period.scored, "psi": np.nan, "chance": np.nan}
            if period.scored:
                rows[name].update(stability_table(self._old, period).loc[SCORE, ["psi", "chance"]].items())
            for measure, *values in self._table(period, _ALL)[["measure", *_SHOWN[1:]]].to_numpy():
                rows[name] |= zip((measure, f"{measure}_low", f"{measure}_high"), values, strict=True)
        return pd.DataFrame.from_dict(rows, "index").rename_axis(self.by)

    def summary(self) -> Summary:
        """The alarms and the tables, for printing."""
        return summarise_evaluation(self)

    def plot(self, kind: str | None = None, ax: Any = None) -> Any:
        """Draw the "trend", the score's "bands" or the features' "stability"; by default the first that there
        is."""
        kind = kind or ("trend" if self._periods else "bands" if self._new.performance else "stability")
        return choose(self._plots, self, kind, ax=ax)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _table(self, new: Snapshot, sets: int) -> pd.DataFrame:
        if not (new.performance and self._old.performance):
            return pd.DataFrame(columns=["set", "measure", *_SHOWN, "pvalue", "expected"]).astype(
                {"set": int}
            )
        record = self.record
        edf = (
            sum(model.measures.edf for model in record.models)
            + record.level_edf
            + (0 if record.scoring.shifts is None else len(record.scoring.shifts))
        )
        return performance_table(self._old.performance[sets], new.performance[sets], edf, self.alpha)

    def _sets(self, sets: int) -> pd.DataFrame:
        """Those that have rows, by name."""
        table = self._table(self._new, sets).sort_values("set", kind="stable")
        names = self._band_names if sets == _BANDS else [*self.record.scoring.labels, "pooled"]
        rows = self._new.performance[sets].rows if self._new.performance else np.zeros(0)
        table = table.assign(rows=rows[table["set"]], set=np.array(names, dtype=object)[table["set"]])
        return table[table["rows"] > 0]

    @property
    def _band_names(self) -> list[str]:
        """By the prediction, for one unit of any exposure."""
        cuts = self._old.spreads[0].cuts
        assert cuts is not None
        means = self.record.family.mean(cuts)
        digits = next(
            (
                each
                for each in range(3, 16)
                if len({format_number(mean, each) for mean in means}) == len(means)
            ),
            16,
        )
        ends = [format_number(mean, digits) for mean in means]
        first, last = ("under", "from")[:: -1 if self.record.family.link.slope(np.ones(1)) < 0 else 1]
        return (
            [
                f"{first} {ends[0]}",
                *(f"{low} to {high}" for low, high in pairwise(ends)),
                f"{last} {ends[-1]}",
            ]
            if ends
            else ["any"]
        )

    def _trend_plot(self, ax: Target) -> Any:
        if not self._periods:
            raise UnavailableError("There is no trend. Pass by= to evaluate(), as in by='quarter'.")
        trend, overall = self.trend, self.overall["development"]
        panels = {
            TITLES[name]: (trend[[name, f"{name}_low", f"{name}_high"]].to_numpy(float), overall[name])
            for name in (*LEVELS, *RANKINGS)
            if name in trend
        }
        return trend_panels(
            trend.index.tolist(), panels, trend[["psi", "chance"]].to_numpy(float), str(self.by), ax
        )

    def _band_plot(self, ax: Target) -> Any:
        if not self._new.performance:
            raise UnavailableError("The new rows have no response. Plot 'stability'.")
        table = self.by_band
        lines = {
            "actual": table["observed"],
            "expected": table["expected"],
            "actual in development": table["observed_development"],
        }
        labels = (
            "Outcomes by band of the prediction",
            "Prediction",
            f"Mean of {self.record.design.response}",
            "New rows",
        )
        return banded_lines(
            table.index.tolist(),
            table["rows"].to_numpy(),
            {name: each.to_numpy() for name, each in lines.items()},
            labels,
            ax,
        )

    def _stability_plot(self, ax: Target) -> Any:
        return stability_bars(self.stability[["psi", "chance"]].dropna(), ax)

    _plots: ClassVar[Plots] = {"trend": _trend_plot, "bands": _band_plot, "stability": _stability_plot}
