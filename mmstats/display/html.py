"""Blocks as HTML. Alignment is inline, so that a fragment needs no style sheet."""

from collections.abc import Sequence
from html import escape

from mmstats.display.blocks import Element, Fields, Table
from mmstats.display.characters import printable

_STYLES = {"l": "text-align:left", "r": "text-align:right;white-space:nowrap"}
_RULED, _SPACED = "border-collapse:collapse;border-top:2px solid;border-bottom:2px solid", ";padding:2px 8px"


def render(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = [f"<h3>{_escape(title)}</h3>"] if title else []
    # The two other classes stop a notebook from typesetting what lies between two dollar signs.
    opening = '<div class="mmstats-summary tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *heading, *map(render_block, blocks), "</div>"])


def render_block(block: Element) -> str:
    """One block, with all its text escaped."""
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Fields):
        rows = [_row(item, "ll", stub=1) for item in block.items]
        return "\n".join(['<table class="mmstats-fields">', *rows, "</table>"])
    text = _escape(block.text)
    return f"<p><strong>{text}</strong></p>" if block.strong else f"<p>{text}</p>"


def _escape(text: str) -> str:
    return escape(printable(text))


def _cell(text: str, align: str, scope: str | None, style: str = "") -> str:
    tag, attribute = ("th", f' scope="{scope}"') if scope else ("td", "")
    return f'<{tag}{attribute} style="{_STYLES[align]}{style}">{_escape(text)}</{tag}>'


def _row(cells: Sequence[str], align: str, stub: int, style: str = "") -> str:
    inside = "".join(
        _cell(cell, align[j], "row" if j < stub else None, style) for j, cell in enumerate(cells)
    )
    return f"<tr>{inside}</tr>"


def _table(table: Table) -> str:
    caption = f'<caption style="caption-side:top;text-align:left">{_escape(table.title)}</caption>'
    header = "".join(
        _cell(cell, align, "col", f"{_SPACED};border-bottom:1px solid" * table.ruled)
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
            *(f'<p class="mmstats-note"><small>{_escape(note)}</small></p>' for note in table.notes),
            "</div>",
        ]
    )
