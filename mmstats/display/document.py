"""A summary: one list of blocks that prints in four formats."""

from collections.abc import Sequence
from dataclasses import dataclass

from mmstats.display import html, latex, markdown, text
from mmstats.display.blocks import Element, Fields, Paragraph, Table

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
        return text.render(self.title, self.blocks)

    def as_html(self) -> str:
        """A fragment of HTML."""
        return html.render(self.title, self.blocks)

    def as_latex(self) -> str:
        """A fragment of LaTeX, which needs the booktabs and longtable packages."""
        return latex.render(self.title, self.blocks)

    def as_markdown(self) -> str:
        """Markdown with pipe tables."""
        return markdown.render(self.title, self.blocks)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()
