"""A forest plot: an interval for each group, and a diamond for all."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.numbers import format_interval
from mmstats.display.plots.canvas import (
    COLOURS,
    GREY,
    WIDTH,
    Axes,
    Target,
    label_size,
    literal,
    name_rows,
    new_axes,
    optional_module,
    rows_height,
)


def forest(table: pd.DataFrame, labels: Sequence[str], ratios: bool, target: Target) -> Axes:
    """``table`` has ``name``, ``counts``, ``centre``, ``low`` and ``high``, with the common effect last.
    ``labels`` are the title, and those of the estimates and of the counts. With ``ratios``, the numbers are
    their logarithms."""
    title, xlabel, counts_label = labels
    axes = new_axes(target, title, rows_height(len(table), 0.24) + 0.3, WIDTH * 1.15)
    size = label_size(len(table))
    values, y = table[["centre", "low", "high"]].to_numpy(float), np.arange(len(table))
    texts = [format_interval(each, ratios) for each in values]
    ends, widths = np.append(values[:, 0], [0, *values[-1]]), values[:, 2] - values[:, 1]
    margin = 0.6 * np.median(widths[np.isfinite(widths)]) if np.isfinite(widths).any() else 1
    limits = np.clip(
        [np.nanmin(ends) - margin, np.nanmax(ends) + margin], *((-30, 30) if ratios else (-np.inf, np.inf))
    )
    scale = np.exp if ratios else np.asarray
    centre, low, high = scale(np.clip(values, *limits)).T
    # As usual, a square's area shows its group's precision.
    precision = np.nan_to_num(1 / (widths[:-1] ** 2 + 1e-100))
    axes.hlines(y[:-1], low[:-1], high[:-1], COLOURS[0], linewidth=1)
    axes.scatter(centre[:-1], y[:-1], 6 + 70 * precision / (precision.max() or 1), COLOURS[0], marker="s")
    axes.fill(
        [low[-1], centre[-1], high[-1], centre[-1]], y[-1] + np.array([0, 0.35, 0, -0.35]), color=COLOURS[1]
    )
    axes.axvline(centre[-1], color=COLOURS[1], linewidth=0.8, linestyle="--")
    axes.axvline(float(ratios), color=GREY, linewidth=0.8)
    if ratios:
        ticker = optional_module("matplotlib.ticker")
        axes.set_xscale("log")
        span = limits[1] - limits[0]
        axes.xaxis.set_major_locator(
            ticker.MaxNLocator(6) if span < 1.5 else ticker.LogLocator(subs=(1, 2, 5) if span < 6 else (1,))
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
    name_rows(axes, table["name"].tolist())
    axes.set(xlim=scale(limits), xlabel=literal(xlabel, 100))
    for offset, heading, cells in ((85, counts_label, table["counts"]), (205, xlabel, texts)):
        for row, text in enumerate([heading, *cells], -1):
            where: dict[str, Any] = {
                "xycoords": axes.get_yaxis_transform(),
                "textcoords": "offset points",
                "annotation_clip": False,
            }
            axes.annotate(
                literal(text),
                (1, row),
                (offset, 0),
                ha="right",
                va="center",
                fontsize=size,
                weight="bold" if row < 0 else "normal",
                **where,
            )
    return axes
