"""The parts of a report, and their rendering.

A report is a list of sections, which hold a summary's blocks, equations and pictures. It is written as one
HTML page that needs no other file, or without its pictures as Markdown or LaTeX.
"""

import base64
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from typing import Any, cast

from mmstats.display.blocks import Element, Paragraph, Table, printable
from mmstats.display.numbers import format_number
from mmstats.display.plots.canvas import optional_module
from mmstats.display.summary import HTML, LATEX, MARKDOWN
from mmstats.errors import LimitError, UnavailableError
from mmstats.records.record import Record

# Longer tables are cut here, with a note that says so.
MOST_ROWS = 200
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


def picture_of(subject: Any, kind: str, caption: str, **options: Any) -> Picture:
    """The picture that ``subject.plot(kind, **options)`` draws."""
    return Picture(caption, partial(subject.plot, kind, **options))


def table_of(
    title: str, columns: Mapping[str, Iterable[str]], align: str, notes: Sequence[str] = ()
) -> Table:
    """A table from the cells under each heading, cut at `MOST_ROWS`."""
    return shortened(Table.of_columns(title, columns, align, notes))


def shortened(table: Table) -> Table:
    if len(table.rows) <= MOST_ROWS:
        return table
    cut = f"These are the first {MOST_ROWS} of {len(table.rows):,} rows."
    return replace(table, rows=table.rows[:MOST_ROWS], notes=[*table.notes, cut])


def format_ends(low: float, high: float, write: Callable[[float], str] = format_number) -> str:
    """An interval, by its two ends.

    >>> format_ends(-0.5, 2), format_ends(float("nan"), float("nan"))
    ('-0.5 to 2', 'NA')
    """
    return "NA" if low != low else f"{write(low)} to {write(high)}"


def cov_types(record: Record) -> list[str]:
    """The kinds of covariance that the models have."""
    asked = record.options.cov_type or "nonrobust"
    return sorted({estimate.cov_type for estimate in record.estimates} or {asked})


def html_page(title: str, sections: Sequence[Section]) -> str:
    """One self-contained page, on which the first section is set apart as the conclusion."""
    jinja = optional_module("jinja2")
    source = files("mmstats.reporting").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja.Environment(autoescape=True, trim_blocks=True, undefined=jinja.StrictUndefined)
    environment.filters["printable"] = printable
    shown = [(section.title, list(filter(None, map(_for_template, section.parts)))) for section in sections]
    return environment.from_string(source).render(title=title, sections=shown)


def _for_template(part: Part) -> tuple[str, Any] | None:
    """The part's kind and content, as page.html takes them, or None for a plot that cannot be drawn."""
    if isinstance(part, Equation):
        return "equation", part
    if not isinstance(part, Picture):
        return "block", HTML.block(part)
    try:
        return "picture", {"caption": part.caption, "svg": _svg(part)}
    except (UnavailableError, LimitError):
        # This result has no such plot, as when nothing was merged.
        return None


def _svg(picture: Picture) -> str:
    """The picture as SVG in base 64. It avoids pyplot and the caller's style, so that the caller's figures
    and settings play no part."""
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
    """Silence matplotlib's warnings of missing glyphs, since the browser has the fonts. It avoids
    ``catch_warnings``, under which another thread could make the filter stay."""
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
    # The renderer writes third-level headings, which become the first and second levels.
    heading, *bodies = _without_pictures(MARKDOWN.render, title, sections)
    return "\n".join([heading.removeprefix("##"), *(body.removeprefix("#") for body in bodies)])


def latex_page(title: str, sections: Sequence[Section]) -> str:
    """A whole document, with everything but the pictures."""
    heading, *bodies = _without_pictures(LATEX.render, title, sections)
    heading = heading.replace("subsection", "section", 1)
    return "\n".join([_LATEX_OPENING, heading, *bodies, "\\end{document}\n"])


def _without_pictures(
    render: Callable[[str, Sequence[Element]], str], title: str, sections: Sequence[Section]
) -> list[str]:
    """The rendered title, and then each rendered section. An equation becomes a paragraph."""
    pieces = [render(title, [])]
    for section in sections:
        parts = [part for part in section.parts if not isinstance(part, Picture)]
        blocks = [Paragraph(str(part)) if isinstance(part, Equation) else part for part in parts]
        pieces.append(render(section.title, blocks))
    return pieces
