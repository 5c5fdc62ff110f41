"""The result of a fit with components."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.display.document import Summary
from mmstats.display.numbers import count_of
from mmstats.encoding import Encoded, as_frame
from mmstats.errors import UnavailableError
from mmstats.mixture.fit import MixtureFit
from mmstats.results import comparisons, mixture_prediction, mixture_tables, terms, troubles
from mmstats.results.base import Result
from mmstats.results.context import Context, Training, encode_sample
from mmstats.results.mixture_component import ComponentResult
from mmstats.results.mixture_summary import summarise_mixture
from mmstats.results.prediction import Band, Prediction
from mmstats.results.spread import count_bounds, heterogeneity_table
from mmstats.single import ModelFit


class _NoGroupsError(UnavailableError, AttributeError):
    """Also an AttributeError, so that ``hasattr(result, "assignment")`` answers."""


@dataclass(frozen=True)
class MixtureRecord:
    """All of a mixture but its rows."""

    context: Context
    fit: MixtureFit


class MixtureResult(Result):
    """Rows, or whole groups, shared out among the fewest models that the data can tell apart.

    The models are labelled M1, M2, ..., the largest first. `predict` gives the mixture's mean, and never
    looks at the response: it weights the models by their proportions, by the gate, or by a known group's
    membership.

    Attributes
    ----------
    n_models, labels
        The number of models, and their labels.
    nobs, llf, edf, aic, bic, converged
        As for one model. ``edf`` is the effective number of parameters.
    log_evidence
        Comparable only between mixtures that have the same options.
    weakly_identified
        Whether quite different components may fit nearly as well.

    Examples
    --------
    >>> import mmstats
    >>> rng = np.random.default_rng(0)
    >>> x, slope = rng.uniform(0, 4, 300), rng.choice([2, -1], 300, p=[0.7, 0.3])
    >>> result = mmstats.fit("y ~ x", {"x": x, "y": slope * x + rng.normal(size=300)}, components=3)
    >>> result.params.loc["x"].round().to_dict()
    {'M1': 2.0, 'M2': -1.0}
    """

    plot_kinds = ("responsibilities", "convergence", *Result.plot_kinds)
    _reads_groups = True
    record: MixtureRecord

    def __init__(self, record: MixtureRecord, training: Training | None = None) -> None:
        self.record, self.training = record, training
        fit = record.fit
        self.n_models = len(fit.components)
        self.labels = [f"M{number}" for number in range(1, self.n_models + 1)]
        self.nobs = int(record.context.totals.lines.sum())
        self.llf, self.log_evidence, self.converged = fit.llf, fit.log_evidence, fit.converged
        self.weakly_identified = fit.identification.weak
        self.edf = float(sum(part.model.edf.sum() for part in fit.components))
        self.edf += fit.mixture.log_dispersion.size + (self.n_models - 1) * fit.gating.width
        self.aic = 2 * (self.edf - self.llf)
        self.bic = float(self.edf * np.log(record.context.totals.rows.sum()) - 2 * self.llf)

    def __repr__(self) -> str:
        return f"<MixtureResult {self.design.formula!r}: {count_of(self.n_models, 'model')}>"

    @cached_property
    def models(self) -> dict[str, ComponentResult]:
        """Each component as a result of its own, by label."""
        parts = (ComponentResult.of(self.context, component) for component in self.record.fit.components)
        return dict(zip(self.labels, parts, strict=True))

    @property
    def params(self) -> pd.DataFrame:
        """The coefficients that predict: a row a column of the design, and a column a model."""
        return pd.DataFrame({label: model.params for label, model in self.models.items()})

    @property
    def proportions(self) -> pd.Series:
        """Each model's share of the rows, or of the groups if there are any."""
        shares = [component.proportion for component in self.record.fit.components]
        return pd.Series(shares, self.labels, name="proportion")

    @property
    def responsibilities(self) -> pd.DataFrame:
        """For each row used, the probability of each model, given its response."""
        encoded = encode_sample(self._sample("responsibilities"))
        return self._frame(mixture_prediction.membership(self.context, self.record.fit, encoded), encoded)

    @property
    def group_responsibilities(self) -> pd.DataFrame:
        """For each group, the probability of each model."""
        if self.record.fit.of_groups is None:
            raise _NoGroupsError("This mixture was fitted without groups. See responsibilities for its rows.")
        return pd.DataFrame(self.record.fit.of_groups.T, self.design.group_labels, self.labels)

    @property
    def assignment(self) -> pd.Series:
        """The label of each group's most probable model."""
        return self.group_responsibilities.idxmax(axis=1).rename("model")

    @property
    def heterogeneity(self) -> pd.DataFrame:
        """A row a term. ``status`` is "dropped" if no model keeps it, and else "varies" ("shared", with one
        model). ``sd`` is how much its part of the linear predictor varies between the models, which count by
        their proportions."""
        coefs, shares = np.array([model.coefs for model in self._fits]), self.proportions.to_numpy()
        squares = shares @ (coefs - np.average(coefs, axis=0, weights=shares)) ** 2
        spread = np.array([squares[term.start : term.stop].mean() for term in self.context.basis.terms])
        return heterogeneity_table(self.context, self.params.to_numpy().T, self._variances, spread)

    def bounds(self, alpha: float | None = None) -> tuple[int, int]:
        """Rough lower and upper bounds on how many models of this size and precision could all be told apart,
        as for a fit with groups."""
        estimates = [component.estimate for component in self.record.fit.components]
        return count_bounds(self.context, self._fits, estimates, alpha)

    @property
    def gate(self) -> pd.DataFrame:
        """A row for each coefficient of each model's log odds against M1, with its test."""
        return mixture_tables.gate(self.context, self.record.fit, self.labels)

    @property
    def comparisons(self) -> pd.DataFrame:
        """A row for each pair of models. The s-scores rank the pairs, and no χ² applies to ``statistic``.

        Every pair has the p-value of "one model fewer would do", which two equal models would imply. The
        adjusted one also covers all smaller numbers.
        """
        return comparisons.comparison_table(mixture_tables.pairs(self.record.fit), self.labels)

    @property
    def history(self) -> pd.DataFrame:
        """A row a step, with the number of models ``before`` and ``after`` it.

        Components first "empty", or "merge" by s-score. Tests then count up from one model, to "split" it or
        "keep" the number reached. Their ``statistic`` is twice the gain in log-likelihood.
        """
        return mixture_tables.history(self.record.fit, self.options.alpha)

    @property
    def starts(self) -> pd.DataFrame:
        """A row a start: the ``components`` it began with and ``kept``, where it ended, and its ``trace``."""
        return mixture_tables.starts(self.record.fit)

    @property
    def trace(self) -> pd.Series:
        """The last fit's objective after each step: the variational bound, or with ``select=False`` the
        log-likelihood."""
        return pd.Series(self.record.fit.trace, name="objective").rename_axis("step")

    @property
    def relevance(self) -> pd.DataFrame:
        """A row a term: its lowest ``precision`` in any model, with ``edf`` and ``log_bayes_factor`` summed
        over the models. The last takes the responsibilities as given."""
        return terms.joint_relevance(self.context, self._fits, one_prior=False)

    @property
    def selected(self) -> list[str]:
        """The terms that any model keeps, the intercept aside."""
        return terms.selected(self.relevance)

    @property
    def combinations(self) -> pd.DataFrame:
        """The collinear sets, which are the same for all models."""
        return terms.combination_table(self.context, self._variances)

    @property
    def warnings(self) -> list[str]:
        return troubles.of_mixture(self.context, self.record.fit)

    def membership(
        self, new: Any, unseen: str = "pooled", *, response: bool | None = None, **given: Any
    ) -> pd.DataFrame:
        """For each row of ``new``, the probability of each model.

        The response is used where ``new`` has it, unless ``response=False``. A group that the fit saw keeps
        the membership that it had there; the rows of a new group are judged together. ``given`` is as for
        `predict`.
        """
        frame = as_frame(new)
        if response is None:
            response = self._has_response(frame)
        encoded = self._encode(frame, unseen=unseen, response=response, **given)
        members = None if encoded.groups is None else self._members(frame, encoded, given.get("groups"))
        return self._frame(
            mixture_prediction.membership(self.context, self.record.fit, encoded, members), encoded
        )

    def get_prediction(self, new: Any = None, unseen: str = "error", **given: Any) -> Prediction:
        """Like `predict`, with intervals: call ``summary_frame()`` or ``conf_int()`` on what comes back."""
        plain, encoded = (
            super().get_prediction(new, unseen, **given),
            self._encode(new, unseen=unseen, **given),
        )
        return mixture_prediction.with_components(plain, self.context, self.record.fit, encoded)

    def complete(self) -> MixtureRecord:
        return self.record

    def summary(self, alpha: float | None = None) -> Summary:
        self._refuse_summary_alpha(alpha)
        return summarise_mixture(self.context, self.record.fit, self.tidy(), self.combinations)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """A row for each coefficient of each model. The tests take the number of models as given."""
        table = pd.concat([model.tidy(alpha) for model in self.models.values()], ignore_index=True)
        table.insert(0, "model", np.repeat(self.labels, len(self.design.columns)))
        return table

    def glance(self) -> pd.DataFrame:
        """One row. ``statistic`` and ``pvalue`` test "one model would do" against two."""
        names = (
            "n_models",
            "nobs",
            "llf",
            "aic",
            "bic",
            "log_evidence",
            "converged",
            "edf",
            "weakly_identified",
        )
        row = {name: getattr(self, name) for name in names} | {"statistic": np.nan, "pvalue": np.nan}
        for test in self.record.fit.tests[:1]:
            row |= {"statistic": test.statistic, "pvalue": np.exp(test.log_p)}
        return pd.DataFrame([row])

    @property
    def _fits(self) -> list[ModelFit]:
        return [component.model for component in self.record.fit.components]

    @property
    def _variances(self) -> Floats:
        return np.max([model.variances for model in self._fits], axis=0)

    def _frame(self, shares: Floats, encoded: Encoded) -> pd.DataFrame:
        return pd.DataFrame(shares.T, encoded.index, self.labels)

    def _members(self, frame: pd.DataFrame, encoded: Encoded, groups: Any) -> Ints | None:
        """A code for each row's group, new ones included. A row without a group is one by itself."""
        grouping, codes = self.design.grouping, encoded.groups
        assert grouping is not None
        assert codes is not None
        if not (encoded.complete & (codes < 0)).any():
            return None
        by = list(grouping.columns) if groups is None else groups
        named = isinstance(by, str) or (isinstance(by, list) and all(name in frame.columns for name in by))
        keys = pd.DataFrame(frame[by] if named else np.asarray(by))
        found = keys.groupby(list(keys.columns), sort=False).ngroup().to_numpy(dtype=float)
        return np.where(np.isnan(found), len(found) + np.arange(len(found)), found).astype(np.intp)

    def _predictor(self, encoded: Encoded) -> Floats:
        return mixture_prediction.mean_predictor(self.context, self.record.fit, encoded)

    def _band(self, encoded: Encoded) -> Band:
        return mixture_prediction.mean_band(self.context, self.record.fit, encoded)

    def _row_labels(self, encoded: Encoded) -> dict[str, Any]:
        shares = mixture_prediction.membership(self.context, self.record.fit, encoded)
        likeliest = np.array(self.labels, dtype=object)[shares.argmax(axis=0)]
        return {".model": np.where(encoded.complete, likeliest, np.nan), ".probability": shares.max(axis=0)}
