"""What every result can do.

The methods of a result that R's users reach for next.

The methods of a result that hand it over, and watch it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.data.frames import as_frame, caller_namespace, is_dask_frame
from mmstats.deployment.evaluation import Evaluation, bands
from mmstats.deployment.scorecard import Scorecard, reasons_table
from mmstats.design.design import Design
from mmstats.design.sample import Encoded, Sample
from mmstats.display.numbers import list_names
from mmstats.display.plots.canvas import Plots, choose
from mmstats.display.summary import Summary
from mmstats.errors import (
    LimitError,
    OptionError,
    UnavailableError,
    require_choice,
    require_probability,
    require_whole,
)
from mmstats.inference.estimate import Band
from mmstats.options import Options
from mmstats.records.record import Record
from mmstats.records.training import Training, development_of, encode_sample, needs_rows
from mmstats.results.plots import (
    actual_plot,
    calibration_plot,
    coefficient_plot,
    decile_plot,
    double_lift_plot,
    effects_plot,
    lift_plot,
    relevance_plot,
    residual_plot,
    roc_plot,
)
from mmstats.runtime.files import FilePath, check_writable
from mmstats.runtime.lazy import cached_property
from mmstats.saving.document import read_model, write_model
from mmstats.scoring.model import ScoredRows, predict_partitions, require_given
from mmstats.scoring.snapshot import Development, Snapshot, level_totals
from mmstats.summaries.journal import journal_table
from mmstats.tables.anova import Inferred, term_tests
from mmstats.tables.coefficients import Collinearity, combination_table, relevance_table
from mmstats.tables.effects import bins_table, chosen_effects, relativities, with_groups
from mmstats.tables.margins import Margins, Subset
from mmstats.tables.prediction import Prediction

MAX_SUBSETS = 1000


class Everyday(ABC):
    record: Any

    @abstractmethod
    def _inferred(self, what: str) -> Inferred:
        """``what`` names the caller, for the error if there is no such estimate."""

    @abstractmethod
    def _each_inferred(self, what: str) -> Mapping[str, Inferred]:
        """That of each model, by its label."""

    @abstractmethod
    def _scored_rows(self, data: Any, what: str) -> ScoredRows: ...

    @abstractmethod
    def _level_totals(self) -> Mapping[str, pd.DataFrame]: ...

    def anova(self) -> pd.DataFrame:
        """A row a term, with its type II test: given the other terms, but not the interactions that contain
        it.

        ``statistic`` is a χ² on ``df`` degrees of freedom or, where ``df_resid`` is finite, an F ratio. With
        ``select=False`` the ``test`` is R's "LR" or "F", from the rise in ``deviance``. Otherwise it is the
        summary's kind: "Wald", "penalised LR" or "whole term". With groups it is about the term's common
        effect.
        """
        return term_tests(self._inferred("anova()"), marginal=True)

    def drop1(self) -> pd.DataFrame:
        """The rows of `anova` for the terms that are in no interaction, and so could be dropped alone."""
        return term_tests(self._inferred("drop1()"), marginal=False)

    def update(self, formula: str | None = None, data: Any = None, **changes: Any) -> Any:
        """Fit again with a changed call. In ``formula``, a "." stands for that side of the old one, as in
        ``"~ . + x - z"``. ``changes`` are any arguments of `fit`. What ``keep``, ``precision``, ``signs``
        and ``vary`` said of a term goes with it."""
        from mmstats.fitting.refit import update  # noqa: PLC0415

        return update(self, formula, data, caller_namespace(1), changes)  # type: ignore[arg-type]

    def refit(self, data: Any = None) -> Any:
        """The final model to document: one plain fit of the kept terms, with their knots and bins frozen.

        Segments become a factor: each model has its intercept, and each slope set its slopes where they
        differ. On other ``data`` the p-values are true. On the same rows, selection flatters them.
        """
        from mmstats.fitting.refit import refit  # noqa: PLC0415

        return refit(self, data)  # type: ignore[arg-type]

    def margins(
        self,
        variables: str | Sequence[str] | None = None,
        by: str | None = None,
        data: Any = None,
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Average marginal effects on the mean, over the rows used or ``data``, through every term that reads
        a variable.

        A number's ``contrast`` is its "slope". A factor, bins or a number with two values has a row for each
        level against the reference. The other columns are as in `tidy`. ``by`` names a column, such as the
        groups', to average within. Each row stays in its own group.
        """
        record, source = self.record, self._inferred("margins()")
        known = list(dict.fromkeys(name for term in record.design.spans for name in term.variables))
        wanted = (
            known if variables is None else [variables] if isinstance(variables, str) else list(variables)
        )
        if unknown := [name for name in wanted if name not in known]:
            raise OptionError(f"margins() takes some of {list_names(known)}, not {unknown[0]!r}.")
        rows = self._scored_rows(data, "margins() without data=")
        subsets = _subsets(record, rows, by, source, self._each_inferred("margins()") if by else {})
        own = None
        with suppress(UnavailableError):
            own = (rows if data is None else self._scored_rows(None, "margins()")).frame
        table = Margins(
            record.scoring, rows.frame, own, rows.encoded, subsets, require_probability("alpha", alpha)
        ).table(wanted)
        return (
            table.drop(columns="by")
            if by is None
            else table.rename(columns={"by": f"by_{by}" if by in table else by})
        )

    def relativities(self, base: Any = "largest", alpha: float = 0.05) -> pd.DataFrame:
        """The rating table: a base rate, and a row for each level or bin with its ``rows``, ``exposure`` and
        ``events``, and the ``estimate`` by which it multiplies that rate. A number has a row for one unit,
        and a curve for each knot.

        ``base`` is each factor's "largest" level by exposure, its "first", or a dict from factor to level.
        The other columns are as in `tidy`. With groups each model has its rows, and the totals are of all the
        groups. Under ``intercepts="own"`` each group has a row too.
        """
        sources, totals = self._each_inferred("relativities()"), self._level_totals()
        tables = {
            label: relativities(each, totals, base, require_probability("alpha", alpha))
            for label, each in sources.items()
        }
        if self.record.scoring.is_single:
            return next(iter(tables.values()))
        tables = {
            label: with_groups(table, self.record, model)
            for model, (label, table) in enumerate(tables.items())
        }
        return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)

    def _with_ratios(self, summary: Summary, alpha: float | None) -> Summary:
        """The summary with a table of ratios after that of its coefficients."""
        record, blocks = self.record, list(summary.blocks)
        title = record.family.ratio_names.get(record.family.link, "Exponentiated coefficient") + "s"
        table = replace(
            journal_table({"": self._inferred("A summary of ratios")}, True, alpha or 0.05, {}), title=title
        )
        after = [
            place
            for place, block in enumerate(blocks)
            if getattr(block, "name", "") in ("models", "coefficients")
        ]
        blocks.insert(after[-1] + 1, table)
        return replace(summary, blocks=blocks)


