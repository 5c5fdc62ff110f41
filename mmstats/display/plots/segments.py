"""Plots of segments: the merge tree, s-scores and their null, and a mixture's memberships and progress."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from mmstats.arrays import Floats
from mmstats.display.numbers import count_of, format_df, format_probability
from mmstats.display.plots.canvas import (
    COLOURS,
    GREY,
    MOST_LABELS,
    WIDTH,
    Axes,
    Target,
    add_legend,
    label_size,
    name_rows,
    name_ticks,
    new_axes,
    optional_module,
    rows_height,
    style,
)

_LARGEST_WRITTEN_MATRIX = 8
_P_BANDS = (1e-6, 0.001, 0.01, 0.05, 0.2)
_MOST_MEMBERS = 600
_HATCHES = ("", "///", "...", "xxx")


@dataclass(frozen=True)
class Node:
    """A join in the merge tree. With K leaves, the i-th join has the number K + i, after its children.

    ``log_p`` is None if it was not tested. The groups under a ``split`` node do not share a model.
    """

    children: tuple[int, ...]
    log_p: float | None = None
    split: bool = False


def merge_tree(
    names: Sequence[str],
    models: Sequence[int],
    labels: Sequence[str],
    nodes: Sequence[Node],
    title: str,
    ax: Target = None,
) -> Axes:
    """The merge tree, with the p-value of each test and the cut between models.

    Leaf i is called ``names[i]`` and has the model ``labels[models[i]]``. Distance across the page shows only
    the order of the joins, so that one line can be the cut. With more leaves than can be named, each branch
    below the cut is drawn as one.
    """
    n_leaves = len(names)
    tree = [Node(())] * n_leaves + list(nodes)
    model, size, height = list(models), [1] * n_leaves, [0] * n_leaves
    for node in nodes:
        model.append(model[node.children[0]])
        size.append(sum(size[child] for child in node.children))
        height.append(1 + max(height[c] if tree[c].split == node.split else 0 for c in node.children))
    fold = n_leaves > MOST_LABELS
    order = _drawing_order(tree, model, fold)
    tips = [at for at in order if at < n_leaves or (fold and not tree[at].split)]
    y = {at: float(row) for row, at in enumerate(tips)}
    x = dict.fromkeys(tips, 0.0)
    inner = sorted(set(order) - set(tips))
    below = max((height[at] for at in inner if not tree[at].split), default=0)
    above = max((height[at] for at in inner if tree[at].split), default=0)
    # A p-value is written on its node's stem, and needs about two steps of room.
    n_tested_below = sum(not tree[at].split and tree[at].log_p is not None for at in inner)
    step = 0.6 if n_tested_below < below else 2
    cut = below * step + 2.2

    axes = new_axes(ax, title, rows_height(len(tips)))
    for at in inner:
        node = tree[at]
        x[at] = cut + 2 * height[at] - 1.5 if node.split else height[at] * step
        rows = [y[child] for child in node.children]
        y[at] = (min(rows) + max(rows)) / 2
        colour = GREY if node.split else style(model[at])["color"]
        axes.vlines(x[at], min(rows), max(rows), colors=colour, linewidth=1.1)
        for child in node.children:
            colour = GREY if tree[child].split else style(model[child])["color"]
            axes.hlines(y[child], x[child], x[at], colors=colour, linewidth=1.1)
    for at in order:
        if (log_p := tree[at].log_p) is not None and len(tips) <= MOST_LABELS:
            axes.annotate(
                "too few rows" if np.isnan(log_p) else format_probability(log_p),
                (x[at], y[at]),
                xytext=(3, 2),
                textcoords="offset points",
                fontsize=min(label_size(max(len(tips), 8 * above)), 8),
                fontweight="bold" if tree[at].split else "normal",
                bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.2, "alpha": 0.85},
            )
    for number in dict.fromkeys(model[at] for at in tips):
        rows = [y[at] for at in tips if model[at] == number]
        axes.plot(np.zeros(len(rows)), rows, linestyle="", markersize=4.5, **style(number))
    axes.axvline(cut, color="black", linestyle="--", linewidth=0.8)
    titles = [names[at] if at < n_leaves else count_of(size[at], "group") for at in tips]
    name_rows(axes, [f"{name}  {labels[model[at]]}" for name, at in zip(titles, tips, strict=True)])
    axes.set_xticks([cut], ["cut"])
    axes.set_xlabel("Groups joined to the left of the cut share a model", fontsize="small")
    axes.set_xlim(-0.02 * (cut + 2 * above), cut + 2 * above + 0.8)
    axes.spines[["left", "bottom"]].set_visible(False)
    return axes


def _drawing_order(tree: Sequence[Node], model: Sequence[int], fold: bool) -> list[int]:
    """The nodes depth first, without recursion, as a tree of many groups can be deep."""
    children = {child for node in tree for child in node.children}
    waiting = sorted(set(range(len(tree))) - children, key=lambda at: -model[at])
    order = []
    while waiting:
        at = waiting.pop()
        order.append(at)
        if tree[at].split or not fold:
            waiting += reversed(tree[at].children)
    return order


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

    Darker pairs differ more, and grey ones were not tested. ``blocks`` are sizes to frame on the diagonal.
    """
    axes, matplotlib = _matrix_axes(names, title, ax), optional_module("matplotlib")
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
    _write_entries(axes, log10, lambda value: format_probability(value * math.log(10)))
    for start, length in zip(np.cumsum([0, *blocks]) - 0.5, blocks, strict=False):
        low, high = start, start + length
        axes.plot([low, high, high, low, low], [low, low, high, high, low], color=COLOURS[1], linewidth=1.5)
    return axes


