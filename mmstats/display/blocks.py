"""The parts of a summary. They hold plain text: each renderer does its own escaping."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mmstats.errors import OptionError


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
