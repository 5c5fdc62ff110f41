"""A mixture's memberships, and the convergence of its objective."""

from collections.abc import Sequence

import numpy as np

from mmstats.arrays import Floats
from mmstats.display.plots.canvas import (
    COLOURS,
    GREY,
    Axes,
    Target,
    add_legend,
    name_rows,
    new_axes,
    rows_height,
    style,
)

_MOST_BANDS = 600
_HATCHES = ("", "///", "...", "xxx")


def responsibilities(
    shares: Floats, labels: Sequence[str], names: Sequence[str] | None, ax: Target = None
) -> Axes:
    """``shares`` has a row a member, and a column a model. Members are groups if they have ``names``.

    They are sorted by their likeliest model, then by how sure it is, so a clear mixture makes solid blocks.
    """
    order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    members = "row" if names is None else "group"
    height = 4 if names is None else rows_height(len(names))
    axes = new_axes(ax, f"Each {members}'s probability of belonging to each model", height)
    shown = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_BANDS)).round().astype(np.intp)]
    ends = np.cumsum(shares[shown], axis=1)
    edges = np.linspace(-0.5, len(order) - 0.5, len(shown) + 1)
    bands = [
        axes.stairs(
            ends[:, model],
            edges,
            baseline=ends[:, model] - shares[shown, model],
            orientation="horizontal",
            fill=True,
            facecolor=style(model)["color"],
            edgecolor="white",
            linewidth=0.5,
            hatch=_HATCHES[model // len(COLOURS) % len(_HATCHES)],
        )
        for model in range(len(labels))
    ]
    if names is None:
        axes.set(ylim=(len(order) - 0.5, -0.5), ylabel="Rows, sorted")
    else:
        name_rows(axes, [names[at] for at in order])
    axes.set(xlim=(0, 1), xlabel="Responsibility")
    add_legend(axes, bands[:20], labels[:20])
    return axes


def convergence(traces: Sequence[Floats], title: str, ax: Target = None) -> Axes:
    """How far each run's objective is below the best that any reached, step by step."""
    axes = new_axes(ax, title)
    best = max(range(len(traces)), key=lambda run: traces[run][-1])
    lines = {}
    for run, trace in enumerate(traces):
        name, colour, layer = ("best", COLOURS[1], 3) if run == best else ("others", GREY, 2)
        gap = np.maximum(np.max(traces[best]) - trace, 0)
        (lines[name],) = axes.plot(
            np.arange(1, len(gap) + 1),
            gap,
            color=colour,
            linewidth=layer - 1.2,
            marker="o",
            markevery=[-1],
            zorder=layer,
        )
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Step", ylabel="Objective below the best", ylim=(-0.002, None))
    if len(lines) > 1:
        add_legend(axes, list(lines.values()), list(lines))
    return axes
