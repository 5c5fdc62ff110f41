"""A summary is one list of blocks, which a renderer writes as text, HTML, Markdown or LaTeX.

Text and LaTeX have a page of fixed width, so a wide table is cut into panels. Each column has a natural
width, at which nothing wraps, and a least width, at which it is still readable. Columns are dealt into panels
at their least widths; each panel then shares out the room that it has left.
"""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from mmstats.display.blocks import Element, Fields, Table, display_width, pad, printable, wrap

# Widths, in characters. LaTeX's is about as many small ones as fit across the text of the article class.
WIDTH, _LATEX_WIDTH = 100, 78
_GAP = 2
_LEAST_TEXT, _LEAST_HEADING, _LEAST_STUB = 28, 14, 6
_LONGEST_WHOLE_WORD = 46
_WIDEST_LABEL, _WIDEST_PADDING = 30, 40
# The most of a panel's width that the repeated first columns may take.
_STUB_SHARE = 0.65

_HTML_ALIGN = {"l": "text-align:left", "r": "text-align:right;white-space:nowrap"}
_HTML_RULES = "border-collapse:collapse;border-top:2px solid;border-bottom:2px solid"

_MARKDOWN_INLINE = re.compile(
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
_MARKDOWN_TAG = re.compile(r"<(?! )")
# What would make a line a heading, a quotation, a list, a rule or a link's definition.
_MARKDOWN_LINE_START = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=[-+#>\[]))")

_LATEX_SYMBOLS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi "
    "ΩOmega ≤leq ≥geq ≠neq ≈approx ∞infty √surd"
)
_LATEX_COMMANDS = str.maketrans(
    {special: "\\" + special for special in "#$%&_{}"}
    | {symbol[0]: rf"\ensuremath{{\{symbol[1:]}}}" for symbol in _LATEX_SYMBOLS.split()}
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

_Line = tuple[str, ...]


@dataclass(frozen=True)
class _Panel:
    """Some of a table's columns. A row with a wrapped cell takes several lines."""

    header: list[_Line]
    body: list[_Line]
    widths: list[int]
    align: str


def _cut_into_panels(table: Table, width: int) -> list[_Panel]:
    """Lay `table` out as panels of at most `width` columns, with `_GAP` between cells. A later panel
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
    room = width - _span(least[:stub]) - _GAP
    least[stub:] = [min(size, room) for size in least[stub:]]

    # A row with a blank name continues the one above it, which must then stay.
    is_named = stub > 0 and all(row[0] for row in cells[1:])

    panels: list[_Panel] = []
    for dealt in _deal_columns(cells[0], least, stub, room):
        columns = [*range(stub), *dealt]
        widths = _widen([least[j] for j in columns], [natural[j] for j in columns], width)
        shown = [row for row in cells[1:] if not (panels and is_named) or any(row[j] for j in dealt)]
        header, *rows = (_wrap_row([row[j] for j in columns], widths) for row in (cells[0], *shown))
        body = [line for row in rows for line in row]
        panels.append(_Panel(header, body, widths, "".join(table.align[j] for j in columns)))
    return panels


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _least_width(column: Sequence[str], align: str) -> int:
    heading, body = display_width(column[0]), max(map(display_width, column[1:]), default=0)
    word = max(display_width(word) for cell in column for word in cell.split(" "))
    # A number broken across lines would read as two numbers.
    cell = body if align == "r" else min(body, _LEAST_TEXT)
    return max(min(heading, _LEAST_HEADING), cell, min(word, _LONGEST_WHOLE_WORD))


def _deal_columns(header: list[str], least: list[int], stub: int, room: int) -> list[list[int]]:
    """The columns of each panel, without the stub. One with no heading stays with the one before it."""

    def fits(columns: list[int]) -> bool:
        return _span([least[j] for j in columns]) <= room

    bundles: list[list[int]] = []
    for j in range(stub, len(header)):
        if bundles and not header[j] and fits([*bundles[-1], j]):
            bundles[-1].append(j)
        else:
            bundles.append([j])
    panels: list[list[int]] = [[]]
    for bundle in bundles:
        if fits(panels[-1] + bundle):
            panels[-1] += bundle
        else:
            panels.append(bundle)
    return panels


def _widen(least: list[int], natural: list[int], width: int) -> list[int]:
    """Share out the room that is left evenly; what one column does not need goes to the others."""
    widths = list(least)
    short = sorted(range(len(widths)), key=lambda j: natural[j] - least[j])
    for done, j in enumerate(short):
        share = (width - _span(widths)) // (len(short) - done)
        widths[j] = min(natural[j], widths[j] + share)
    return widths


def _wrap_row(row: list[str], widths: list[int]) -> list[_Line]:
    wrapped = (wrap(cell, width) for cell, width in zip(row, widths, strict=True))
    return list(zip_longest(*wrapped, fillvalue=""))


class _Renderer(ABC):
    """One output format. It escapes all the text that it is given."""

    def render(self, title: str, blocks: Sequence[Element]) -> str:
        return "\n\n".join(self.parts(title, blocks)) + "\n"

    def parts(self, title: str, blocks: Sequence[Element]) -> list[str]:
        """The heading and the blocks, without any that is empty."""
        heading = self.heading(title) if title else ""
        return list(filter(None, [heading, *map(self.block, blocks)]))

    def block(self, block: Element) -> str:
        if isinstance(block, Table):
            return self.table(block)
        if isinstance(block, Fields):
            return self.fields(block.items)
        return self.paragraph(block.text, block.strong)

    @abstractmethod
    def heading(self, title: str) -> str: ...

    @abstractmethod
    def paragraph(self, text: str, strong: bool = False) -> str: ...

    @abstractmethod
    def fields(self, items: Sequence[tuple[str, str]]) -> str: ...

    @abstractmethod
    def table(self, table: Table) -> str: ...


class _Text(_Renderer):
    """Plain text in the manner of R's summaries, with no line wider than `WIDTH`."""

    def render(self, title: str, blocks: Sequence[Element]) -> str:
        return "\n\n".join(self.parts(title, blocks))

    def heading(self, title: str) -> str:
        return self.paragraph(title)

    def paragraph(self, text: str, strong: bool = False) -> str:
        return "\n".join(wrap(printable(text), WIDTH))

    def fields(self, items: Sequence[tuple[str, str]]) -> str:
        labels = [printable(label) + ": " for label, _ in items]
        indent = max((size for size in map(display_width, labels) if size <= _WIDEST_LABEL), default=_GAP)
        lines = []
        for label, (_, value) in zip(labels, items, strict=True):
            first, *rest = wrap(printable(value), WIDTH - indent)
            if display_width(label) > indent:
                lines += [*wrap(label, WIDTH), " " * indent + first]
            else:
                lines.append(pad(label, indent) + first)
            lines += [" " * indent + line for line in rest]
        return "\n".join(line.rstrip(" ") for line in lines)

    def table(self, table: Table) -> str:
        title = table.title if table.title.endswith((":", ".", "?")) else table.title + ":"
        parts = [self.heading(title)] if table.title else []
        parts.append("\n\n".join(map(self.panel, _cut_into_panels(table, WIDTH))))
        if table.notes:
            parts += ["---", *map(self.paragraph, table.notes)]
        return "\n".join(parts)

    def panel(self, panel: _Panel) -> str:
        lines, gap = [line for line in panel.header if any(line)] + panel.body, " " * _GAP
        return "\n".join(gap.join(map(pad, line, panel.widths, panel.align)).rstrip(" ") for line in lines)


class _Html(_Renderer):
    """HTML. Alignment is inline, so that a fragment needs no style sheet."""

    def render(self, title: str, blocks: Sequence[Element]) -> str:
        # The two other classes stop a notebook from typesetting what lies between two dollar signs.
        opening = '<div class="mmstats-summary tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, *self.parts(title, blocks), "</div>"])

    def escape(self, text: str) -> str:
        return html.escape(printable(text))

    def heading(self, title: str) -> str:
        return f"<h3>{self.escape(title)}</h3>"

    def paragraph(self, text: str, strong: bool = False) -> str:
        return f"<p><strong>{self.escape(text)}</strong></p>" if strong else f"<p>{self.escape(text)}</p>"

    def fields(self, items: Sequence[tuple[str, str]]) -> str:
        rows = [self.row(item, "ll", stub=1) for item in items]
        return "\n".join(['<table class="mmstats-fields">', *rows, "</table>"])

    def table(self, table: Table) -> str:
        caption = f'<caption style="caption-side:top;text-align:left">{self.escape(table.title)}</caption>'
        header_style = ";padding:2px 8px;border-bottom:1px solid" if table.ruled else ""
        body_style = ";padding:2px 8px;font-weight:normal" if table.ruled else ""
        lines = [
            '<div class="mmstats-table" style="overflow-x:auto">',
            f'<table style="{_HTML_RULES}">' if table.ruled else "<table>",
            *([caption] if table.title else []),
            f"<thead>{self.row(table.header, table.align, len(table.header), header_style, 'col')}</thead>",
            "<tbody>",
            *(self.row(row, table.align, table.stub, body_style) for row in table.rows),
            "</tbody>",
            "</table>",
            *(f'<p class="mmstats-note"><small>{self.escape(note)}</small></p>' for note in table.notes),
            "</div>",
        ]
        return "\n".join(lines)

    def row(self, cells: Sequence[str], align: str, stub: int, style: str = "", scope: str = "row") -> str:
        """The first ``stub`` cells are headings: of their row, or with the ``scope`` "col" their column."""
        inside = ""
        for j, cell in enumerate(cells):
            tag, attribute = ("th", f' scope="{scope}"') if j < stub else ("td", "")
            inside += f'<{tag}{attribute} style="{_HTML_ALIGN[align[j]]}{style}">{self.escape(cell)}</{tag}>'
        return f"<tr>{inside}</tr>"


class _Markdown(_Renderer):
    """Markdown with pipe tables. A character is escaped only where it could act: not in credit_amount."""

    def escape(self, text: str) -> str:
        return _MARKDOWN_TAG.sub("&lt;", _MARKDOWN_INLINE.sub(r"\\\g<0>", printable(text).strip()))

    def bold(self, text: str) -> str:
        escaped = self.escape(text)
        return f"**{escaped}**" if escaped else ""

    def heading(self, title: str) -> str:
        return f"### {self.escape(title)}"

    def paragraph(self, text: str, strong: bool = False) -> str:
        return self.bold(text) if strong else _MARKDOWN_LINE_START.sub(r"\g<0>\\", self.escape(text))

    def fields(self, items: Sequence[tuple[str, str]]) -> str:
        return "\n".join(f"- {self.bold(label + ':')} {self.escape(value)}" for label, value in items)

    def table(self, table: Table) -> str:
        header, *rows = cells = [list(map(self.cell, row)) for row in (table.header, *table.rows)]
        columns = zip(*cells, strict=True)
        widths = [min(max(3, *map(display_width, column)), _WIDEST_PADDING) for column in columns]
        rule = [
            ":".ljust(width, "-") if align == "l" else ":".rjust(width, "-")
            for width, align in zip(widths, table.align, strict=True)
        ]
        lines = [f"| {' | '.join(map(pad, row, widths, table.align))} |" for row in (header, rule, *rows)]
        parts = [self.bold(table.title), "\n".join(lines), *map(self.paragraph, table.notes)]
        return "\n\n".join(filter(None, parts))

    def cell(self, text: str) -> str:
        # Stars alone in a cell have nothing to emphasise.
        return text if set(text) == {"*"} else self.escape(text)


class _Latex(_Renderer):
    """LaTeX, for a document that loads booktabs and longtable. Greek letters and common mathematical signs
    become commands. Other scripts pass through, and need an engine and a font that have them."""

    def escape(self, text: str) -> str:
        return _LIGATURES.sub(r"\1{}", printable(text).translate(_LATEX_COMMANDS))

    def bold(self, text: str) -> str:
        return rf"\textbf{{{self.escape(text)}}}"

    def unindented(self, latex: str) -> str:
        return rf"\noindent {latex}\par"

    def heading(self, title: str) -> str:
        return rf"\subsection*{{{self.escape(title)}}}"

    def paragraph(self, text: str, strong: bool = False) -> str:
        return "\\medskip\n" + self.unindented(self.bold(text) if strong else self.escape(text))

    def fields(self, items: Sequence[tuple[str, str]]) -> str:
        lines = (f"{self.bold(label + ':')} {self.escape(value)}" for label, value in items)
        return "\n".join(map(self.unindented, lines))

    def table(self, table: Table) -> str:
        lines = [self.paragraph(table.title, strong=True) + r"\nopagebreak"] if table.title else []
        lines.append(r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}")
        for panel in _cut_into_panels(table, _LATEX_WIDTH):
            lines.append(rf"\begin{{longtable}}[l]{{@{{}}{panel.align}@{{}}}}")
            lines += [r"\toprule", *map(self.row, panel.header), r"\midrule", r"\endhead"]
            lines += [*map(self.row, panel.body), r"\bottomrule", r"\end{longtable}"]
        lines += [self.unindented(self.escape(note)) for note in table.notes]
        return "\n".join([*lines, r"\endgroup"])

    def row(self, cells: _Line) -> str:
        line = " & ".join(map(self.escape, cells))
        # The line break or rule before this line would take a leading [ or * as its own argument.
        guard = "{}" if line.lstrip().startswith(("[", "*")) else ""
        return rf"{guard}{line} \\"


TEXT, HTML, MARKDOWN, LATEX = _Text(), _Html(), _Markdown(), _Latex()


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
        return TEXT.render(self.title, self.blocks)

    def as_html(self) -> str:
        """A fragment of HTML."""
        return HTML.render(self.title, self.blocks)

    def as_latex(self) -> str:
        """A fragment of LaTeX, which needs the booktabs and longtable packages."""
        return LATEX.render(self.title, self.blocks)

    def as_markdown(self) -> str:
        """Markdown with pipe tables."""
        return MARKDOWN.render(self.title, self.blocks)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
