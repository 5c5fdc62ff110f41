"""What all plots share: their axes, colours, labels and legends, and the choice of a plot by its name."""

import importlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from mmstats.display.blocks import printable
from mmstats.display.numbers import list_names
from mmstats.errors import OptionError, UnavailableError

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# matplotlib is optional, so these name its classes without importing them.
Axes: TypeAlias = "matplotlib.axes.Axes"
# Axes to draw on, an empty figure for the plot to size, or None for a new pyplot figure.
Target: TypeAlias = "Axes | matplotlib.figure.Figure | None"
# The functions that draw an object's plots, by kind. The first is the default.
Plots = Mapping[str, Callable[..., Any]]

# Okabe and Ito's palette, without its yellow. Markers and dashes repeat what the colours say.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = ("o", "s", "^", "D", "v", "P", "X")
DASHES = ("-", "--", "-.", ":")
GREY = "#666666"
WIDTH = 7.0
MOST_LABELS = 80
_LONGEST_NAME = 40


def optional_module(name: str) -> ModuleType:
    """A module of the ``report`` extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnavailableError(
            f"Plots and HTML reports need {name.partition('.')[0]}. Install it: pip install matplotlib jinja2"
        ) from error


def new_axes(target: Target, title: str, height: float = 4.0, width: float = WIDTH) -> Axes:
    """Titled axes. The size, in inches, applies unless the caller brought axes of their own."""
    if target is None:
        target = optional_module("matplotlib.pyplot").figure()
    ax: Any = target
    if isinstance(ax, optional_module("matplotlib.figure").Figure):
        ax.set_size_inches(width, height)
        ax.set_layout_engine("constrained")
        ax = ax.add_subplot()
    elif not isinstance(ax, optional_module("matplotlib.axes").Axes):
        raise OptionError(f"ax must be matplotlib axes or an empty figure, not {type(target).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_title("\n".join(literal(line, 100) for line in title.split("\n")), loc="left", fontsize="medium")
    return ax


def panels_of(
    target: Target, count: int, across: int, size: tuple[float, float], refusal: str
) -> list[Target]:
    """``count`` panels of one figure, ``across`` to a row. Axes hold only one: more raise ``refusal``."""
    if count == 1:
        return [target]
    figure = optional_module("matplotlib.pyplot").figure() if target is None else target
    if not isinstance(figure, optional_module("matplotlib.figure").Figure):
        raise OptionError(refusal)
    figure.set_size_inches(*size)
    figure.set_layout_engine("constrained")
    return [figure.add_subplot(math.ceil(count / across), across, place + 1) for place in range(count)]


def literal(name: object, longest: int = _LONGEST_NAME) -> str:
    r"""Text that matplotlib will not take for mathematics, with its middle cut out if it is long.

    >>> print(literal("$5 to $10"), literal("employment[T.seven_years]", 15))
    \$5 to \$10 employm…_years]
    """
    text = printable(str(name))
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[-(longest // 2) :]}"
    return text.replace("$", r"\$")


def style(number: int) -> dict[str, Any]:
    """The colour and marker of a series."""
    turn, place = divmod(number, len(COLOURS))
    return {"color": COLOURS[place], "marker": _MARKERS[(place + turn) % len(_MARKERS)]}


def rows_height(n_rows: int, row_height: float = 0.28) -> float:
    """The inches that rows need, up to the height of a page."""
    return min(1.5 + row_height * max(n_rows, 2), 9.5)


def label_size(n_labels: int) -> float:
    return 9 if n_labels <= 30 else 7.5 if n_labels <= 62 else 6


def name_ticks(axis: Any, names: Sequence[object], **text: Any) -> None:
    """Put names at 0, 1, 2, ..., or at every few of those if there is no room for all."""
    places = range(0, len(names), max(math.ceil(len(names) / MOST_LABELS), 1))
    axis.set_ticks(
        places, [literal(names[at]) for at in places], **{"fontsize": label_size(len(names)), **text}
    )
    axis.set_tick_params(length=0)


def tick_angle(crowded: bool) -> dict[str, Any]:
    """The text options of tick labels, which are slanted if they are crowded."""
    return {"rotation": 40, "ha": "right"} if crowded else {"rotation": 0, "ha": "center"}


def name_rows(ax: Axes, names: Sequence[object]) -> None:
    """A row for each name, the first at the top."""
    name_ticks(ax.yaxis, names)
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)


def add_legend(
    ax: "Axes | matplotlib.figure.FigureBase", handles: Sequence[Any], names: Sequence[object], **where: Any
) -> None:
    """A legend, beside the axes unless placed."""
    where = where or {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # Some versions of matplotlib leave out a label that starts with an underscore, so names go in afterwards.
    legend = ax.legend(handles, ["name"] * len(names), frameon=False, fontsize="small", **where)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(literal(name))


def choose(plots: Plots, subject: Any, kind: str | None, **options: Any) -> Any:
    """Draw the plot of this kind, or the first if none is named."""
    kind = next(iter(plots)) if kind is None else kind
    if not isinstance(kind, str) or kind not in plots:
        raise OptionError(
            f"A {type(subject).__name__} has no plot {kind!r}. Choose from {', '.join(map(repr, plots))}."
        )
    known = list(inspect.signature(plots[kind]).parameters)[1:]
    if unknown := [name for name in options if name not in known]:
        raise OptionError(f"The {kind!r} plot has no option {unknown[0]!r}. It takes {list_names(known)}.")
    return plots[kind](subject, **options)
