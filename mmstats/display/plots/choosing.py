"""From the name of a plot and its options to the function that draws it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mmstats.display.numbers import list_names
from mmstats.errors import OptionError

Plots = Mapping[str, Callable[..., Any]]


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
