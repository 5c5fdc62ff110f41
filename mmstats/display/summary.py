"""A summary: one list of blocks that prints in four formats.

Fitting a table to a page of fixed width.

Each column has a natural width, at which nothing wraps, and a least width, at which it is still readable.
Columns are dealt into panels at their least widths; each panel then shares out the room that it has left.

Blocks as plain text, in the manner of R's summaries.

Blocks as HTML. Alignment is inline, so that a fragment needs no style sheet.

Blocks as Markdown with pipe tables.

A character is escaped only where it could act, so `credit_amount` and `C(job)[T.skilled]` read unchanged.

Blocks as LaTeX, for a document that loads booktabs and longtable.

Greek letters and common mathematical signs become commands. Other scripts pass through as they are, and
need an engine and a font that have them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest

from mmstats.display.blocks import Element, Fields, Paragraph, Table, display_width, pad, printable, wrap

GAP = 2
_LEAST_TEXT = 28
_LEAST_HEADING = 14
_LONGEST_WHOLE_WORD = 46
_LEAST_STUB = 6
_STUB_SHARE = 0.65

Line = tuple[str, ...]


@dataclass(frozen=True)
class Panel:
    """Some of a table's columns. A row with a wrapped cell takes several lines."""

    header: list[Line]
    body: list[Line]
    widths: list[int]
    align: str


def cut_into_panels(table: Table, width: int) -> list[Panel]:
    """Lay `table` out as panels of at most `width` columns, with `GAP` between cells. A later panel
    leaves out the rows that are blank in it."""
    cells = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    by_column = list(zip(*cells, strict=True))
    natural = [max(map(display_width, column)) for column in by_column]
    least = list(map(_least_width, by_column, table.align))

    # The stub must leave room for something else: it is narrowed, or failing that less of it is repeated.
    stub, stub_room = table.stub, int(_STUB_SHARE * width)
    narrowest = [min(size, _LEAST_STUB) for size in least]
    while _span(narrowest[:stub]) > stub_room:
        stub -= 1
    least[:stub] = _widen(narrowest[:stub], least[:stub], stub_room)
    room = width - _span(least[:stub]) - GAP
    least[stub:] = [min(size, room) for size in least[stub:]]

    # A row with a blank name continues the one above it, which must then stay.
    is_named = stub > 0 and all(row[0] for row in cells[1:])

    panels: list[Panel] = []
    for dealt in _deal(cells[0], least, stub, room):
        columns = [*range(stub), *dealt]
        widths = _widen([least[j] for j in columns], [natural[j] for j in columns], width)
        shown = [row for row in cells[1:] if not (panels and is_named) or any(row[j] for j in dealt)]
        header, *rows = (_lines([row[j] for j in columns], widths) for row in (cells[0], *shown))
        body = [line for row in rows for line in row]
        panels.append(Panel(header, body, widths, "".join(table.align[j] for j in columns)))
    return panels


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def _least_width(column: Sequence[str], align: str) -> int:
    heading, body = display_width(column[0]), max(map(display_width, column[1:]), default=0)
    word = max(display_width(word) for cell in column for word in cell.split(" "))
    # A number broken across lines would read as two numbers.
    cell = body if align == "r" else min(body, _LEAST_TEXT)
    return max(min(heading, _LEAST_HEADING), cell, min(word, _LONGEST_WHOLE_WORD))


def _deal(header: list[str], least: list[int], stub: int, room: int) -> list[list[int]]:
    """The columns of each panel, stub aside."""

    def fit(columns: list[int]) -> bool:
        return _span([least[j] for j in columns]) <= room

    units: list[list[int]] = []
    for j in range(stub, len(header)):
        if units and not header[j] and fit([*units[-1], j]):
            units[-1].append(j)
        else:
            units.append([j])
    panels: list[list[int]] = [[]]
    for unit in units:
        if fit(panels[-1] + unit):
            panels[-1] += unit
        else:
            panels.append(unit)
    return panels


