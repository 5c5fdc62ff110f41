"""The merge tree, with the p-value of each test and the cut between models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmstats.display.numbers import count_of, format_probability
from mmstats.display.plots.canvas import (
    GREY,
    MOST_LABELS,
    Axes,
    Target,
    label_size,
    name_rows,
    new_axes,
    rows_height,
    style,
)


@dataclass(frozen=True)
class Node:
    """With K leaves, node K + i is the i-th, and comes after its children. ``log_p`` is None if it was not
    tested. The groups under a ``split`` node do not share a model."""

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
    """Leaf i is called ``names[i]`` and has the model ``labels[models[i]]``.

    Distance across the page shows only the order of the joins, so that one line can be the cut. With more
    leaves than can be named, each branch below the cut is drawn as one.
    """
    n_leaves = len(names)
    every = [Node(())] * n_leaves + list(nodes)
    model, size, height = list(models), [1] * n_leaves, [0] * n_leaves
    for node in nodes:
        model.append(model[node.children[0]])
        size.append(sum(size[child] for child in node.children))
        height.append(1 + max(height[c] if every[c].split == node.split else 0 for c in node.children))
    fold = n_leaves > MOST_LABELS
    order = _drawing_order(every, model, fold)
    tips = [at for at in order if at < n_leaves or (fold and not every[at].split)]
    y = {at: float(row) for row, at in enumerate(tips)}
    x = dict.fromkeys(tips, 0.0)
    inner = sorted(set(order) - set(tips))
    below = max((height[at] for at in inner if not every[at].split), default=0)
    above = max((height[at] for at in inner if every[at].split), default=0)
    # A p-value is written on its node's stem, and needs about two steps of room.
    step = (
        0.6 if len([at for at in inner if not every[at].split and every[at].log_p is not None]) < below else 2
    )
    cut = below * step + 2.2

    axes = new_axes(ax, title, rows_height(len(tips)))
    for at in inner:
        node = every[at]
        x[at] = cut + 2 * height[at] - 1.5 if node.split else height[at] * step
        rows = [y[child] for child in node.children]
        y[at] = (min(rows) + max(rows)) / 2
        colour = GREY if node.split else style(model[at])["color"]
        axes.vlines(x[at], min(rows), max(rows), colors=colour, linewidth=1.1)
        for child in node.children:
            colour = GREY if every[child].split else style(model[child])["color"]
            axes.hlines(y[child], x[child], x[at], colors=colour, linewidth=1.1)
    for at in order:
        if (log_p := every[at].log_p) is not None and len(tips) <= MOST_LABELS:
            axes.annotate(
                "too few rows" if np.isnan(log_p) else format_probability(log_p),
                (x[at], y[at]),
                xytext=(3, 2),
                textcoords="offset points",
                fontsize=min(label_size(max(len(tips), 8 * above)), 8),
                fontweight="bold" if every[at].split else "normal",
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


def _drawing_order(every: Sequence[Node], model: Sequence[int], fold: bool) -> list[int]:
    """The nodes depth first, without recursion, as a tree of many groups can be deep."""
    children = {child for node in every for child in node.children}
    waiting = sorted(set(range(len(every))) - children, key=lambda at: -model[at])
    order = []
    while waiting:
        order.append(at := waiting.pop())
        if every[at].split or not fold:
            waiting += reversed(every[at].children)
    return order
