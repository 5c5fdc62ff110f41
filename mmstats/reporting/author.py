"""What the author adds to a report: labels for the columns, and their own text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mmstats.display.blocks import Fields, Paragraph, Table
from mmstats.display.numbers import list_names
from mmstats.display.plots.canvas import literal
from mmstats.encoding import Design
from mmstats.errors import OptionError
from mmstats.reporting.parts import Part, Picture, Section

_OWN_SECTION = "Author's notes"


@dataclass(frozen=True)
class Author:
    """``names`` has the label of each name that a table or a picture may show: a column's, a term's or a
    coefficient's."""

    labels: Mapping[str, str]
    names: Mapping[str, str]
    notes: Mapping[str, str]

    @classmethod
    def of(cls, design: Design, labels: Any, notes: Any) -> "Author":
        notes = {_OWN_SECTION: notes} if isinstance(notes, str) else notes or {}
        if not (isinstance(notes, Mapping) and isinstance(labels or {}, Mapping)):
            raise OptionError(
                "labels must be a dict from column to label, and notes text or a dict from section to text."
            )
        labels = {name: str(label) for name, label in (labels or {}).items() if name in design.columns_read}
        names = dict(labels)
        for factor in design.factors.values():
            name, columns = factor.expression.name, factor.expression.columns
            if len(columns) == 1 and columns[0] in labels:
                names[name] = (
                    labels[columns[0]]
                    if factor.expression.column
                    else name.replace(columns[0], labels[columns[0]])
                )
        if names:
            # A factor's name starts a term's or follows a colon, and a level in brackets is left as it is.
            pattern = re.compile(
                f"(?:^|(?<=:))({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?=$|[:[])"
            )
            names |= {
                name: pattern.sub(lambda found: names[found[1]], name)
                for name in (*design.columns, *(term.name for term in design.terms))
            }
        return cls(labels, names, {str(title): str(text) for title, text in notes.items()})

    def applied(self, sections: Sequence[Section]) -> list[Section]:
        """Equations and sentences keep the columns' own names, for which there is a key."""
        first, *rest = sections
        whole = [first, *[Section(_OWN_SECTION, [])] * (_OWN_SECTION in self.notes), *rest]
        if unknown := self.notes.keys() - {section.title for section in whole}:
            raise OptionError(
                f"This report has no section {min(unknown)!r}. It has "
                f"{list_names((each.title for each in sections), 20)}."
            )
        found = []
        for section in whole:
            own = [
                Paragraph(" ".join(text.split()))
                for text in re.split(r"\n\s*\n", self.notes.get(section.title, ""))
                if text.strip()
            ]
            parts = list(map(self._labelled, section.parts))
            # The conclusion opens with its headline, whatever the author adds.
            found.append(Section(section.title, parts + own if section is first else own + parts))
        return found + [Section("Columns", [Fields(list(self.labels.items()))])] * bool(self.labels)

    def _labelled(self, part: Part) -> Part:
        if isinstance(part, Table):
            rows = [[self.names.get(row[0], row[0]), *row[1:]] for row in part.rows]
            return replace(part, title=self.names.get(part.title, part.title), rows=rows)
        return (
            replace(part, draw=partial(self._draw, part.draw))
            if isinstance(part, Picture) and self.names
            else part
        )

    def _draw(self, draw: Callable[..., Any], ax: Any) -> None:
        draw(ax=ax)
        shown = {
            literal(name, longest): literal(label, longest)
            for longest in (100, 40)
            for name, label in self.names.items()
        }
        for axes in ax.axes:
            axes.set_title(shown.get(title := axes.get_title("left"), title), loc="left", fontsize="medium")
            ticks = axes.get_yticklabels()
            if any(tick.get_text() in shown for tick in ticks):
                axes.set_yticks(
                    axes.get_yticks(),
                    [shown.get(tick.get_text(), tick.get_text()) for tick in ticks],
                    fontsize=ticks[0].get_fontsize(),
                )
