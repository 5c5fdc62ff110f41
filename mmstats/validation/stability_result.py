"""What `stability` returns."""

from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.blocks import Element, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of, format_group, format_number
from mmstats.display.plots.choosing import choose
from mmstats.validation.draws import StabilityDraws
from mmstats.validation.plotting import STABILITY_PLOTS

_MOST_TERMS_SHOWN = 40
_MOST_PAIRS_SHOWN = 10


class Stability(StabilityDraws):
    """The repeats of a fit on subsamples. Each ``*_draws`` has a row a subsample.

    Attributes
    ----------
    relevance, estimates
        The full fit's terms and weights.
    kept_draws, precision_draws
        A column a term. A dropped term has an infinite precision.
    weight_draws
        A column a coefficient: of each group for a multilevel fit, and of each model for a mixture. NaN marks
        a group or level that the subsample lacked.
    assignment_draws
        For a multilevel fit, the number of each group's model within that repeat; −1 if it was not drawn.
    failures
        The number of subsamples that could not be fitted, and have no row.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> found = mmstats.stability(mmstats.fit("bad ~ duration_months + age", credit), 10)
    >>> found.weight_draws.shape
    (10, 3)
    """

    def __repr__(self) -> str:
        return str(self.summary())

    def summary(self) -> Summary:
        """The terms kept most often, and for several models their number and the least settled pairs."""
        about = f"{count_of(len(self.kept_draws), 'subsample')}, each of {self.fraction:.0%} of the rows."
        blocks: list[Element] = [Paragraph(about + f" {self.failures} more failed." * bool(self.failures))]
        if len(self.relevance):
            blocks.append(self._term_table())
        if isinstance(self.estimates.index, pd.MultiIndex):
            shares = ", ".join(f"{count} in {share:.0%}" for count, share in self.n_models.items())
            blocks.append(Paragraph(f"Number of models: {shares}."))
        else:
            blocks.append(self._weight_table())
        if self.assignment_draws is not None:
            blocks += self._pair_tables()
        return Summary("Stability under resampling", blocks)

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw "frequency" (the default), "weights" or "together", and return its axes."""
        return choose(STABILITY_PLOTS, self, kind, ax=ax, **options)

    def _term_table(self) -> Table:
        table = self.terms.sort_values("frequency", ascending=False, kind="stable")
        rows = [
            [name, "kept" if kept else "dropped", f"{share:.0%}", *map(format_number, precisions)]
            for name, kept, share, *precisions in table.head(_MOST_TERMS_SHOWN).itertuples()
        ]
        titles = ["", "Full fit", "Kept in", *table.columns[2:].str.replace("precision_", "Precision ")]
        notes = ["A useless term can be kept often too, strongly shrunken: look at its precision."]
        notes += [f"{len(table) - len(rows):,} more are in .terms."] * (len(table) > len(rows))
        return Table("Terms", titles, rows, "ll" + "r" * (len(titles) - 2), notes)

    def _weight_table(self) -> Table:
        table = self.weights
        most = (self.weight_draws.dropna(axis=1, how="all") != 0).mean().nlargest(_MOST_TERMS_SHOWN).index
        rows = [
            [name, *map(format_number, values)]
            for name, *values in table[table.index.isin(most)].itertuples()
        ]
        notes = [f"{len(table) - len(rows):,} more are in .weights."] * (len(table) > len(rows))
        titles = ["", "Estimate", "SD", *table.columns[2:]]
        return Table("Weights", titles, rows, "l" + "r" * (len(titles) - 1), notes)

    def _pair_tables(self) -> list[Element]:
        groups = list(map(format_group, self.together.index))
        first, second = np.triu_indices(len(groups), 1)
        shares = self.together.to_numpy()[first, second]
        rows = [
            [groups[first[pair]], groups[second[pair]], f"{shares[pair]:.0%}"]
            for pair in np.argsort(np.abs(shares - 0.5), kind="stable")[:_MOST_PAIRS_SHOWN]
            if not np.isnan(shares[pair])
        ]
        notes = [
            "A subsample has less power to part two groups than the full fit. All pairs are in .together."
        ]
        return (
            [Table("Least settled pairs", ["Group", "Group", "Together in"], rows, "llr", notes)]
            if rows
            else []
        )
