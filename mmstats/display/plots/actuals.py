"""Actual against expected outcomes in bands, over the exposure of each."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmstats.arrays import Floats
from mmstats.display.plots.canvas import (
    DASHES,
    Axes,
    Target,
    add_legend,
    literal,
    name_ticks,
    new_axes,
    style,
)


def banded_lines(
    names: Sequence[object],
    sizes: Floats,
    lines: Mapping[str, Floats],
    labels: Sequence[str],
    target: Target,
    joined: bool = True,
) -> Axes:
    """``labels`` are the title, and those of the bands, the lines and the sizes. The first line is the actual
    one."""
    title, xlabel, ylabel, size_label = labels
    axes, x = new_axes(target, title, 4.2), np.arange(len(names))
    bars = axes.twinx()
    bars.bar(x, sizes, color="#dddddd")
    bars.set(
        ylim=(0, 3 * sizes.max()),
        ylabel=literal(size_label),
        yticks=[tick for tick in bars.get_yticks() if 0 <= tick <= 1.1 * sizes.max()],
    )
    bars.spines[["top", "left"]].set_visible(False)
    axes.set(
        zorder=bars.get_zorder() + 1,
        facecolor="none",
        xlabel=literal(xlabel, 100),
        ylabel=literal(ylabel, 60),
    )
    handles = []
    for number, values in enumerate(lines.values()):
        handles += axes.plot(x, values, linestyle=DASHES[number] * joined, markersize=5, **style(number))
    low, high = axes.get_ylim()
    # The lines keep clear of the bars, though no tick shows a rate below zero.
    axes.set_ylim(low - 0.45 * (high - low), high + 0.12 * (high - low))
    axes.set_yticks(
        [
            tick
            for tick in axes.get_yticks()
            if max(low - 0.2 * (high - low), min(np.nanmin(list(lines.values())), 0))
            <= tick
            <= axes.get_ylim()[1]
        ]
    )
    slant = sum(len(str(name)) + 2 for name in names) > 70
    name_ticks(axes.xaxis, names, rotation=40 * slant, ha="right" if slant else "center")
    add_legend(axes, handles, list(lines), loc="upper center", ncols=len(lines))
    return axes
