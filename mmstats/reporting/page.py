"""What a report is made of.

Sections as one HTML page that needs nothing else, or as Markdown or LaTeX.
"""

import base64
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, cast

from mmstats.display.blocks import Element, Paragraph, Table, printable
from mmstats.display.numbers import format_number
from mmstats.display.plots.canvas import optional_module
from mmstats.display.summary import as_latex, as_markdown, html_block
from mmstats.errors import LimitError, UnavailableError
from mmstats.records.record import Record

# Longer tables are cut here, with a note of where the rest is.
MOST_ROWS = 200


@dataclass(frozen=True)
class Picture:
    """``draw(ax=figure)`` makes it. Only HTML has pictures."""

    caption: str
    draw: Callable[..., Any]


@dataclass(frozen=True)
class Equation:
    """``left`` equals the sum of the ``terms``, each of which but the first starts with its sign."""

    left: str
    terms: Sequence[str]

    def __str__(self) -> str:
        return f"{self.left} = {' '.join(self.terms)}"


Part = Element | Picture | Equation


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[Part]


def table_of(
    title: str, columns: Mapping[str, Iterable[str]], align: str, notes: Sequence[str] = ()
) -> Table:
    """As `Table.of_columns`, cut at `MOST_ROWS`."""
    return shortened(Table.of_columns(title, columns, align, notes))


def shortened(table: Table) -> Table:
    if len(table.rows) <= MOST_ROWS:
        return table
    cut = f"These are the first {MOST_ROWS} of {len(table.rows):,} rows."
    return replace(table, rows=table.rows[:MOST_ROWS], notes=[*table.notes, cut])


def span(low: float, high: float, write: Callable[[float], str] = format_number) -> str:
    """An interval in words.

    >>> span(-0.5, 2), span(float("nan"), float("nan"))
    ('-0.5 to 2', 'NA')
    """
    return "NA" if low != low else f"{write(low)} to {write(high)}"


def cov_types(record: Record) -> list[str]:
    """The kinds of covariance that the models have."""
    asked = record.options.cov_type or "nonrobust"
    return sorted({estimate.cov_type for estimate in record.estimates} or {asked})


# Text stays text, for the browser to draw in any script, and a fixed salt makes the file repeatable.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "mmstats"}
# matplotlib's style belongs to the process, so two reports must not set and restore it across each other.
_DRAWING = threading.Lock()
_LATEX_OPENING = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage[margin=25mm]{geometry}
\usepackage{booktabs,longtable}
\setlength{\parskip}{3pt}
\begin{document}
\raggedright
"""


def html_page(title: str, sections: Sequence[Section]) -> str:
    """The first section is set apart as the conclusion."""
    jinja = optional_module("jinja2")
    source = files("mmstats.reporting").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja.Environment(autoescape=True, trim_blocks=True, undefined=jinja.StrictUndefined)
    environment.filters["printable"] = printable
    shown = [(section.title, list(filter(None, map(_for_template, section.parts)))) for section in sections]
    return environment.from_string(source).render(title=title, sections=shown)


def _for_template(part: Part) -> tuple[str, Any] | None:
    if isinstance(part, Equation):
        return "equation", part
    if not isinstance(part, Picture):
        return "block", html_block(part)
    try:
        return "picture", {"caption": part.caption, "svg": _svg(part)}
    except (UnavailableError, LimitError):
        # This result has no such plot, as when nothing was merged.
        return None


def _svg(picture: Picture) -> str:
    """In base 64. It avoids pyplot and the caller's style, so that their figures play no part."""
    figure_class, image = optional_module("matplotlib.figure").Figure, io.BytesIO()
    with _DRAWING, optional_module("matplotlib.style").context(["default", _SVG]), _without_glyph_warnings():
        figure = figure_class()
        picture.draw(ax=figure)
        figure.savefig(
            image, format="svg", dpi=150, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    return base64.b64encode(image.getvalue()).decode("ascii")


@contextmanager
def _without_glyph_warnings() -> Iterator[None]:
    """The browser has the fonts. Under ``catch_warnings``, another thread could make the filter stay."""
    filters = cast(list, warnings.filters)
    entry = ("ignore", re.compile("Glyph .* missing from"), UserWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):
            filters.remove(entry)


def markdown_page(title: str, sections: Sequence[Section]) -> str:
    """Everything but the pictures."""
    # A summary's heading is of the third level.
    heading, *bodies = _without_pictures(as_markdown, title, sections)
    return "\n".join([heading.removeprefix("##"), *(body.removeprefix("#") for body in bodies)])


def latex_page(title: str, sections: Sequence[Section]) -> str:
    """A whole document, with everything but the pictures."""
    heading, *bodies = _without_pictures(as_latex, title, sections)
    return "\n".join(
        [_LATEX_OPENING, heading.replace("subsection", "section", 1), *bodies, "\\end{document}\n"]
    )


def _without_pictures(
    render: Callable[[str, Sequence[Element]], str], title: str, sections: Sequence[Section]
) -> list[str]:
    pieces = [render(title, [])]
    for section in sections:
        parts = [part for part in section.parts if not isinstance(part, Picture)]
        pieces.append(
            render(section.title, [Paragraph(str(p)) if isinstance(p, Equation) else p for p in parts])
        )
    return pieces