def _subsets(
    record: Record, rows: ScoredRows, by: str | None, whole: Inferred, models: Mapping[str, Inferred]
) -> list[Subset]:
    """Rows that all belong to one model take its estimate, and any others the common one."""
    scoring = record.scoring
    common = scoring.coefs[0] if scoring.pooled is None else scoring.pooled
    if by is None:
        return [Subset(None, slice(None), whole, common)]
    values, found = rows.column(by, "by"), []
    if (count := values.nunique()) > MAX_SUBSETS:
        raise LimitError(
            f"{by} has {count:,} values, and by= takes at most {MAX_SUBSETS:,}. Cut it into bands, as "
            "with pd.qcut."
        )
    model_of = np.zeros(len(values), np.intp) if scoring.pooled is None else scoring.model_of(rows.encoded)
    for label, own in values.groupby(values, observed=True).indices.items():
        model = np.unique(model_of[own])
        if len(model) == 1 and model[0] < len(scoring.coefs):
            found.append(Subset(label, own, models[scoring.labels[model[0]]], scoring.coefs[model[0]]))
        else:
            found.append(Subset(label, own, whole, common))
    return found


MAX_REASONS = 100
# Dates or numbers with many values are cut into so many periods.
_PERIODS = 12


class Deployable(ABC):
    record: Any

    @abstractmethod
    def _development(self, what: str) -> Development: ...

    def scorecard(self, pdo: float = 20, base_points: float = 600, base_odds: float = 50) -> Scorecard:
        """A logistic model of bins and factors as whole points. At ``base_points`` the odds against the event
        are ``base_odds``, and every ``pdo`` points double them."""
        return Scorecard(self.record, pdo, base_points, base_odds)

    def reasons(self, new: Any, n: int = 4, unseen: str = "error", **given: Any) -> pd.DataFrame:
        """For each row, the ``n`` terms that raise its prediction most: ``reason_1`` and so on, and then
        ``cost_1`` and so on.

        A cost is on the scale of the linear predictor, from the term's average in the fit's rows. A row with
        fewer such terms has None. Terms that contain one another count as one, and a segment is a reason too.
        ``given`` is as for `predict`.
        """
        require_given("reasons", given)
        if require_whole("n", n) > MAX_REASONS:
            raise OptionError(f"n may be at most {MAX_REASONS}, not {n}.")
        return reasons_table(
            self.record, self.record.scoring.encode(new, only_needed=True, unseen=unseen, **given), n
        )

    def to_sql(
        self,
        table: str | Sequence[str] = "data",
        dialect: str = "duckdb",
        column: str = "prediction",
        unseen: str = "nan",
    ) -> str:
        """One SELECT that gives the columns of ``table`` and the prediction, in any dialect that sqlglot
        knows.

        It gives NULL where `predict` refuses a row or gives NaN. ``unseen="pooled"`` is as in `predict`.
        """
        from mmstats.scoring.sql.query import to_sql  # noqa: PLC0415

        return to_sql(self.record.scoring, table, dialect, column, unseen)

    def evaluate(self, new: Any, by: str | None = None, alpha: float = 0.05, **given: Any) -> Evaluation:
        """How the model does on new rows, beside its development, with ``alarms`` for what has changed.

        Without a response it gives stability alone. ``by`` names a column, such as a quarter, to show the
        trend over. New groups and levels are pooled, and counted. ``given`` may hold `predict`'s ``offset``,
        ``exposure`` and ``groups``.
        """
        require_given("evaluate", given)
        require_probability("alpha", alpha)
        if (record := self.record).is_one_of_several:
            raise OptionError(
                "evaluate() takes the whole result, not one of its models. With groups, its by_segment has "
                "each model."
            )
        if is_dask_frame(new):
            raise OptionError(
                "evaluate() takes rows in memory. Pass a sample, as new.sample(frac=0.1).compute()."
            )
        old = self._development("evaluate()").snapshot
        rows = ScoredRows.of(record.scoring, as_frame(new), unseen="pooled", **given).predictable()
        periods = {}
        if by is not None:
            whole = replace(rows, kept=np.arange(len(rows.whole)))
            codes, names, _ = bands(whole.column(by, "by"), np.ones(len(rows.whole)), _PERIODS)
            for code, period in enumerate(names):
                periods[str(period)] = Snapshot.of(record.scoring, rows.within(codes == code), old)
        name = by if by is None or isinstance(by, str) else str(getattr(by, "name", None) or "period")
        return Evaluation(record, old, Snapshot.of(record.scoring, rows, old), periods, name, alpha)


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
