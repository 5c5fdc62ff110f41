"""Sections as one HTML page that needs nothing else, or as Markdown or LaTeX."""

import base64
import io
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any, cast

from mmstats.display import html, latex, markdown
from mmstats.display.blocks import Element, Paragraph
from mmstats.display.characters import printable
from mmstats.display.plots.canvas import optional_module
from mmstats.errors import LimitError, UnavailableError
from mmstats.reporting.parts import Equation, Part, Picture, Section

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


def as_html(title: str, sections: Sequence[Section]) -> str:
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
        return "block", html.render_block(part)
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


def as_markdown(title: str, sections: Sequence[Section]) -> str:
    """Everything but the pictures."""
    # A summary's heading is of the third level.
    heading, *bodies = _without_pictures(markdown.render, title, sections)
    return "\n".join([heading.removeprefix("##"), *(body.removeprefix("#") for body in bodies)])


def as_latex(title: str, sections: Sequence[Section]) -> str:
    """A whole document, with everything but the pictures."""
    heading, *bodies = _without_pictures(latex.render, title, sections)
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
