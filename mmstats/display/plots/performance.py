"""Plots of how a model performs: calibration, ROC, lift, residuals, bands, trends and stability."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.display.plots.canvas import (
    COLOURS,
    DASHES,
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
    style,
    tick_angle,
)
from mmstats.errors import UnavailableError

_MOST_VERTICES = 1000
_MOST_POINTS = 10_000
_MOST_BARS = 30


class Scored(NamedTuple):
    """Each row's outcome (a proportion, for a binomial), prediction and weight."""

    observed: Floats
    predicted: Floats
    weight: Floats


def equal_bins(rows: Scored, bins: int) -> Ints:
    """Each row's bin, of about equal weight in the order of the predictions. Ties share a bin."""
    _, tie = np.unique(rows.predicted, return_inverse=True)
    weight = np.bincount(tie, rows.weight)
    middle = (np.cumsum(weight) - weight / 2) / weight.sum()
    return np.unique(np.minimum((middle * bins).astype(np.intp), bins - 1)[tie], return_inverse=True)[1]


def binned_means(rows: Scored, bins: int) -> tuple[Floats, Floats]:
    """The mean prediction and the mean outcome of each bin."""
    which = equal_bins(rows, bins)
    weight = np.bincount(which, rows.weight)
    predicted = np.bincount(which, rows.weight * rows.predicted) / weight
    observed = np.bincount(which, rows.weight * rows.observed) / weight
    return predicted, observed


def shares_from_top(predicted: Floats, across: Floats, up: Floats) -> tuple[Floats, Floats]:
    """The shares of two amounts that lie at or above each prediction, from (0, 0) to (1, 1).

    >>> shares_from_top(np.array([0.1, 0.9, 0.9]), np.array([1, 1, 0]), np.array([0, 0, 1]))
    (array([0. , 0.5, 1. ]), array([0., 1., 1.]))
    """
    if not (across.sum() > 0 and up.sum() > 0):
        raise UnavailableError("These rows all have the same outcome, so there is no curve. Pass more rows.")
    _, tie = np.unique(-predicted, return_inverse=True)
    x, y = (np.append(0, np.cumsum(np.bincount(tie, amount))) / amount.sum() for amount in (across, up))
    return x, y


def calibration(series: Mapping[str, Scored], title: str, bins: int = 10, ax: Target = None) -> Axes:
    """Observed against predicted means, in bins of equal weight."""
    axes = new_axes(ax, title, 4.2, 4.8)
    handles: list[Any] = []
    for number, rows in enumerate(series.values()):
        dash = DASHES[number % len(DASHES)]
        handles += axes.plot(
            *binned_means(rows, bins), linestyle=dash, linewidth=1, markersize=4, **style(number)
        )
    ends = [*axes.get_xlim(), *axes.get_ylim()]
    span = (min(ends), max(ends))
    axes.plot(span, span, color=GREY, linewidth=0.8, zorder=1)
    axes.set(xlim=span, ylim=span, xlabel="Mean prediction", ylabel="Mean outcome")
    if len(series) > 1:
        add_legend(axes, handles, list(series), loc="upper left")
    return axes


def roc(
    series: Mapping[str, Scored], title: str, ax: Target = None, areas: Mapping[str, float] | None = None
) -> Axes:
    """The ROC curve of each series. The legend gives its area: from ``areas``, or else as drawn."""
    curves = {}
    for name, (observed, predicted, weight) in series.items():
        x, y = shares_from_top(predicted, weight * (1 - observed), weight * observed)
        curves[f"{name}, AUC {areas[name] if areas else np.trapezoid(y, x):.3f}"] = x, y
    axes = _draw_curves(curves, title, ax, lambda x: x, "lower right")
    axes.set(ylim=(0, 1.01), xlabel="False positive rate", ylabel="True positive rate")
    return axes


def lift(series: Mapping[str, Scored], title: str, ax: Target = None) -> Axes:
    """The mean outcome among the highest predictions, as a multiple of the mean of all."""
    share, curves = np.linspace(0.02, 1, 99), {}
    for name, (observed, predicted, weight) in series.items():
        if (observed < 0).any():
            raise UnavailableError(
                "Lift needs a response that is never negative. Plot 'calibration' instead."
            )
        curves[name] = share, np.interp(share, *shares_from_top(predicted, weight, weight * observed)) / share
    axes = _draw_curves(curves, title, ax, np.ones_like, "upper right")
    axes.set(xlabel="Share of rows, highest predictions first", ylabel="Lift")
    return axes


def _draw_curves(
    curves: Mapping[str, tuple[Floats, Floats]],
    title: str,
    ax: Target,
    chance: Callable[[Floats], Floats],
    corner: str,
) -> Axes:
    axes = new_axes(ax, title, 4.2, 4.8)
    handles: list[Any] = []
    for number, (x, y) in enumerate(curves.values()):
        at = np.unique(np.linspace(0, len(x) - 1, _MOST_VERTICES).round().astype(np.intp))
        handles += axes.plot(x[at], y[at], DASHES[number % len(DASHES)], color=style(number)["color"])
    ends = np.array([0.0, 1.0])
    axes.plot(ends, chance(ends), color=GREY, linewidth=0.8, zorder=1)
    axes.set_xlim(0, 1)
    add_legend(axes, handles, list(curves), loc=corner)
    return axes


