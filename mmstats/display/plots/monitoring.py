"""Plots of a model on new rows: its measures over time, and the stability of its features."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.display.plots.canvas import (
    COLOURS,
    GREY,
    WIDTH,
    Axes,
    Target,
    add_legend,
    literal,
    name_rows,
    name_ticks,
    new_axes,
    panels_of,
    rows_height,
)

_MOST_BARS = 30


def trend_panels(
    names: Sequence[object],
    measures: Mapping[str, tuple[Floats, float]],
    psi: Floats,
    xlabel: str,
    target: Target,
) -> Axes:
    """Each measure has its estimates with their ends (periods × 3), and its development figure. ``psi`` has
    the index and what chance gives (periods × 2)."""
    titles, x = [*measures, "Stability index of the score"], np.arange(len(names))
    panels = panels_of(
        target,
        len(titles),
        1,
        (WIDTH, 1.9 * len(titles) + 0.6),
        "The trend has several panels. Pass an empty figure.",
    )
    drawn = [new_axes(panel, title) for panel, title in zip(panels, titles, strict=True)]
    for axes, (values, then) in zip(drawn, measures.values(), strict=False):
        axes.vlines(x, values[:, 1], values[:, 2], COLOURS[0])
        axes.plot(x, values[:, 0], "o-", color=COLOURS[0], linewidth=1, markersize=4)
        add_legend(axes, [axes.axhline(then, color=GREY, linestyle="--", linewidth=1)], ["development"])
    drawn[-1].bar(x, psi[:, 0], 0.5, color=COLOURS[0])
    add_legend(drawn[-1], [drawn[-1].hlines(psi[:, 1], x - 0.4, x + 0.4, GREY, "--")], ["chance"])
    slant = sum(len(str(name)) + 2 for name in names) > 60
    for axes in drawn:
        axes.set(xlim=(-0.5, len(names) - 0.5), xticks=[])
    name_ticks(drawn[-1].xaxis, names, rotation=40 * slant, ha="right" if slant else "center")
    drawn[-1].set_xlabel(literal(xlabel))
    return drawn[0]


def stability_bars(table: pd.DataFrame, target: Target) -> Axes:
    """``table`` has each feature's ``psi`` and ``chance``."""
    title = "Population stability" + f": the {_MOST_BARS} largest of {len(table):,}" * (
        len(table) > _MOST_BARS
    )
    table = table.nlargest(_MOST_BARS, "psi")
    axes, y = new_axes(target, title, rows_height(len(table))), np.arange(len(table))
    axes.barh(y, table["psi"], 0.6, color=np.where(table["psi"] > table["chance"], COLOURS[1], COLOURS[0]))
    add_legend(
        axes,
        [axes.vlines(table["chance"], y - 0.4, y + 0.4, "black")],
        ["chance, one time in twenty"],
        loc="lower right",
    )
    name_rows(axes, table.index.tolist())
    axes.set_xlabel("Population stability index")
    return axes
