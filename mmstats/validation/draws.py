"""The repeats of a fit on subsamples, as tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmstats.caching import cached_property
from mmstats.errors import UnavailableError
from mmstats.validation.origin import Origin


@dataclass(frozen=True, eq=False, repr=False)
class StabilityDraws:
    """All that a `Stability` computes. Its summary and its plots are drawn from these."""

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
    origin: Origin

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

    def _quantiles(self, draws: pd.DataFrame) -> pd.DataFrame:
        # Interpolating towards an infinite precision would give NaN.
        table = draws.quantile(list(self.quantiles), interpolation="nearest").T
        return table.set_axis([f"{100 * level:g}%" for level in self.quantiles], axis=1)