def residuals(predicted: Floats, residual: Floats, weight: Floats, title: str, ax: Target = None) -> Axes:
    """Pearson residuals against predictions. The binned means show a trend that 0/1 outcomes hide."""
    axes = new_axes(ax, title)
    shown = np.arange(len(residual))
    if len(shown) > _MOST_POINTS:
        # Evenly spaced ranks keep both extremes.
        shown = np.argsort(residual)[np.linspace(0, len(shown) - 1, _MOST_POINTS).astype(np.intp)]
    alpha = float(np.clip(20 / np.sqrt(len(shown)) - 0.1, 0.15, 0.7))
    x, y = predicted[shown], residual[shown]
    dots = axes.plot(x, y, ".", color=COLOURS[0], alpha=alpha, markeredgewidth=0, rasterized=True)
    bins = int(np.clip(np.sqrt(len(residual)) / 2, 2, 30))
    means = axes.plot(*binned_means(Scored(residual, predicted, weight), bins), markersize=3.5, **style(1))
    axes.axhline(0, color=GREY, linewidth=0.8)
    axes.set(xlabel="Prediction", ylabel="Pearson residual")
    add_legend(axes, [*dots, *means], ["rows" if len(shown) == len(residual) else "some rows", "binned mean"])
    return axes


def banded_lines(
    names: Sequence[object],
    sizes: Floats,
    lines: Mapping[str, Floats],
    labels: Sequence[str],
    target: Target,
    joined: bool = True,
) -> Axes:
    """Actual and expected outcomes in named bands, above a bar for each band's size, such as its exposure.

    ``labels`` are the title, and the axis labels of the bands, the lines and the sizes.
    """
    title, xlabel, ylabel, size_label = labels
    axes, x = new_axes(target, title, 4.2), np.arange(len(names))
    bars = axes.twinx()
    bars.bar(x, sizes, color="#dddddd")
    size_ticks = [tick for tick in bars.get_yticks() if 0 <= tick <= 1.1 * sizes.max()]
    bars.set(ylim=(0, 3 * sizes.max()), ylabel=literal(size_label), yticks=size_ticks)
    bars.spines[["top", "left"]].set_visible(False)
    axes.set(zorder=bars.get_zorder() + 1, facecolor="none")
    axes.set(xlabel=literal(xlabel, 100), ylabel=literal(ylabel, 60))
    handles = []
    for number, values in enumerate(lines.values()):
        dash = DASHES[number] if joined else ""
        handles += axes.plot(x, values, linestyle=dash, markersize=5, **style(number))
    low, high = axes.get_ylim()
    # The lines keep clear of the bars, though no tick shows a rate below zero.
    axes.set_ylim(low - 0.45 * (high - low), high + 0.12 * (high - low))
    lowest = max(low - 0.2 * (high - low), min(np.nanmin(list(lines.values())), 0))
    axes.set_yticks([tick for tick in axes.get_yticks() if lowest <= tick <= axes.get_ylim()[1]])
    name_ticks(axes.xaxis, names, **tick_angle(sum(len(str(name)) + 2 for name in names) > 70))
    add_legend(axes, handles, list(lines), loc="upper center", ncols=len(lines))
    return axes


def trend_panels(
    names: Sequence[object],
    measures: Mapping[str, tuple[Floats, float]],
    psi: Floats,
    xlabel: str,
    target: Target,
) -> Axes:
    """A panel for each measure over the periods ``names``, and one for the score's stability index.

    A measure is its estimate, low and high (periods × 3), and its value at development. ``psi`` has the index
    and the value that chance could reach (periods × 2).
    """
    titles, x = [*measures, "Stability index of the score"], np.arange(len(names))
    size = WIDTH, 1.9 * len(titles) + 0.6
    panels = panels_of(target, len(titles), 1, size, "The trend has several panels. Pass an empty figure.")
    drawn = [new_axes(panel, title) for panel, title in zip(panels, titles, strict=True)]
    for axes, (values, development) in zip(drawn, measures.values(), strict=False):
        axes.vlines(x, values[:, 1], values[:, 2], COLOURS[0])
        axes.plot(x, values[:, 0], "o-", color=COLOURS[0], linewidth=1, markersize=4)
        add_legend(
            axes, [axes.axhline(development, color=GREY, linestyle="--", linewidth=1)], ["development"]
        )
    drawn[-1].bar(x, psi[:, 0], 0.5, color=COLOURS[0])
    add_legend(drawn[-1], [drawn[-1].hlines(psi[:, 1], x - 0.4, x + 0.4, GREY, "--")], ["chance"])
    for axes in drawn:
        axes.set(xlim=(-0.5, len(names) - 0.5), xticks=[])
    name_ticks(drawn[-1].xaxis, names, **tick_angle(sum(len(str(name)) + 2 for name in names) > 60))
    drawn[-1].set_xlabel(literal(xlabel))
    return drawn[0]


def stability_bars(table: pd.DataFrame, target: Target) -> Axes:
    """A bar for each feature's stability index, ``psi``, and a mark at what ``chance`` could reach."""
    title = "Population stability"
    if len(table) > _MOST_BARS:
        title += f": the {_MOST_BARS} largest of {len(table):,}"
    table = table.nlargest(_MOST_BARS, "psi")
    axes, y = new_axes(target, title, rows_height(len(table))), np.arange(len(table))
    axes.barh(y, table["psi"], 0.6, color=np.where(table["psi"] > table["chance"], COLOURS[1], COLOURS[0]))
    marks = axes.vlines(table["chance"], y - 0.4, y + 0.4, "black")
    add_legend(axes, [marks], ["chance, one time in twenty"], loc="lower right")
    name_rows(axes, table.index.tolist())
    axes.set_xlabel("Population stability index")
    return axes
