"""Adequate multimodels as scikit-learn estimators."""

import re
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import special

from mmstats.api import fit
from mmstats.arrays import Floats
from mmstats.data.frames import as_frame
from mmstats.data.rows import kind_of
from mmstats.design.groupings import KMeans, Search
from mmstats.display.numbers import count_of
from mmstats.errors import DataError, FormulaError, OptionError, require_choice
from mmstats.families import Family, resolve_family
from mmstats.formula.names import no_such_column
from mmstats.options import COLUMN_ROLES, KEYWORDS, showing_keywords, with_defaults
from mmstats.results.base import Result

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "mmstats.sklearn needs scikit-learn 1.6 or later: pip install --upgrade scikit-learn"
    ) from error

__all__ = ["MultimodelClassifier", "MultimodelRegressor"]

# The frequency weights are the sample_weight of `fit`.
_KEYWORDS = [name for name in KEYWORDS if name != "freq_weights"]
_REMEDY = "Impute them first, as with SimpleImputer, or in the formula, as with s(x) or x.fillna(0)."


class _Multimodel(BaseEstimator):
    """What the two estimators share: their parameters, and the passage from X to a frame."""

    # scikit-learn finds an estimator's parameters in this signature.
    @showing_keywords(_KEYWORDS)
    def __init__(
        self, formula: str = "~ .", groups: Any = None, *, unseen: str = "pooled", **keywords: Any
    ) -> None:
        self.formula, self.groups, self.unseen = formula, groups, unseen
        for name, value in with_defaults(type(self).__name__, keywords, _KEYWORDS).items():
            setattr(self, name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "results_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._allows_nan
        return tags

    @property
    def _allows_nan(self) -> bool:
        """Whether some column may have NaN. The fit refuses any that costs it a row."""
        fills = re.search(r"\b(s|bins|fillna)\s*\(", str(self.formula))
        return isinstance(self.groups, Search) or bool(fills)

    def _forget_fit(self) -> None:
        """If a fit fails, the last one's models must not be left to predict under its columns and classes."""
        for name in ("results_", "classes_"):
            self.__dict__.pop(name, None)

    def _checked_inputs(self, X: Any, y: Any, sample_weight: Any) -> tuple[pd.DataFrame, Any, Floats | None]:
        if y is None:
            raise DataError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        frame = self._frame(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(frame, y)
        if len(y) < 2:
            raise DataError(f"X has {count_of(len(y), 'sample')}, and a fit needs at least two.")
        if sample_weight is None:
            return frame, y, None
        weights = np.asarray(sample_weight, dtype=float)
        weights = np.full(len(y), weights) if weights.ndim == 0 else weights
        if weights.shape != y.shape:
            raise DataError(f"sample_weight has the shape {weights.shape}, but there are {len(y):,} rows.")
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise DataError(
                "Each sample_weight must be finite and zero or more, and some must be above zero."
            )
        return frame, y, weights

    def _frame(self, X: Any, reset: bool) -> pd.DataFrame:
        """X as a frame. An array's columns are x0, x1, ...: numbers, except for groups and clusters."""
        tabular = hasattr(X, "columns")
        table = X if tabular else check_array(X, dtype=None, ensure_all_finite=False, estimator=self)
        validate_data(self, table, reset=reset, skip_check_array=True)
        if reset:
            unnamed = [f"x{at}" for at in range(self.n_features_in_)]
            self._names = list(getattr(self, "feature_names_in_", unnamed))
        frame = (as_frame(X) if tabular else pd.DataFrame(table)).set_axis(self._names, axis=1)
        if reset and tabular:
            self._labels = [
                name for name, column in frame.items() if kind_of(column) not in ("integer", "number")
            ]
        elif reset:
            self._labels = list(np.hstack([self._columns(role) or [] for role in ("groups", "clusters")]))
        if not tabular:
            numeric = ~frame.columns.isin(self._labels)
            numbers = check_array(
                table[:, numeric],
                dtype=float,
                ensure_all_finite="allow-nan" if self._allows_nan else True,
                ensure_min_features=0,
                input_name="X",
                estimator=self,
            )
            rest = frame.loc[:, ~numeric].infer_objects()
            frame = pd.DataFrame(numbers, columns=frame.columns[numeric]).join(rest)[self._names]
        return frame

    def _columns(self, role: str) -> list[str] | None:
        """The columns of X that a parameter gives by name or position. None if it gives none."""
        value = getattr(self, role)
        if value is None or (role == "groups" and isinstance(value, KMeans | Search)):
            return None
        names = []
        for item in value if role == "groups" and isinstance(value, list | tuple) else [value]:
            if isinstance(item, Integral) and -len(self._names) <= int(item) < len(self._names):
                item = self._names[int(item)]
            if not isinstance(item, str):
                raise OptionError(
                    f"{role} must be the name or position of a column of X, "
                    "so that it is split with the rows."
                )
            if item not in self._names:
                raise DataError(f"{role}: {no_such_column(item, self._names)}")
            names.append(item)
        return names

    def _fit(self, frame: pd.DataFrame, y: Any, weights: Floats | None, family: Family) -> Result:
        if not isinstance(self.formula, str) or self.formula.strip().find("~") > 0:
            raise FormulaError(f"formula must be one-sided, such as '~ x1 + x2', not {self.formula!r}.")
        require_choice("unseen", self.unseen, ("pooled", "error"))
        response = "y"
        while response in frame.columns:
            response += "_"
        options = {name: getattr(self, name) for name in ("groups", *_KEYWORDS)}
        for role in ("groups", *COLUMN_ROLES):
            if role in options:
                options[role] = self._columns(role) or options[role]
        options |= {"family": family, "freq_weights": weights, "namespace": self.namespace or {}}
        if not isinstance(self.random_state, Integral):
            options["random_state"] = int(check_random_state(self.random_state).randint(2**31 - 1))
        formula = f"{response} ~ {self.formula.strip().removeprefix('~').strip()}"
        result = fit(formula, frame.assign(**{response: y}), **options)
        dropped = result.design.counts.dropped
        gaps = [f"{why} in {count_of(n, 'row')}" for why, n in dropped.items() if not why.startswith("zero")]
        if gaps:
            raise DataError(f"X has NaN or undefined values: {', '.join(gaps)}. {_REMEDY}")
        return result

    def _predict(self, X: Any, which: str) -> Floats:
        """The mean or the linear predictor: rows × fitted results."""
        check_is_fitted(self, "results_")
        frame = self._frame(X, reset=False)
        values = np.column_stack(
            [result.predict(frame, self.unseen, which=which) for result in self.results_]
        )
        if count := int(np.isnan(values).any(axis=1).sum()):
            raise DataError(f"X has NaN or undefined values in {count_of(count, 'row')}. {_REMEDY}")
        return values

    @property
    def result_(self) -> Result:
        """The mmstats result, with its summary, tests and plots."""
        check_is_fitted(self, "results_")
        if len(self.results_) > 1:
            raise AttributeError("With more than two classes there is a result for each: see results_.")
        return self.results_[0]


class MultimodelClassifier(ClassifierMixin, _Multimodel):
    """Binomial regression that selects its features and finds which groups need their own model.

    More than two classes go one against the rest, and each class sorts the groups in its own way.

    Parameters
    ----------
    formula
        The right of a formula. The columns of an array are x0, x1 and so on.
    groups
        A column of X by name or position, a list of them, ``mmstats.Search()`` or ``mmstats.KMeans(k)``.
    family
        "binomial" by default, or with another link, as in "binomial(probit)".
    var_weights, offset, exposure, clusters
        Each a column of X.
    unseen
        A group that the fit never saw gets the common coefficients, and a new level the average effect
        ("pooled"); or either is an "error".
    namespace
        Your own functions and constants that the formula uses, by name.

    The others are those of `mmstats.fit`.

    Attributes
    ----------
    classes_
        The labels, in order.
    results_, result_
        The mmstats results: one for two classes, which is also ``result_``, and otherwise one a class.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> model = MultimodelClassifier("~ duration_months + age", groups="checking_status")
    >>> model.fit(credit.drop(columns="bad"), credit["bad"]).result_.n_models > 1
    True
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit. A ``sample_weight`` of 2 is a row given twice. If any is not whole, they are sampling
        weights."""
        self._forget_fit()
        family = resolve_family(self.family or "binomial")
        if not family.has_trials:
            raise OptionError(f"A classifier is binomial, not {family.name}. Use MultimodelRegressor.")
        frame, y, weights = self._checked_inputs(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(np.unique(codes if weights is None else codes[weights > 0])) < 2:
            raise DataError("y has only one class among the rows with weight. A classifier needs two.")
        events = [1] if len(self.classes_) == 2 else range(len(self.classes_))
        self.results_ = [self._fit(frame, (codes == event).astype(int), weights, family) for event in events]
        return self

    def decision_function(self, X: Any) -> Floats:
        """Each class's log odds against the rest; for two classes, the second's alone."""
        eta = self._predict(X, "linear")
        family = self.results_[0].design.family
        if not family.is_logistic:
            # Under other links, an even chance is not where the linear predictor is 0.
            eta = special.logit(np.clip(family.mean(eta), np.finfo(float).tiny, 1 - np.finfo(float).epsneg))
        return eta[:, 0] if eta.shape[1] == 1 else eta

    def predict_log_proba(self, X: Any) -> Floats:
        """The log of `predict_proba`, exact where that rounds to 0."""
        odds = self.decision_function(X)
        odds = np.column_stack([-odds, odds]) if odds.ndim == 1 else odds
        return special.log_softmax(special.log_expit(odds), axis=1)

    def predict_proba(self, X: Any) -> Floats:
        """Each class's probability. With more than two classes they are scaled to add up to 1."""
        if (odds := self.decision_function(X)).ndim == 1:
            # Each class's own formula keeps the digits of a small probability, which 1 − p would lose.
            against = np.array([odds, -odds])
            with np.errstate(over="ignore"):
                np.exp(against, out=against)
            against += 1
            return np.reciprocal(against, out=against).T
        return special.softmax(special.log_expit(odds), axis=1)

    def predict(self, X: Any) -> Any:
        """The likeliest class."""
        odds = self.decision_function(X)
        return self.classes_[(odds > 0).astype(int) if odds.ndim == 1 else odds.argmax(axis=1)]


class MultimodelRegressor(RegressorMixin, _Multimodel):
    """A generalised linear model that selects its features and finds which groups need their own model.

    The parameters are those of `MultimodelClassifier`, but ``family`` is "gaussian" by default and may be
    any. ``result_`` is the mmstats result.

    Examples
    --------
    >>> X = np.column_stack([np.arange(40.0), np.arange(40) % 2])
    >>> y = np.where(X[:, 1] == 1, X[:, 0], -X[:, 0]) + np.sin(X[:, 0])
    >>> MultimodelRegressor("~ x0", groups=1).fit(X, y).predict([[30, 0], [30, 1]]).round()
    array([-30.,  30.])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit. A ``sample_weight`` of 2 is a row given twice. If any is not whole, they are sampling
        weights."""
        self._forget_fit()
        frame, y, weights = self._checked_inputs(X, y, sample_weight)
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        self.results_ = [self._fit(frame, y, weights, resolve_family(self.family or "gaussian"))]
        return self

    def predict(self, X: Any) -> Floats:
        """The expected response."""
        return self._predict(X, "mean")[:, 0]
