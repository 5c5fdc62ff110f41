"""Blocks as Markdown with pipe tables.

A character is escaped only where it could act, so `credit_amount` and `C(job)[T.skilled]` read unchanged.
"""

import re
from collections.abc import Sequence

from mmstats.display.blocks import Element, Fields, Table
from mmstats.display.characters import display_width, pad, printable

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


def render(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = f"### {_escape(title)}" if title else ""
    return "\n\n".join(filter(None, [heading, *map(render_block, blocks)])) + "\n"


def render_block(block: Element) -> str:
    """One block, with all its text escaped."""
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Fields):
        return "\n".join(f"- {_strong(label + ':')} {_escape(value)}" for label, value in block.items)
    return _strong(block.text) if block.strong else _paragraph(block.text)


def _escape(text: str) -> str:
    return _TAG.sub("&lt;", _INLINE.sub(r"\\\g<0>", printable(text).strip()))


def _strong(text: str) -> str:
    escaped = _escape(text)
    return f"**{escaped}**" if escaped else ""


def _paragraph(text: str) -> str:
    return _LINE_START.sub(r"\g<0>\\", _escape(text))


def _cell(text: str) -> str:
    # Stars alone in a cell have nothing to emphasise.
    return text if set(text) == {"*"} else _escape(text)


def _table(table: Table) -> str:
    header, *rows = cells = [[_cell(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [
        min(max(3, *map(display_width, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)
    ]
    rule = [
        ":".ljust(width, "-") if align == "l" else ":".rjust(width, "-")
        for width, align in zip(widths, table.align, strict=True)
    ]
    lines = [f"| {' | '.join(map(pad, row, widths, table.align))} |" for row in (header, rule, *rows)]
    return "\n\n".join(filter(None, [_strong(table.title), "\n".join(lines), *map(_paragraph, table.notes)]))
