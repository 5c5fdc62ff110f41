"""The blocks of a summary, and the measuring and wrapping of their text.

Blocks hold plain text: each renderer does its own escaping. Widths are in a terminal's columns, since
`textwrap` counts code points and overruns with wide East Asian characters.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mmstats.errors import OptionError

_LINE_BREAKS = re.compile(r"[\t\n\v\f\r\x85\u2028\u2029]+")
# Terminal controls, the marks that reorder the rest of a line, and surrogates, which cannot be encoded.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    """Rows of formatted cells.

    `align` has one letter a column, l or r. When a wide table is cut into panels, each repeats the first
    `stub` columns, and a column with an empty heading (stars, say) stays with the one before it. A `name`,
    unlike a title, is for programs to ask for. One that is `ruled` brings its own rules into HTML.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str
    notes: Sequence[str] = ()
    stub: int = 1
    name: str = ""
    ruled: bool = False

    @classmethod
    def of_columns(
        cls,
        title: str,
        columns: Mapping[str, Iterable[str]],
        align: str,
        notes: Sequence[str] = (),
        stub: int = 1,
        name: str = "",
    ) -> "Table":
        """A table from the cells under each heading. The last letter of `align` serves all further ones."""
        rows, width = list(zip(*columns.values(), strict=True)), len(columns)
        return cls(title, list(columns), rows, align.ljust(width, align[-1])[:width], notes, stub, name)

    def __post_init__(self) -> None:
        columns = len(self.header)
        if not columns:
            raise OptionError(f"Table {self.title!r} has no columns. Give it a header.")
        if len(self.align) != columns or set(self.align) - set("lr"):
            raise OptionError(
                f"Table {self.title!r} has align={self.align!r}. Give l or r for each of {columns} columns."
            )
        if not 0 <= self.stub <= columns:
            raise OptionError(f"Table {self.title!r} has stub={self.stub}. Give 0 to {columns}.")
        for number, row in enumerate(self.rows):
            if len(row) != columns:
                raise OptionError(
                    f"Row {number} of table {self.title!r} has {len(row)} cells. Give it {columns}."
                )


@dataclass(frozen=True)
class Fields:
    """Lines of the form "Label: value"."""

    items: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Paragraph:
    """Running text, in bold if `strong` and the format has bold."""

    text: str
    strong: bool = False


Element = Table | Fields | Paragraph


def printable(text: str) -> str:
    r"""Put `text` on one line and spell out its control characters.

    >>> print(printable("north\nwest\x1b[2J"))
    north west\x1b[2J
    """
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], _LINE_BREAKS.sub(" ", text))


def display_width(text: str) -> int:
    """The columns that printable text takes in a terminal.

    >>> display_width("age"), display_width("年齢")
    (3, 4)
    """
    return len(text) if text.isascii() else sum(map(_character_width, text))


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def pad(text: str, width: int, align: str = "l") -> str:
    """Fill `text` with spaces to `width` columns."""
    spaces = " " * (width - display_width(text))
    return text + spaces if align == "l" else spaces + text


def wrap(text: str, width: int) -> list[str]:
    """Break printable text into lines: at spaces, and inside a word only if it is longer than a line.

    >>> wrap("north, south, east", 13)
    ['north, south,', 'east']
    """
    if display_width(text) <= width:
        return [text]
    lines = [""]
    for spaces, word in re.findall(r"( *)([^ ]+)", text):
        if display_width(lines[-1] + spaces + word) <= width:
            lines[-1] += spaces + word
        else:
            lines += _break_word(word, width)
    return [line for line in lines if line] or [""]


def _break_word(word: str, width: int) -> list[str]:
    pieces, used = [""], 0
    for character in word:
        size = _character_width(character)
        if used + size > width:
            pieces.append("")
            used = 0
        pieces[-1] += character
        used += size
    return pieces
