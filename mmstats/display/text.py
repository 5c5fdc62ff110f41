"""Blocks as plain text, in the manner of R's summaries."""

from collections.abc import Sequence

from mmstats.display.blocks import Element, Fields, Table
from mmstats.display.characters import display_width, pad, printable, wrap
from mmstats.display.panels import GAP, Panel, cut_into_panels

WIDTH = 100
_WIDEST_LABEL = 30


def render(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    return "\n\n".join(filter(None, [_fill(title), *map(render_block, blocks)]))


def render_block(block: Element) -> str:
    """One block, with no line wider than `WIDTH`."""
    if isinstance(block, Table):
        return _table(block)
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


def _table(table: Table) -> str:
    title = table.title if table.title.endswith((":", ".", "?")) else table.title + ":"
    parts = [_fill(title)] if table.title else []
    parts.append("\n\n".join(map(_panel, cut_into_panels(table, WIDTH))))
    if table.notes:
        parts += ["---", *map(_fill, table.notes)]
    return "\n".join(parts)


def _panel(panel: Panel) -> str:
    lines = [line for line in panel.header if any(line)] + panel.body
    return "\n".join(
        (" " * GAP).join(map(pad, line, panel.widths, panel.align)).rstrip(" ") for line in lines
    )
