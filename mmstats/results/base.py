"""What every result can do."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.caching import cached_property
from mmstats.checks import require_choice, require_probability
from mmstats.display.document import Summary
from mmstats.display.plots.choosing import Plots, choose
from mmstats.encoding import Design, Encoded, Sample, as_frame, is_dask_frame
from mmstats.errors import OptionError, UnavailableError
from mmstats.files import FilePath, check_writable
from mmstats.inference.estimate import Band
from mmstats.options import Options
from mmstats.records.record import Record
from mmstats.records.training import Training, development_of, encode_sample, needs_rows
from mmstats.results.deployment.methods import Deployable
from mmstats.results.effects import bins_table, chosen_effects
from mmstats.results.everyday.methods import Everyday
from mmstats.results.performance_plots import (
    actual_plot,
    calibration_plot,
    decile_plot,
    double_lift_plot,
    lift_plot,
    residual_plot,
    roc_plot,
)
from mmstats.results.plots import coefficient_plot, effects_plot, relevance_plot
from mmstats.results.prediction import Prediction
from mmstats.results.tables import Collinearity, combination_table, relevance_table
from mmstats.saving.document import read_model, write_model
from mmstats.scoring.development import Development, level_totals
from mmstats.scoring.model import require_given
from mmstats.scoring.partitions import predict_partitions
from mmstats.scoring.rows import ScoredRows

R = TypeVar("R", bound=Record)
T = TypeVar("T", bound=Training)


class Result(Everyday, Deployable, Generic[R, T]):
    """What every fit gives: a record and, unless they were left behind, the rows that it was fitted on."""

    # What a file calls this kind of result.
    kind: ClassVar[str]
    record_type: ClassVar[type[Record]]
    _plots: ClassVar[Plots] = {
        "coefficients": coefficient_plot,
        "relevance": relevance_plot,
        "effects": effects_plot,
        "calibration": calibration_plot,
        "roc": roc_plot,
        "lift": lift_plot,
        "residuals": residual_plot,
        "actual_expected": actual_plot,
        "deciles": decile_plot,
        "double_lift": double_lift_plot,
    }
    plot_kinds: ClassVar[tuple[str, ...]] = tuple(_plots)
    record: R
    converged: bool
    log_evidence: float

    def __init__(self, record: R, training: T | None = None) -> None:
        self.record, self.training = record, training

    @property
    def design(self) -> Design:
        """The formula, with the levels and transforms that it learned."""
        return self.record.design

    @property
    def options(self) -> Options:
        """The options that `fit` was given."""
        return self.record.options

    @property
    @abstractmethod
    def warnings(self) -> list[str]:
        """The trouble that the fit met, in sentences."""

    @property
    def relevance(self) -> pd.DataFrame:
        """A row a term: its prior ``precision`` (for the term standardised), effective degrees of freedom
        ``edf``, the log evidence lost by dropping it (``log_bayes_factor``), and whether it is ``kept``.

        With several models, ``precision`` is the lowest in any, and the next two cover them all.
        """
        return relevance_table(self.record)

    @property
    def selected(self) -> list[str]:
        """The terms that were kept, the intercept aside."""
        table = self.relevance
        return [name for name in table.index[table["kept"]] if name != "Intercept"]

    @property
    def combinations(self) -> pd.DataFrame:
        """A row for each combined feature: its ``set``, ``weight`` and ``sign``, the set's least
        ``correlation``, and whether the combination alone was ``enough``."""
        return combination_table(self.record)

    def effects(self, terms: str | Sequence[str] | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """The shape of each main effect: a row for each knot, bin or level, and for three values of a plain
        number. Name ``terms``, or their columns of the data, to get only those.

        ``effect`` is on the scale of the linear predictor, from the term's average. ``rows`` is the number of
        rows there, and ``conf_low`` and ``conf_high`` the band. With several models, each has its rows.
        """
        return chosen_effects(self._effects(require_probability("alpha", alpha)), self.design, terms)

    @property
    def bins(self) -> pd.DataFrame:
        """A row for each bin of each bins() term: its ``rows``, ``events`` and ``exposure`` where those
        apply, ``rate``, ``effect``, weight of evidence ``woe`` and share of the information value ``iv``."""
        return bins_table(self.record)

    @property
    def _tested(self) -> R:
        """The record with the tests that are made on demand."""
        return self.record

    def collinearity(self) -> Collinearity:
        """Variance inflation factors, the condition number, and the columns that others determine."""
        columns, names = self.record.columns, np.array(self.design.columns)
        if columns.vif is None:
            columns = self._training(
                f"Measuring the collinearity of {len(names):,} columns"
            ).with_collinearity(columns)
        vif = pd.Series(columns.vif, names, name="vif").dropna()
        return Collinearity(vif, columns.condition_number or np.nan, names[list(columns.aliased)].tolist())

    @abstractmethod
    def complete(self) -> R:
        """The record, with everything that the summary needs of the rows filled in."""

    @abstractmethod
    def summary(self, alpha: float | None = None, *, exponentiate: bool = False) -> Summary:
        """A report in the manner of R. It prints as text, and has as_html, as_latex and as_markdown.
        ``exponentiate`` adds a table of odds or rate ratios."""

    @abstractmethod
    def tidy(self, alpha: float = 0.05, *, exponentiate: bool = False) -> pd.DataFrame:
        """A row for each coefficient. With ``exponentiate``, the estimates and intervals are odds or rate
        ratios."""

    @abstractmethod
    def glance(self) -> pd.DataFrame:
        """One row that describes the whole fit."""

    @abstractmethod
    def _effects(self, alpha: float) -> pd.DataFrame:
        """The effects of all the terms."""

    @abstractmethod
    def _band(self, encoded: Encoded) -> Band:
        """The unpruned linear predictor, without the offset, and its uncertainty."""

    def predict(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
        which: str = "mean",
    ) -> pd.Series:
        """The expected response of each row of ``new``, in order; of the rows used, if ``new`` is left out.

        A row with a missing value gets NaN, unless only s(), bins() or dropped terms read it. A group or a
        level that the fit never saw is an error, or gets NaN (``unseen="nan"``). With ``unseen="pooled"``,
        the group gets the coefficients common to all groups, and the level the average effect of all levels.
        An offset, exposure or group that was a column at the fit is read from ``new``, unless it is passed.
        ``which="linear"`` gives the linear predictor. A Dask frame gives a lazy Dask Series.
        """
        require_choice("which", which, ("mean", "linear"))
        if is_dask_frame(new):
            given = {"offset": offset, "exposure": exposure, "groups": groups}
            return predict_partitions(self.record.scoring, new, given, unseen=unseen, which=which)
        encoded = self._encode(
            new, unseen=unseen, offset=offset, exposure=exposure, groups=groups, only_needed=True
        )
        return self.record.scoring.predict_encoded(encoded, which)

    def get_prediction(
        self,
        new: Any = None,
        unseen: str = "error",
        *,
        offset: Any = None,
        exposure: Any = None,
        groups: Any = None,
    ) -> Prediction:
        """Like `predict`, with intervals: call ``summary_frame()`` or ``conf_int()`` on what comes back."""
        encoded = self._encode(new, unseen=unseen, offset=offset, exposure=exposure, groups=groups)
        return self._prediction(encoded, self._var_weights(new, encoded))

    def augment(self, new: Any = None, unseen: str = "error", **given: Any) -> pd.DataFrame:
        """The rows used, or ``new``, with ``.fitted``, with ``.resid`` where the response is there, and with
        ``.model`` where there are several. ``given`` is passed on as to `predict`."""
        require_given("augment", given)
        rows = self._all_rows(new, "augment() without new rows", unseen=unseen, **given)
        added: dict[str, Any] = {".fitted": self.record.scoring.predict_encoded(rows.encoded).to_numpy()}
        if rows.encoded.y is not None:
            added[".resid"] = rows.encoded.y - added[".fitted"]
        return rows.frame.assign(**added, **self._row_labels(rows.encoded))

    def save(self, path: FilePath) -> None:
        """Write the model to a JSON file, without its rows. `mmstats.load` reads it."""
        check_writable(path, "model file")
        write_model(self.kind, self._to_keep(), path)

    @classmethod
    def load(cls, path: FilePath, functions: Mapping[str, Any] | None = None) -> Self:
        """Like `mmstats.load`, for a file that must hold this kind of result."""
        return cls(read_model(path, {cls.kind: cls.record_type}, functions)[1])

    def __getstate__(self) -> dict[str, Any]:
        # What was cached can be computed again, and may be large or, like statsmodels' models, copy badly.
        cached = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in cached}

    def plot(self, kind: str | None = None, ax: Any = None, **options: Any) -> Any:
        """Draw one of `plot_kinds`, by default the first, and return its matplotlib axes.

        docs/presenting.md lists the options of each kind.
        """
        return choose(self._plots, self, kind, ax=ax, **options)

    def remove_data(self) -> None:
        """Let go of the training rows. The result still predicts, tests and prints."""
        # Dropping every attribute also drops the cached ones, some of which hold rows.
        self.__dict__ = type(self)(self._to_keep()).__dict__

    def _all_rows(self, new: Any, what: str, **given: Any) -> ScoredRows:
        """The rows used, or all of ``new``, with the response if it is there."""
        if new is not None:
            return ScoredRows.of(self.record.scoring, as_frame(new), **given)
        sample, own = self._sample(what), self._own_rows()
        kept = sample.kept if own is None else sample.kept[own]
        return ScoredRows(sample.data(), kept, self._encode(None, **given))

    def _scored_rows(self, data: Any, what: str) -> ScoredRows:
        """Those of them that can be predicted, with any new group or level pooled."""
        return self._all_rows(data, what, unseen="pooled").predictable()

    def _level_totals(self) -> Mapping[str, pd.DataFrame]:
        sample = self.training.sample if self.training else None
        levels = level_totals(self.design, sample) if sample else self._development("relativities()").levels
        return {each.name: each.table for each in levels}

    @cached_property
    def _developed(self) -> Development | None:
        if self.training is None or self.training.sample is None or self._own_rows() is not None:
            return self.record.development
        return development_of(self.record.scoring, self.training.sample)

    def _development(self, what: str) -> Development:
        if self._developed is None:
            raise UnavailableError(
                f"{what} needs tables of the fit's own rows, which this result lacks: it is one of "
                "several models, an unpruned fit without the rows, or was saved by an earlier release. Use "
                "the whole result, or fit again."
            )
        return self._developed

    def _to_keep(self) -> R:
        """The record as it must be once the rows are gone."""
        return replace(self.complete(), development=self._developed)

    def _row_labels(self, encoded: Encoded) -> dict[str, Any]:
        """Further columns for `augment`."""
        return {}

    def _own_rows(self) -> Ints | None:
        """This result's positions among the rows used, or None for all of them."""
        return None

    def _prediction(self, encoded: Encoded, weights: Floats | None) -> Prediction:
        centre, se, df, dispersion = self._band(encoded)
        centre = centre + self.record.scoring.level_effects(encoded)
        se = np.hypot(se, np.sqrt(self.record.held_variance(encoded)))
        centre, se = np.where(encoded.complete, [centre + encoded.offset, se], np.nan)
        eta = self.record.scoring.eta(encoded)
        # The unpruned fit needs every term, so without a dropped one it sets no limits.
        centre, se = np.where(encoded.partial, eta, centre), np.where(encoded.partial, np.inf, se)
        return Prediction(self.record.family, encoded.index, eta, Band(centre, se, df, dispersion), weights)

    def _training(self, what: str) -> T:
        if self.training is None:
            raise needs_rows(what)
        return self.training

    def _sample(self, what: str) -> Sample:
        if (sample := self._training(what).sample) is None:
            raise needs_rows(what)
        return sample

    def _encode(self, new: Any, **given: Any) -> Encoded:
        if new is not None:
            return self.record.scoring.encode(new, **given)
        if any(given.get(name) is not None for name in ("offset", "exposure", "groups")):
            raise OptionError("offset, exposure and groups describe new rows. Pass those rows too.")
        return encode_sample(self._sample("Predicting without new rows"), self._own_rows())

    def _var_weights(self, new: Any, encoded: Encoded) -> Floats | None:
        """What a new value's variance is divided by, or None if it has no interval."""
        if not self.record.family.is_linear:
            return None
        if "var_weights" not in self.design.roles:
            return np.ones(len(encoded.x))
        return encoded.var_weights if new is None else self.design.var_weights(new)
