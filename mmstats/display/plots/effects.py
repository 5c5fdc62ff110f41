"""A panel for each term: its effect with a band, over the distribution of the rows."""

import math
from numbers import Real

import numpy as np
import pandas as pd

from mmstats.display.plots.canvas import (
    GREY,
    WIDTH,
    Axes,
    Target,
    add_legend,
    literal,
    new_axes,
    panels_of,
    style,
)

_MOST_LEVELS_NAMED = 30
_PER_ROW = 3


def effect_panels(table: pd.DataFrame, curves: set[str], ylabel: str, target: Target) -> Axes:
    """``table`` is as from effects(), with a ``model`` column. ``curves`` names the terms of a number."""
    terms = list(dict.fromkeys(table["term"]))
    across = 2 if len(terms) in (2, 4) else _PER_ROW
    size = WIDTH * 1.3, 2.6 * math.ceil(len(terms) / across) + 0.3
    panels = panels_of(
        target,
        len(terms),
        across,
        size,
        f"One set of axes shows one term. Pass terms={terms[0]!r}, or an empty figure.",
    )
    drawn = [
        _panel(new_axes(panel, term), table[table["term"] == term], term in curves)
        for panel, term in zip(panels, terms, strict=True)
    ]
    drawn[0].set_ylabel(literal(ylabel))
    if len(models := list(dict.fromkeys(table["model"]))) > 1:
        handles = [drawn[0].plot([], [], **style(number))[0] for number in range(len(models))]
        if len(terms) == 1:
            add_legend(drawn[0], handles, models)
        else:
            add_legend(
                drawn[0].figure, handles, models, loc="outside lower center", ncols=min(len(models), _PER_ROW)
            )
    return drawn[0]


def _panel(axes: Axes, table: pd.DataFrame, is_curve: bool) -> Axes:
    models = [own for _, own in table.groupby("model", sort=False)]
    values, rows = models[0]["value"].tolist(), models[0]["rows"].to_numpy(float)
    joined = np.array([is_curve and isinstance(value, Real) for value in values])
    x, many = np.arange(len(values), dtype=float), not is_curve and len(values) > _MOST_LEVELS_NAMED
    if is_curve:
        # A spike is named "= 5", and a missing value goes beyond the last.
        x = pd.to_numeric([str(value).removeprefix("= ") for value in values], errors="coerce").astype(float)
        x[np.isnan(x)] = np.nanmax(x) + 0.15 * (np.nanmax(x) - np.nanmin(x) or 1)
    elif many:
        x = np.argsort(np.argsort(models[0]["effect"].to_numpy())).astype(float)
        axes.set_xlabel(f"{len(values):,} levels, sorted")
    else:
        slant = sum(len(str(value)) for value in values) > 24
        axes.set_xticks(
            x,
            [literal(value, 22) for value in values],
            fontsize=7,
            rotation=40 * slant,
            ha="right" if slant else "center",
        )
    _distribution(axes, x, rows, joined)
    axes.axhline(0, color=GREY, linewidth=0.8)
    is_shared = len(models) > 1 and all(np.allclose(own["effect"], models[0]["effect"]) for own in models)
    for number, own in enumerate(models[:1] if is_shared else models):
        effect, low, high = own[["effect", "conf_low", "conf_high"]].to_numpy(float).T
        look, at = style(number), x + (not is_curve) * 0.5 * ((number + 0.5) / len(models) - 0.5)
        if is_shared:
            look, at = look | {"color": GREY}, x
            axes.set_title("shared", loc="right", fontsize="small", color=GREY)
        axes.plot(x[joined], effect[joined], color=look["color"])
        axes.fill_between(x[joined], low[joined], high[joined], color=look["color"], alpha=0.2, linewidth=0)
        axes.vlines(
            at[~joined],
            low[~joined],
            high[~joined],
            look["color"],
            linewidth=0.3 if many else 1.2,
            alpha=0.4 if many else 1,
        )
        axes.plot(at[~joined], effect[~joined], linestyle="", markersize=1 if many else 4, **look)
    _limit_height(axes, table)
    if is_curve and values[-1] == "missing":
        axes.annotate(
            "missing", (x[-1], 1), xycoords=("data", "axes fraction"), ha="center", va="top", fontsize=7
        )
    return axes


def _limit_height(axes: Axes, table: pd.DataFrame) -> None:
    """The band of a level with next to no rows runs off the panel, instead of flattening all the others."""
    effect, widths = table["effect"], table["conf_high"] - table["conf_low"]
    if (margin := np.ptp(effect) + 2 * widths.median()) > 0:
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, effect.min() - margin), min(high, effect.max() + margin))


def _distribution(axes: Axes, x: np.ndarray, rows: np.ndarray, joined: np.ndarray) -> None:
    """Grey bars along the foot. On a curve, they are the rows near each knot."""
    if np.isfinite(rows).all():
        heights, width = 0.2 * rows / rows.max(), 3 if joined.any() else float(np.clip(100 / len(x), 0.3, 14))
        axes.vlines(
            x, 0, heights, colors="#cccccc", linewidth=width, transform=axes.get_xaxis_transform(), zorder=0
        )
