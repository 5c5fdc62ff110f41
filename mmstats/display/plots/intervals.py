"""Plots with a named row for each estimate: intervals and bars."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.display.numbers import format_number
from mmstats.display.plots.canvas import (
    COLOURS,
    GREY,
    Axes,
    Target,
    add_legend,
    literal,
    name_rows,
    new_axes,
    rows_height,
    style,
)


def interval_rows(table: pd.DataFrame, title: str, xlabel: str, ax: Target = None) -> Axes:
    """``table`` has ``row``, ``series``, ``centre``, ``low``, ``high``, and perhaps a ``shrunken`` estimate.

    The series of one row sit under each other. When they outnumber the colours, they are sorted instead.
    """
    row, rows = pd.factorize(table["row"])
    member, series = pd.factorize(table["series"])
    many = len(series) > len(COLOURS)
    place = table.groupby(row)["centre"].rank(method="first").to_numpy() - 1 if many else member
    y = row + 0.75 * ((place + 0.5) / len(series) - 0.5)
    axes = new_axes(ax, title, rows_height(len(rows), min(0.17 + 0.11 * len(series), 1.5)))
    for shaded in range(1, len(rows), 2):
        axes.axhspan(shaded - 0.5, shaded + 0.5, color="#f2f2f2", linewidth=0, zorder=0)
    axes.axvline(0, color=GREY, linewidth=0.8)
    handles, names = [], []
    for number, name in enumerate([f"all {len(series):,}, sorted"] if many else series):
        chosen = np.full(len(table), True) if many else member == number
        part, look = table[chosen], style(number)
        axes.hlines(y[chosen], part["low"], part["high"], look["color"], linewidth=0.4 if many else 1.3)
        handles += axes.plot(part["centre"], y[chosen], linestyle="", markersize=1.5 if many else 4, **look)
        names.append(name)
    if "shrunken" in table:
        size = 2 if many else 7
        handles += axes.plot(table["shrunken"], y, "|", color="black", markersize=size, markeredgewidth=1)
        names.append("shrunken")
    if len(names) > 1 or many:
        add_legend(axes, handles, names)
    name_rows(axes, rows.tolist())
    axes.set_xlabel(literal(xlabel, 100))
    _clip_outlying_intervals(axes, table)
    return axes


def _clip_outlying_intervals(axes: Axes, table: pd.DataFrame) -> None:
    """One tiny group's interval must not squash all the others, so it may run off the page."""
    widths = (table["high"] - table["low"]).to_numpy()
    usable = np.isfinite(widths) & (widths > 0)
    if not usable.any():
        return
    typical = ~(widths > 8 * np.median(widths[usable]))
    ends = np.concatenate(
        [[0], *table.loc[typical, ["low", "centre", "high"]].to_numpy(), table.get("shrunken", [])]
    )
    low, high = ends[np.isfinite(ends)].min(), ends[np.isfinite(ends)].max()
    axes.set_xlim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def kept_bars(
    names: Sequence[str], values: Floats, kept: Bools, title: str, xlabel: str, ax: Target = None
) -> Axes:
    """A bar a term, the largest first: solid if the term was kept, and hollow if it was dropped."""
    order = np.argsort(-values, kind="stable")
    axes = new_axes(ax, title, rows_height(len(names)))
    faces = np.where(kept[order], COLOURS[0], "white")
    axes.barh(np.arange(len(order)), values[order], 0.7, color=faces, edgecolor=COLOURS[0])
    for row, at in enumerate(order):
        text = format_number(round(values[at], 2), 3) + ", dropped" * (not kept[at])
        axes.annotate(
            text, (max(values[at], 0), row), (4, 0), textcoords="offset points", va="center", fontsize=8
        )
    axes.margins(x=0.12)
    name_rows(axes, [names[at] for at in order])
    axes.set_xlabel(xlabel)
    return axes
