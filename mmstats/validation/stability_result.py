"""What `stability` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.blocks import Element, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of, format_group, format_number
from mmstats.display.plots.choosing import choose
from mmstats.errors import UnavailableError
from mmstats.validation.plotting import STABILITY_PLOTS

_MOST_TERMS_SHOWN = 40
_MOST_PAIRS_SHOWN = 10


@dataclass(frozen=True, eq=False, repr=False)
class Stability:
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

    relevance: pd.DataFrame
    estimates: pd.Series
    kept_draws: pd.DataFrame
    precision_draws: pd.DataFrame
    weight_draws: pd.DataFrame
    n_models_draws: pd.Series
    assignment_draws: pd.DataFrame | None
    fraction: float
    quantiles: tuple[float, ...]
    failures: int

    def __repr__(self) -> str:
        return str(self.summary())

    @property
    def frequency(self) -> pd.Series:
        """The share of the subsamples that keep each term."""
        return self.kept_draws.mean().rename("frequency")

    @property
    def terms(self) -> pd.DataFrame:
        """A row a term: whether the full fit ``kept`` it, its selection ``frequency``, and the quantiles of
        its precision."""
        spread = self._quantiles(self.precision_draws).add_prefix("precision_")
        return pd.concat([self.relevance["kept"], self.frequency, spread], axis=1)

    @property
    def weights(self) -> pd.DataFrame:
        """A row a coefficient: the full fit's ``estimate``, and the draws' ``sd`` and quantiles. They
        describe the shrunken estimate, and are no confidence interval."""
        table = pd.DataFrame({"estimate": self.estimates, "sd": self.weight_draws.std()})
        return pd.concat([table, self._quantiles(self.weight_draws)], axis=1)

    @property
    def n_models(self) -> pd.Series:
        """The share of the subsamples that end with each number of models."""
        return self.n_models_draws.value_counts(normalize=True).sort_index()

    @cached_property
    def together(self) -> pd.DataFrame:
        """For each pair of groups, how often they share a model, among the subsamples that hold both."""
        if self.assignment_draws is None:
            raise UnavailableError("together is for multilevel fits. Fit with groups= and no components=.")
        draws, groups = self.assignment_draws.to_numpy(), self.assignment_draws.columns
        same, drawn = np.zeros((len(groups), len(groups))), (draws >= 0).astype(float)
        for models in draws:
            same += (models[:, None] == models) & (models >= 0)
        both = drawn.T @ drawn
        return pd.DataFrame(same / np.where(both > 0, both, np.nan), groups, groups)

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

    def _quantiles(self, draws: pd.DataFrame) -> pd.DataFrame:
        # Interpolating towards an infinite precision would give NaN.
        table = draws.quantile(list(self.quantiles), interpolation="nearest").T
        return table.set_axis([f"{100 * level:g}%" for level in self.quantiles], axis=1)

    def _term_table(self) -> Table:
        table = self.terms.sort_values("frequency", ascending=False, kind="stable")
        rows = [
            [name, "kept" if kept else "dropped", f"{share:.0%}", *map(format_number, precisions)]
            for name, kept, share, *precisions in table.head(_MOST_TERMS_SHOWN).itertuples()
        ]
        titles = [
            "",
            "Full fit",
            "Kept in",
            *(name.replace("precision_", "Precision ") for name in table.columns[2:]),
        ]
        notes = ["A useless term can be kept often too, strongly shrunken: look at its precision."]
        notes += [f"{len(table) - len(rows):,} more are in .terms."] * (len(table) > len(rows))
        return Table("Terms", titles, rows, "ll" + "r" * (len(titles) - 2), notes)

    def _weight_table(self) -> Table:
        table = self.weights
        most = (self.weight_draws != 0).mean().nlargest(_MOST_TERMS_SHOWN).index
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
        return [Table("Least settled pairs", ["Group", "Group", "Together in"], rows, "llr", notes)] * bool(
            rows
        )
