"""The plots of any result's coefficients and terms."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from mmstats.display.numbers import list_names
from mmstats.display.plots import intervals
from mmstats.display.plots.canvas import COLOURS, Target
from mmstats.display.plots.effects import effect_panels
from mmstats.encoding import Encoded
from mmstats.errors import OptionError, UnavailableError
from mmstats.records.multilevel import MultilevelRecord
from mmstats.records.record import Record
from mmstats.results.tables import relevance_table
from mmstats.results.whole_terms import shaped_columns
from mmstats.scoring.rows import ScoredRows

MOST_TERMS = 40
_MOST_PANELS = 12
R_co = TypeVar("R_co", bound=Record, covariant=True)


class Viewed(Protocol[R_co]):
    """What a plot needs of a result."""

    @property
    def record(self) -> R_co: ...

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame: ...

    def effects(self, terms: Any = None, alpha: float = 0.05) -> pd.DataFrame: ...

    def _encode(self, new: Any, **given: Any) -> Encoded: ...

    def _scored_rows(self, data: Any, what: str) -> ScoredRows: ...


def coefficient_plot(
    result: Viewed[Record], ax: Target, terms: str | Sequence[str] | None = None, alpha: float = 0.05
) -> Any:
    record, table = result.record, result.tidy(alpha)
    columns = pd.Index(record.design.columns)
    # A step is one for an indicator, and else a standard deviation.
    scale = pd.Series(np.where(record.columns.is_indicator, 1.0, record.columns.sd), columns)
    owner = record.per_column(record.term_names)
    title = f"Unpruned coefficients with {100 - 100 * alpha:g}% intervals"
    if terms is None:
        plain = (scale > 0) & ~shaped_columns(record)
        shown = columns[plain] if plain.any() else columns[scale > 0] if (scale > 0).any() else columns
        if len(shown) > MOST_TERMS:
            effect = table["estimate"].abs().groupby(table["term"]).max() * scale
            title += f": the {MOST_TERMS} largest of {len(shown):,}"
            shown = shown[shown.isin(effect[shown].nlargest(MOST_TERMS).index)]
    else:
        wanted = [terms] if isinstance(terms, str) else list(terms)
        if not wanted or any(name not in columns and name not in owner for name in wanted):
            raise OptionError(f"terms must name some of {list_names(dict.fromkeys(owner))}, not {terms!r}.")
        shown = columns[columns.isin(wanted) | np.isin(owner, wanted)]
    table = table[table["term"].isin(shown)]
    step = scale.replace(0, 1)[table["term"]].to_numpy() if len(shown) > 1 else 1.0
    names = {"unpruned": "centre", "conf_low": "low", "conf_high": "high", "estimate": "shrunken"}
    values = table[list(names)].rename(columns=names).mul(step, axis=0)
    # A coefficient that the rows cannot determine has an arbitrary value.
    values["centre"] = values["centre"].where(values["low"].notna())
    if np.allclose(values["centre"], values["shrunken"]):
        values = values.drop(columns="shrunken")
    values = values.assign(row=table["term"], series=table.get("model", "unpruned"))
    xlabel = "Effect of one standard deviation, or of a level"
    if len(shown) == 1:
        xlabel = f"Coefficient of {shown[0]}"
        if "model" in table:
            values = values.assign(row=table["model"].map(_model_names(record)), series="unpruned")
            values = values.sort_values("centre")
    return intervals.interval_rows(values, title, xlabel, ax)


def effects_plot(
    result: Viewed[Record], ax: Target, terms: str | Sequence[str] | None = None, alpha: float = 0.05
) -> Any:
    record, table = result.record, result.effects(terms, alpha)
    if table.empty:
        raise UnavailableError("The formula has no main effect of one number or factor to plot.")
    if terms is None:
        sizes = table["effect"].abs().groupby(table["term"]).max()
        gains = relevance_table(record)["log_bayes_factor"].reindex(sizes.index).fillna(sizes)
        table = table[
            table["term"].isin((gains[sizes > 0] if sizes.any() else gains).nlargest(_MOST_PANELS).index)
        ]
    if "model" not in table:
        table = table.assign(model="")
    elif isinstance(record, MultilevelRecord):
        leaders = np.array(record.scoring.labels)[np.unique(record.sets, return_index=True)[1]]
        names = dict(zip(record.scoring.labels, record.set_labels, strict=True))
        if record.search:
            sets = record.sets[record.scoring.assignment]
            names = {
                label: record.describe(np.flatnonzero(sets == own))
                for label, own in zip(names, record.sets, strict=True)
            }
        table = table[table["model"].isin(leaders[: len(COLOURS)])].replace({"model": names})
    curves = {factor.expression.name for factor in record.design.factors.values() if factor.levels is None}
    return effect_panels(table, curves, f"Effect on the {record.family.link} scale", ax)


def _model_names(record: Record) -> dict[str, str]:
    labels = record.scoring.labels
    if not isinstance(record, MultilevelRecord):
        return {label: label for label in labels}
    return {
        label: f"{record.describe(part, 2)}  {label}"
        for label, part in zip(labels, record.parts, strict=True)
    }


def relevance_plot(result: Viewed[Record], ax: Target) -> Any:
    if not result.record.options.select:
        raise UnavailableError("select=False weighs no evidence, so there is no relevance to plot.")
    table = relevance_table(result.record).drop("Intercept", errors="ignore")
    if table.empty:
        raise UnavailableError("The formula has only an intercept, so there is no relevance to plot.")
    best, title = table[["log_bayes_factor", "kept"]].fillna(0), "Relevance of each term"
    if len(best) > MOST_TERMS:
        title += f": the top {MOST_TERMS} of {len(best):,}"
        best = best.nlargest(MOST_TERMS, "log_bayes_factor")
    values, kept = best["log_bayes_factor"].to_numpy(), best["kept"].to_numpy(bool)
    xlabel = "Log evidence lost by dropping the term"
    axes = intervals.kept_bars(best.index.tolist(), values, kept, title, xlabel, ax)
    if values.max() > 30:
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter("{x:g}")
    return axes
