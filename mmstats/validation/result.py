"""What `cross_validate` returns."""

from typing import Any

from mmstats.display.document import Summary
from mmstats.display.plots.choosing import choose
from mmstats.validation.plotting import VALIDATION_PLOTS
from mmstats.validation.summary import summarise
from mmstats.validation.tables import ValidationTables


class CrossValidation(ValidationTables):
    """Held-out performance of a fit and its rivals. `mmstats.cross_validate` makes it.

    Attributes
    ----------
    formula, scheme
        What was validated, and how the rows were split, in words.
    n_models, n_slope_sets
        How many models, and how many sets of slopes, the fit of all the rows has.
    alpha, min_gain
        Intervals have the level 1 − alpha, and a gain matters from ``min_gain`` up.
    notes
        Anything that the reader of the figures should know, in sentences.
    evaluation
        Of a holdout, or of the last split of a forecast: what `evaluate` makes of it, with its ``alarms``.
        Else None.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> found = mmstats.cross_validate("bad ~ duration_months + age", credit)
    >>> found.overall.auc.round(2).to_dict()
    {'null': 0.5, 'unpruned': 0.64, 'model': 0.64}
    """

    def __repr__(self) -> str:
        return f"<CrossValidation {self.formula!r}: {self.scheme}. {self.verdict.sentences[0]}>"

    def summary(self) -> Summary:
        """The verdict and its tables. It prints as text, and has as_html, as_latex and as_markdown."""
        return summarise(self)

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw "gains" (the default), "groups", "calibration", "roc" or "lift", and return its axes."""
        return choose(VALIDATION_PLOTS, self, kind, ax=ax, **options)