def _widen(least: list[int], natural: list[int], width: int) -> list[int]:
    """Share out the room that is left evenly; what one column does not need goes to the others."""
    widths = list(least)
    short = sorted(range(len(widths)), key=lambda j: natural[j] - least[j])
    for done, j in enumerate(short):
        share = (width - _span(widths)) // (len(short) - done)
        widths[j] = min(natural[j], widths[j] + share)
    return widths


def _lines(row: list[str], widths: list[int]) -> list[Line]:
    wrapped = (wrap(cell, width) for cell, width in zip(row, widths, strict=True))
    return list(zip_longest(*wrapped, fillvalue=""))


WIDTH = 100
_WIDEST_LABEL = 30


def as_text(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    return "\n\n".join(filter(None, [_fill(title), *map(text_block, blocks)]))


def text_block(block: Element) -> str:
    """One block, with no line wider than `WIDTH`."""
    if isinstance(block, Table):
        return _text_table(block)
    if isinstance(block, Fields):
        return _fields(block)
    return _fill(block.text)


def _fill(text: str) -> str:
    return "\n".join(wrap(printable(text), WIDTH))


def _fields(fields: Fields) -> str:
    labels = [printable(label) + ": " for label, _ in fields.items]
    indent = max((size for size in map(display_width, labels) if size <= _WIDEST_LABEL), default=GAP)
    lines = []
    for label, (_, value) in zip(labels, fields.items, strict=True):
        first, *rest = wrap(printable(value), WIDTH - indent)
        if display_width(label) > indent:
            lines += [*wrap(label, WIDTH), " " * indent + first]
        else:
            lines.append(pad(label, indent) + first)
        lines += [" " * indent + line for line in rest]
    return "\n".join(line.rstrip(" ") for line in lines)


def _text_table(table: Table) -> str:
    title = table.title if table.title.endswith((":", ".", "?")) else table.title + ":"
    parts = [_fill(title)] if table.title else []
    parts.append("\n\n".join(map(_text_panel, cut_into_panels(table, WIDTH))))
    if table.notes:
        parts += ["---", *map(_fill, table.notes)]
    return "\n".join(parts)


def _text_panel(panel: Panel) -> str:
    lines = [line for line in panel.header if any(line)] + panel.body
    return "\n".join(
        (" " * GAP).join(map(pad, line, panel.widths, panel.align)).rstrip(" ") for line in lines
    )


_STYLES = {"l": "text-align:left", "r": "text-align:right;white-space:nowrap"}
_RULED, _SPACED = "border-collapse:collapse;border-top:2px solid;border-bottom:2px solid", ";padding:2px 8px"


def as_html(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = [f"<h3>{_html_escape(title)}</h3>"] if title else []
    # The two other classes stop a notebook from typesetting what lies between two dollar signs.
    opening = '<div class="mmstats-summary tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *heading, *map(html_block, blocks), "</div>"])


def html_block(block: Element) -> str:
    """One block, with all its text escaped."""
    if isinstance(block, Table):
        return _html_table(block)
    if isinstance(block, Fields):
        rows = [_row(item, "ll", stub=1) for item in block.items]
        return "\n".join(['<table class="mmstats-fields">', *rows, "</table>"])
    text = _html_escape(block.text)
    return f"<p><strong>{text}</strong></p>" if block.strong else f"<p>{text}</p>"


def _html_escape(text: str) -> str:
    return escape(printable(text))


def _html_cell(text: str, align: str, scope: str | None, style: str = "") -> str:
    tag, attribute = ("th", f' scope="{scope}"') if scope else ("td", "")
    return f'<{tag}{attribute} style="{_STYLES[align]}{style}">{_html_escape(text)}</{tag}>'


def _row(cells: Sequence[str], align: str, stub: int, style: str = "") -> str:
    inside = "".join(
        _html_cell(cell, align[j], "row" if j < stub else None, style) for j, cell in enumerate(cells)
    )
    return f"<tr>{inside}</tr>"


def _html_table(table: Table) -> str:
    caption = f'<caption style="caption-side:top;text-align:left">{_html_escape(table.title)}</caption>'
    header = "".join(
        _html_cell(cell, align, "col", f"{_SPACED};border-bottom:1px solid" * table.ruled)
        for cell, align in zip(table.header, table.align, strict=True)
    )
    return "\n".join(
        [
            '<div class="mmstats-table" style="overflow-x:auto">',
            f'<table style="{_RULED}">' if table.ruled else "<table>",
            *([caption] if table.title else []),
            f"<thead><tr>{header}</tr></thead>",
            "<tbody>",
            *(
                _row(row, table.align, table.stub, f"{_SPACED};font-weight:normal" * table.ruled)
                for row in table.rows
            ),
            "</tbody>",
            "</table>",
            *(f'<p class="mmstats-note"><small>{_html_escape(note)}</small></p>' for note in table.notes),
            "</div>",
        ]
    )


_INLINE = re.compile(
    r"""
      [\\`|$]
    | (?<![ ])[*~] | [*~](?![ ])        # harmless with a space on each side
    | (?<![^\W_])_ | _(?![^\W_])        # harmless inside a word
    | &(?=\#?\w+;)                      # an entity
    | (?<=\])[(\[] | \[(?=\^)           # a link, an image or a footnote
    | :(?=//) | (?<=www)\.              # a bare address
    | (?<![^ ])\#(?=\#*$)               # the closing marks of a heading
    """,
    re.VERBOSE | re.IGNORECASE,
)
_TAG = re.compile(r"<(?! )")
# What would make a line a heading, a quotation, a list, a rule or a link's definition.
_LINE_START = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=[-+#>\[]))")
_WIDEST_PADDING = 40


def as_markdown(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = f"### {_markdown_escape(title)}" if title else ""
    return "\n\n".join(filter(None, [heading, *map(markdown_block, blocks)])) + "\n"


def markdown_block(block: Element) -> str:
    """One block, with all its text escaped."""
    if isinstance(block, Table):
        return _markdown_table(block)
    if isinstance(block, Fields):
        return "\n".join(
            f"- {_strong(label + ':')} {_markdown_escape(value)}" for label, value in block.items
        )
    return _strong(block.text) if block.strong else _markdown_paragraph(block.text)


def _markdown_escape(text: str) -> str:
    return _TAG.sub("&lt;", _INLINE.sub(r"\\\g<0>", printable(text).strip()))


def _strong(text: str) -> str:
    escaped = _markdown_escape(text)
    return f"**{escaped}**" if escaped else ""


def _markdown_paragraph(text: str) -> str:
    return _LINE_START.sub(r"\g<0>\\", _markdown_escape(text))


def _markdown_cell(text: str) -> str:
    # Stars alone in a cell have nothing to emphasise.
    return text if set(text) == {"*"} else _markdown_escape(text)


def _markdown_table(table: Table) -> str:
    header, *rows = cells = [[_markdown_cell(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [
        min(max(3, *map(display_width, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)
    ]
    rule = [
        ":".ljust(width, "-") if align == "l" else ":".rjust(width, "-")
        for width, align in zip(widths, table.align, strict=True)
    ]
    lines = [f"| {' | '.join(map(pad, row, widths, table.align))} |" for row in (header, rule, *rows)]
    return "\n\n".join(
        filter(None, [_strong(table.title), "\n".join(lines), *map(_markdown_paragraph, table.notes)])
    )


# About as many small characters as fit across the text of the article class.
_WIDTH = 78

_SYMBOLS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi "
    "ΩOmega ≤leq ≥geq ≠neq ≈approx ∞infty √surd"
)
_COMMANDS = str.maketrans(
    {special: "\\" + special for special in "#$%&_{}"}
    | {symbol[0]: rf"\ensuremath{{\{symbol[1:]}}}" for symbol in _SYMBOLS.split()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": r"\ensuremath{-}",
    }
)
_LIGATURES = re.compile(r"([-',])(?=\1)")


def as_latex(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = rf"\subsection*{{{_latex_escape(title)}}}" if title else ""
    return "\n\n".join(filter(None, [heading, *map(latex_block, blocks)])) + "\n"


def latex_block(block: Element) -> str:
    """One block, with all its text escaped. A wide table is cut into panels."""
    if isinstance(block, Table):
        return _latex_table(block)
    if isinstance(block, Fields):
        return "\n".join(
            _latex_paragraph(rf"\textbf{{{_latex_escape(label)}:}} {_latex_escape(value)}")
            for label, value in block.items
        )
    text = _latex_escape(block.text)
    return "\\medskip\n" + _latex_paragraph(rf"\textbf{{{text}}}" if block.strong else text)


def _latex_escape(text: str) -> str:
    return _LIGATURES.sub(r"\1{}", printable(text).translate(_COMMANDS))


def _latex_paragraph(latex: str) -> str:
    return rf"\noindent {latex}\par"


def _latex_table(table: Table) -> str:
    title = _latex_paragraph(rf"\textbf{{{_latex_escape(table.title)}}}") + r"\nopagebreak"
    return "\n".join(
        [
            *([r"\medskip", title] if table.title else []),
            r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}",
            *map(_latex_panel, cut_into_panels(table, _WIDTH)),
            *(_latex_paragraph(_latex_escape(note)) for note in table.notes),
            r"\endgroup",
        ]
    )


def _latex_panel(panel: Panel) -> str:
    return "\n".join(
        [
            rf"\begin{{longtable}}[l]{{@{{}}{panel.align}@{{}}}}",
            r"\toprule",
            *map(_line, panel.header),
            r"\midrule",
            r"\endhead",
            *map(_line, panel.body),
            r"\bottomrule",
            r"\end{longtable}",
        ]
    )


def _line(cells: Line) -> str:
    line = " & ".join(map(_latex_escape, cells))
    # The line break or rule before this line would take a leading [ or * as its own argument.
    guard = "{}" if line.lstrip().startswith(("[", "*")) else ""
    return rf"{guard}{line} \\"


__all__ = ["Element", "Fields", "Paragraph", "Summary", "Table"]


@dataclass(frozen=True, repr=False)
class Summary:
    """What ``summary()`` returns: a title and its blocks. It prints as text, and as HTML in a notebook.

    >>> table = Table("Coefficients", ["", "Estimate"], [["age", "0.25"], ["income", "-1.50"]], "lr")
    >>> Summary("A model", [Fields([("Family", "binomial")]), table])
    A model
    <BLANKLINE>
    Family: binomial
    <BLANKLINE>
    Coefficients:
            Estimate
    age         0.25
    income     -1.50
    """

    title: str
    blocks: Sequence[Element]

    @property
    def tables(self) -> list[Table]:
        """The blocks that are tables, in order."""
        return [block for block in self.blocks if isinstance(block, Table)]

    def named(self, *names: str) -> list[Table]:
        """The tables that have one of these names, such as "coefficients" or "tests", in order."""
        return [table for table in self.tables if table.name in names]

    def as_text(self) -> str:
        """Plain text, at most 100 columns wide."""
        return as_text(self.title, self.blocks)

    def as_html(self) -> str:
        """A fragment of HTML."""
        return as_html(self.title, self.blocks)

    def as_latex(self) -> str:
        """A fragment of LaTeX, which needs the booktabs and longtable packages."""
        return as_latex(self.title, self.blocks)

    def as_markdown(self) -> str:
        """Markdown with pipe tables."""
        return as_markdown(self.title, self.blocks)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