def share_map(shares: Floats, names: Sequence[str], title: str, ax: Target = None) -> Axes:
    """A square matrix of shares, from 0 to 1."""
    axes = _matrix_axes(names, title, ax)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.figure.colorbar(image, ax=axes, shrink=0.7, label="Share of the subsamples")
    _write_entries(axes, shares, "{:.0%}".format)
    return axes


def _matrix_axes(names: Sequence[str], title: str, ax: Target) -> Axes:
    size = len(names)
    side = min(2.8 + 0.3 * size, WIDTH + 0.5)
    axes = new_axes(ax, title, side, max(side + 1, 6))
    font = max(min(label_size(size), 400 / size), 4)
    rotation = 90 if size > 12 or max(map(len, names)) > 4 else 0
    name_ticks(axes.xaxis, names, rotation=rotation, fontsize=font)
    name_ticks(axes.yaxis, names, fontsize=font)
    axes.set(xlim=(-0.5, size - 0.5), ylim=(size - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    return axes


def _write_entries(axes: Axes, values: Floats, write: Callable[[float], str]) -> None:
    if len(values) > _LARGEST_WRITTEN_MATRIX:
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
    if df_resid is None:
        distribution, name = stats.chi2(df), f"χ²({format_df(df)})"
    else:
        distribution = stats.f(df, df_resid, scale=df)
        name = f"{format_df(df)} × F({format_df(df)}, {format_df(df_resid)})"
    critical, far = distribution.isf(alpha), max(distribution.isf(min(alpha, 0.01) / 10), 1)
    end = max(far, 1.1 * min(statistic, 3 * far))
    q = np.linspace(end / 400, end, 800)
    axes = new_axes(ax, title, 3.4)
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


def responsibilities(
    shares: Floats, labels: Sequence[str], names: Sequence[str] | None, ax: Target = None
) -> Axes:
    """Stacked probabilities, ``shares`` (members × models). Members are groups if named, and else rows.

    They are sorted by their likeliest model, then by how sure it is, so a clear mixture makes solid blocks.
    """
    order = np.lexsort((-shares.max(axis=1), shares.argmax(axis=1)))
    members = "row" if names is None else "group"
    height = 4 if names is None else rows_height(len(names))
    axes = new_axes(ax, f"Each {members}'s probability of belonging to each model", height)
    shown = order[np.linspace(0, len(order) - 1, min(len(order), _MOST_MEMBERS)).round().astype(np.intp)]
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
        steps = np.arange(1, len(gap) + 1)
        (lines[name],) = axes.plot(
            steps, gap, color=colour, linewidth=layer - 1.2, marker="o", markevery=[-1], zorder=layer
        )
    axes.set_yscale("symlog", linthresh=0.01)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="Step", ylabel="Objective below the best", ylim=(-0.002, None))
    if len(lines) > 1:
        add_legend(axes, list(lines.values()), list(lines))
    return axes
