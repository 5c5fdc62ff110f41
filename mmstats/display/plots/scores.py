"""s-scores and their p-values: of every pair, and against the null."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import stats

from mmstats.arrays import Floats
from mmstats.display.numbers import format_df, format_probability
from mmstats.display.plots.canvas import (
    COLOURS,
    WIDTH,
    Axes,
    Target,
    label_size,
    name_ticks,
    new_axes,
    optional_module,
)

_MOST_CELLS_WRITTEN = 8
_P_BANDS = (1e-6, 0.001, 0.01, 0.05, 0.2)


def heat_map(
    log_values: Floats,
    names: Sequence[str],
    title: str,
    *,
    alpha: float | None = None,
    blocks: Sequence[int] = (),
    ax: Target = None,
) -> Axes:
    """A square matrix of natural logarithms: of p-values if ``alpha`` is given, and else of s-scores.

    Darker cells differ more, and grey ones were not tested. ``blocks`` are sizes to frame on the diagonal.
    """
    axes, matplotlib = _square(names, title, ax), optional_module("matplotlib")
    log10 = np.maximum(log_values / math.log(10), -1e6)
    colours = matplotlib.colormaps["Blues_r"].with_extremes(bad="#bbbbbb")
    if alpha is None:
        least = min(float(np.min(log10, initial=0, where=~np.isnan(log10))), -1)
        norm = optional_module("matplotlib.colors").SymLogNorm(1, vmin=least, vmax=0)
        ticks = [0.0, *(-tick for tick in (1, 3, 10, 30, 100, 300, 1e3, 1e4, 1e5) if -tick >= least)]
    else:
        ticks = np.log10(sorted({*_P_BANDS, alpha, 1.0})).tolist()
        norm = optional_module("matplotlib.colors").BoundaryNorm(ticks, colours.N, extend="min")
    image = axes.imshow(log10, cmap=colours, norm=norm, interpolation="none")
    bar = axes.figure.colorbar(image, ax=axes, shrink=0.7, label="s-score" if alpha is None else "p-value")
    bar.set_ticks(ticks, labels=[format_probability(tick * math.log(10)) for tick in ticks], fontsize=8)
    bar.minorticks_off()
    _write_cells(axes, log10, lambda value: format_probability(value * math.log(10)))
    for start, length in zip(np.cumsum([0, *blocks]) - 0.5, blocks, strict=False):
        low, high = start, start + length
        axes.plot([low, high, high, low, low], [low, low, high, high, low], color=COLOURS[1], linewidth=1.5)
    return axes


def share_map(shares: Floats, names: Sequence[str], title: str, ax: Target = None) -> Axes:
    """A square matrix of shares, from 0 to 1."""
    axes = _square(names, title, ax)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.figure.colorbar(image, ax=axes, shrink=0.7, label="Share of the subsamples")
    _write_cells(axes, shares, "{:.0%}".format)
    return axes


def _square(names: Sequence[str], title: str, ax: Target) -> Axes:
    size = len(names)
    side = min(2.8 + 0.3 * size, WIDTH + 0.5)
    axes = new_axes(ax, title, side, max(side + 1, 6))
    font = max(min(label_size(size), 400 / size), 4)
    name_ticks(axes.xaxis, names, rotation=90 * (size > 12 or max(map(len, names)) > 4), fontsize=font)
    name_ticks(axes.yaxis, names, fontsize=font)
    axes.set(xlim=(-0.5, size - 0.5), ylim=(size - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    return axes


def _write_cells(axes: Axes, values: Floats, write: Callable[[float], str]) -> None:
    if len(values) > _MOST_CELLS_WRITTEN:
        return
    colours = axes.images[-1].to_rgba(values)
    for row, column in np.argwhere(~np.isnan(values)):
        colour = "black" if colours[row, column, :2].sum() > 1 else "white"
        text = write(values[row, column])
        axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=9.5 - len(values) / 2.5)


def null_density(
    statistic: float, df: float, df_resid: float | None, alpha: float, title: str, ax: Target = None
) -> Axes:
    """The distribution of the s-score when the coefficients are equal, and the score observed.

    The axis is Q = −2 ln s, because with more than a few degrees of freedom the score itself is crushed
    against zero. A score far out in the tail is marked at the edge.
    """
    distribution = stats.chi2(df) if df_resid is None else stats.f(df, df_resid, scale=df)
    critical, far = distribution.isf(alpha), max(distribution.isf(min(alpha, 0.01) / 10), 1)
    end = max(far, 1.1 * min(statistic, 3 * far))
    q = np.linspace(end / 400, end, 800)
    axes = new_axes(ax, title, 3.4)
    name = (
        f"χ²({format_df(df)})"
        if df_resid is None
        else f"{format_df(df)} × F({format_df(df)}, {format_df(df_resid)})"
    )
    axes.plot(q, distribution.pdf(q), color=COLOURS[0], label=f"Null: {name}")
    tail = np.linspace(critical, end, 200)
    axes.fill_between(
        tail, distribution.pdf(tail), color=COLOURS[0], alpha=0.3, label=f"Its top {100 * alpha:g}%"
    )
    label = f"Observed: s = {format_probability(-statistic / 2)}"
    if statistic <= end:
        axes.axvline(statistic, ymax=0.68, color=COLOURS[1], linewidth=2, label=label)
    else:
        label += f", off the scale at {statistic:,.0f}"
        axes.plot([end], [0], ">", color=COLOURS[1], markersize=10, clip_on=False, label=label)
    axes.set(
        xlim=(0, end), ylim=(0, 1.45 * distribution.pdf(q).max()), xlabel="−2 ln s-score", ylabel="Density"
    )
    axes.legend(fontsize="small", loc="upper right", edgecolor="none", framealpha=0.9)
    return axes
