"""A model on new rows, beside its development.

The summary of an evaluation.

Cut any column into a few bands, to read outcomes by.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.data.frames import as_frame, is_dask_frame
from mmstats.data.histogram import Histogram
from mmstats.data.rows import kind_of
from mmstats.deployment.drift import (
    LEVELS,
    RANKINGS,
    of_performance,
    of_stability,
    performance_table,
    stability_table,
)
from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.numbers import count_of, format_count, format_number
from mmstats.display.plots.canvas import Plots, Target, choose
from mmstats.display.plots.performance import banded_lines, stability_bars, trend_panels
from mmstats.display.summary import Summary
from mmstats.errors import OptionError, UnavailableError
from mmstats.records.record import Record
from mmstats.runtime.lazy import cached_property
from mmstats.scoring.model import ScoredRows
from mmstats.scoring.snapshot import SCORE, Snapshot
from mmstats.terms.bins import MISSING, Binning

TITLES = {
    "gini": "Gini",
    "auc": "AUC",
    "ks": "KS",
    "r2": "R²",
    "observed_expected": "Observed/expected",
    "mean_error": "Mean error",
    "calibration_slope": "Calibration slope",
    "brier": "Brier score",
    "deviance": "Mean deviance",
    "rmse": "RMSE",
    "mae": "MAE",
}
_MOST_ROWS = 60


def summarise_evaluation(found: Any) -> Summary:
    """``found`` is an `Evaluation`."""
    rows = (
        f"{format_count(found.n_rows)}"
        + f", of which {found.n_rows - found.n_scored:,} could not be scored"
        * (found.n_scored < found.n_rows)
    )
    blocks: list[Element] = [
        Fields([("Model", found.record.design.formula), ("New rows", rows)]),
        *alarm_blocks(found),
    ]
    if not found.overall.empty:
        blocks += (
            [_overall(found), _segments(found)]
            if found.by_segment.index.get_level_values(0).nunique() > 1
            else [_overall(found)]
        )
    blocks += [_bands(found), _stability(found.stability)]
    return Summary("Evaluation on new rows", blocks if found.by is None else [*blocks, _trend(found)])


def alarm_blocks(found: Any) -> list[Paragraph]:
    """The headline, and then each alarm."""
    headline = (
        f"There {'is' if len(found.alarms) == 1 else 'are'} {count_of(len(found.alarms), 'alarm')}."
        if found.alarms
        else "There are no alarms."
    )
    unchecked = " The rows have no response, so only their stability was checked." * found.overall.empty
    return [Paragraph(headline + unchecked, strong=True), *map(Paragraph, found.alarms)]


def _number(value: float) -> str:
    return "" if np.isnan(value) else format_number(round(value, 9), 3)


def _share(value: float) -> str:
    return f"{value:.1%}"


def _with_interval(estimate: float, low: float, high: float) -> str:
    return _number(estimate) + f" ({_number(low)} to {_number(high)})" * bool(np.isfinite(low))


def _estimates(table: pd.DataFrame) -> list[str]:
    return list(map(_with_interval, table["estimate"], table["conf_low"], table["conf_high"]))


def _overall(found: Any) -> Table:
    table = found.overall.loc[[name for name in TITLES if name in found.overall.index]]
    columns = {
        "": table.index.map(TITLES),
        "Development": table["development"].map(_number),
        f"New rows ({100 - 100 * found.alpha:g}% interval)": _estimates(table),
    }
    return Table.of_columns(
        "Performance",
        columns,
        "lr",
        ["Development is the fit's own rows, which flatter it."],
        name="performance",
    )


def _segments(found: Any) -> Table:
    table, record = found.by_segment, found.record
    every = table.index.get_level_values("segment").unique()
    segments = every[:_MOST_ROWS]
    columns = {"": segments, "Rows": [format_count(table.loc[name, "rows"].iloc[0]) for name in segments]}
    for name in (name for name in (*RANKINGS, *LEVELS) if name in table.index.get_level_values("measure")):
        own = table.xs(name, level="measure").loc[segments]
        columns |= {
            f"{TITLES[name]} then": own["development"].map(_number),
            f"{TITLES[name]} now": _estimates(own),
        }
    notes = [
        f"{label}: {record.describe(part)}."
        for label, part in zip(record.scoring.labels, record.parts, strict=True)
        if label in segments
    ]
    notes += [f"by_segment has all {len(every):,}."] * (len(every) > _MOST_ROWS)
    return Table.of_columns("Segments", columns, "lr", [" ".join(notes)], name="segments")


def _bands(found: Any) -> Table:
    table = found.by_band
    columns = {
        "Prediction": table.index,
        "Share then": table["share_development"].map(_share),
        "Share now": table["share"].map(_share),
    }
    if "observed" in table:
        level = TITLES[next(name for name in LEVELS if name in found.overall.index)]
        columns |= {
            "Expected": table["expected"].map(_number),
            "Observed": table["observed"].map(_number),
            level: _estimates(table),
        }
    return Table.of_columns("Score bands", columns, "lr", name="bands")


def _stability(whole: pd.DataFrame) -> Table:
    table = pd.concat([whole.head(1), whole.iloc[1:].sort_values("pvalue", kind="stable")]).head(_MOST_ROWS)
    columns = {
        "": table.index,
        "PSI": table["psi"].round(4).map(_number),
        "Chance": table["chance"].round(4).map(_number),
    }
    for title, name in (
        ("Missing then", "missing_development"),
        ("Missing now", "missing"),
        ("New levels", "new_levels"),
    ):
        columns |= {title: table[name].map(_share)} if table[name].any() else {}
    notes = [
        "PSI is the population stability index. At these sizes, it exceeds Chance one time in twenty "
        "when nothing has changed."
    ]
    notes += [f"These are the {_MOST_ROWS} least stable of {len(whole):,}."] * (len(whole) > _MOST_ROWS)
    return Table.of_columns("Stability", columns, "lr", notes, name="stability")


def _trend(found: Any) -> Table:
    table = found.trend
    columns = {str(found.by): table.index, "Rows": table["rows"].map(format_count)}
    if (table["scored"] < table["rows"]).any():
        columns["Scored"] = table["scored"].map(format_count)
    columns["Score's PSI"] = table["psi"].round(4).map(_number)
    for name in (name for name in (*RANKINGS, *LEVELS) if name in table):
        columns[TITLES[name]] = list(
            map(_with_interval, table[name], table[f"{name}_low"], table[f"{name}_high"])
        )
    return Table.of_columns("Trend", columns, "lr", name="trend")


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
            found += of_performance(self._table(self._new, _ALL).set_index("measure"), pd.concat(parts))
        return [*found, *of_stability(self.stability)]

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
            sum(model.edf for model in record.models)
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


MOST_LEVELS = 40


def bands(values: pd.Series, weight: Floats, count: int) -> tuple[Ints, list[Any], bool]:
    """Each row's band, the bands' names, and whether they have an order.

    Numbers and dates with many values make about ``count`` bands of equal weight. Beyond the largest levels,
    the rest make one.
    """
    kind, distinct = kind_of(values), values.nunique()
    if kind in ("integer", "number") and distinct > 2 * count:
        x = values.to_numpy(float, na_value=np.nan)
        found = Histogram.of(np.where(np.isinf(x), np.nan, x), weight)
        binning = Binning.of_numbers(found, tuple(found.cuts(count)))
        codes, names = binning.cells_of(x), list(binning.labels)
    else:
        codes, levels = pd.factorize(values, sort=True)
        sizes, names = np.bincount(codes + 1, weight)[1:], list(map(str, levels))
        places = np.arange(len(levels))
        if kind == "time" and distinct > MOST_LEVELS:
            _, starts, places = np.unique(
                (np.cumsum(sizes) - sizes / 2) * count // sizes.sum(), return_index=True, return_inverse=True
            )
            names = [f"from {names[start].removesuffix(' 00:00:00')}" for start in starts]
        elif distinct > MOST_LEVELS:
            large = np.sort(np.argsort(-sizes, kind="stable")[: MOST_LEVELS - 1])
            places = np.where(np.isin(places, large), np.searchsorted(large, places), len(large))
            names = [*(names[at] for at in large), "all others"]
        codes, names = np.append(places, len(names))[codes], [*names, MISSING]
    present, codes = np.unique(codes, return_inverse=True)
    return (
        codes,
        [names[at] for at in present],
        kind != "label" or bool(getattr(values.dtype, "ordered", False)),
    )


# Dates or numbers with many values are cut into so many periods.
_PERIODS = 12


def evaluate(record: Record, new: Any, by: Any, alpha: float, given: Mapping[str, Any]) -> Evaluation:
    """Score new rows, as a whole and in each period of ``by``. ``given`` is as for `predict`."""
    if record.is_one_of_several:
        raise OptionError(
            "evaluate() takes the whole result, not one of its models. With groups, its by_segment has "
            "each model."
        )
    if is_dask_frame(new):
        raise OptionError(
            "evaluate() takes rows in memory. Pass a sample, as new.sample(frac=0.1).compute()."
        )
    old = record.require_development("evaluate()", with_snapshot=True).snapshot()
    assert old is not None
    rows = ScoredRows.of(record.scoring, as_frame(new), unseen="pooled", **given).predictable()
    periods = {}
    if by is not None:
        whole = replace(rows, kept=np.arange(len(rows.whole)))
        codes, names, _ = bands(whole.column(by, "by"), np.ones(len(rows.whole)), _PERIODS)
        for code, period in enumerate(names):
            periods[str(period)] = Snapshot.of(record.scoring, rows.within(codes == code), old)
    name = by if by is None or isinstance(by, str) else str(getattr(by, "name", None) or "period")
    return Evaluation(record, old, Snapshot.of(record.scoring, rows, old), periods, name, alpha)
