"""Two tools for correlated features.

`combine_features` combines collinear features as `fit` does, as a transform for any model.

`full_covariance_prior` shows what the evidence would choose if the prior could correlate the coefficients.
With the likelihood N(ŵ, V) and the prior covariance C, the evidence is the density of ŵ under N(0, V + C). In
coordinates where V = I and ŵ = z, the log Bayes factor against C = 0 is ½(zᵀz − zᵀ(I + C)⁻¹z − ln|I + C|).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype
from scipy import linalg

from mmstats.arrays import Floats
from mmstats.data.frames import as_frame
from mmstats.display.numbers import count_of
from mmstats.engine.basis import CollinearSet
from mmstats.errors import (
    MAX_COLUMNS,
    DataError,
    LimitError,
    OptionError,
    UnavailableError,
    column_names,
    require_probability,
)
from mmstats.formula.names import no_such_column
from mmstats.results.adapter import ModelResult
from mmstats.selection.collinear import collinear_sets

# With missing values, two columns that meet in fewer rows than this are taken for unrelated.
_FEWEST_SHARED_ROWS = 10
# A full prior keeps this share of the sampling variance in every direction, so that it has an inverse.
_FLOOR = 1e-4
_MOST_STEPS = 200


@dataclass(frozen=True, eq=False, repr=False)
class FeatureCombination:
    """What `combine_features` learned. It holds no rows, and pickles.

    Attributes
    ----------
    combinations
        A row for each combined feature: its ``set``, its ``weight`` and ``sign`` once standardised by its
        ``mean`` and ``sd``, and the set's least ``correlation``.
    loadings
        For each set, the matrix that turns its standardised features (rows) into the new columns.

    Examples
    --------
    >>> import mmstats
    >>> wine = mmstats.datasets.load("wine_white")[["density", "residual_sugar"]]
    >>> mmstats.combine_features(wine, remainder=False).transform(wine.head(3)).shape
    (3, 1)
    """

    combinations: pd.DataFrame
    loadings: tuple[pd.DataFrame, ...]

    def __repr__(self) -> str:
        table = f"\n{self.combinations.to_string(index=False)}" if self.loadings else ""
        return f"<FeatureCombination: {count_of(len(self.loadings), 'set')}>{table}"

    @property
    def sets(self) -> dict[str, list[str]]:
        """The features behind each combination."""
        return {matrix.columns[0]: matrix.index.tolist() for matrix in self.loadings}

    def transform(self, new: Any) -> pd.DataFrame:
        """``new``, with the sets' features replaced by new columns at its end.

        A row that lacks one of a set's features gets NaN in that set's columns.
        """
        frame, known = as_frame(new), self.combinations.set_index("term")
        values = (_numbers(frame, known.index.tolist()) - known["mean"]) / known["sd"]
        others = frame.drop(columns=known.index)
        made = [values[matrix.index] @ matrix for matrix in self.loadings]
        if taken := [name for part in made for name in part.columns if name in others.columns]:
            raise DataError(f"The data already have a column {taken[0]!r}, which this would add. Rename it.")
        return pd.concat([others, *made], axis=1)


def combine_features(
    frame: Any, threshold: float | None = None, *, exclude: str | Iterable[str] = (), remainder: bool = True
) -> FeatureCombination:
    """Find the sets of columns that are noisy copies of one quantity, and how to combine each.

    These are the sets and weights of `fit`. Text, dates and two-valued columns are left alone.

    Parameters
    ----------
    frame
        The features. Leave the response out, or name it in ``exclude``.
    threshold
        The correlation that every pair in a set must exceed. By default 0.7, and also looser sets of five or
        more that behave as copies.
    exclude
        Columns to leave as they are.
    remainder
        Whether to keep what the combination misses of each feature but one, as ``<feature>_rest``. Without a
        response nothing can show that those are only noise, so by default no information is thrown away.

    Examples
    --------
    >>> import mmstats
    >>> wine = mmstats.datasets.load("wine_white")[["density", "residual_sugar", "alcohol", "quality"]]
    >>> combination = mmstats.combine_features(wine, exclude="quality")
    >>> combination.sets
    {'combined_1': ['density', 'residual_sugar']}
    >>> combination.transform(wine).columns.tolist()
    ['alcohol', 'quality', 'combined_1', 'residual_sugar_rest']
    """
    level = True if threshold is None or threshold is True else require_probability("threshold", threshold)
    values = _candidates(as_frame(frame), exclude)
    mean, sd = values.mean(), values.std(ddof=0)
    if not np.isfinite(sd).all():
        raise DataError(f"Column {sd.index[~np.isfinite(sd)][0]!r} is too large to square. Rescale it.")
    standard = (values - mean) / sd
    if standard.isna().any(axis=None):
        corr = standard.corr(min_periods=_FEWEST_SHARED_ROWS).fillna(0).to_numpy()
    else:
        corr = standard.to_numpy().T @ standard.to_numpy() / max(len(standard), 1)
    count = float(values.count().median()) if len(corr) else 0.0
    sets = collinear_sets(corr, list(range(len(corr))), count, level)
    rows = [
        (number, name, abs(weight), int(np.sign(weight)), members.correlation, mean[name], sd[name])
        for number, members in enumerate(sets, 1)
        for name, weight in zip(values.columns[list(members.columns)], members.weights, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["set", "term", "weight", "sign", "correlation", "mean", "sd"])
    loadings = (
        _loadings(members, corr, values.columns, f"combined_{number}", remainder)
        for number, members in enumerate(sets, 1)
    )
    return FeatureCombination(table, tuple(loadings))


def _candidates(frame: pd.DataFrame, exclude: str | Iterable[str]) -> pd.DataFrame:
    """The numeric columns that have more than two values."""
    left_out = list(column_names(exclude))
    _require_columns(frame, left_out)
    numeric = [name for name, dtype in frame.dtypes.items() if is_any_real_numeric_dtype(dtype)]
    names = [name for name in numeric if name not in left_out]
    if len(names) > MAX_COLUMNS:
        raise LimitError(f"There are {len(names):,} numeric columns, and the limit is {MAX_COLUMNS:,}.")
    values = _numbers(frame, names)
    return values.loc[:, ((values > values.min()) & (values < values.max())).any().to_numpy(bool)]


def _loadings(
    members: CollinearSet, corr: Floats, names: pd.Index, label: str, remainder: bool
) -> pd.DataFrame:
    """The matrix (features × new columns) that makes a set's combination, called ``label``. With
    ``remainder``, it also makes the features' residuals from their regressions on the combination."""
    columns, weights = list(members.columns), np.array(members.weights)
    within, names = corr[np.ix_(columns, columns)], names[columns]
    made = {label: weights}
    if remainder:
        rest = np.eye(len(columns)) - np.outer(weights, within @ weights) / (weights @ within @ weights)
        # The weighted remainders add up to zero, so one is redundant. Exact duplicates leave nothing at all.
        useful = np.einsum("ij,ij->j", rest, within @ rest) > 1e-12
        useful[np.argmax(np.abs(weights).round(9))] = False
        made |= {f"{names[j]}_rest": rest[:, j] for j in np.flatnonzero(useful)}
    return pd.DataFrame(made, names)


def _require_columns(frame: pd.DataFrame, names: list[str]) -> None:
    repeated = set(frame.columns[frame.columns.duplicated()])
    for name in names:
        if name not in frame.columns:
            raise DataError(no_such_column(name, frame.columns))
        if name in repeated:
            raise DataError(f"The data have several columns named {name!r}. Rename all but one.")


def _numbers(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """These columns as floats, with NaN for what is missing. Text and infinite values are refused."""
    _require_columns(frame, names)
    chosen = frame[names]
    for name, dtype in chosen.dtypes.items():
        if not is_any_real_numeric_dtype(dtype) and chosen[name].notna().any():
            raise DataError(f"Column {name!r} must hold numbers, not {dtype}. Convert it first.")
    values = chosen.to_numpy(float, na_value=np.nan)
    if (infinite := np.isinf(values).any(axis=0)).any():
        raise DataError(f"Column {names[infinite.argmax()]!r} has infinite values. Replace them with NaN.")
    return pd.DataFrame(values, frame.index, names)


@dataclass(frozen=True, eq=False, repr=False)
class FullCovariancePrior:
    """The prior with the highest evidence, in the user's units.

    Attributes
    ----------
    covariance, precision
        The prior covariance of the coefficients, and its inverse.
    strengths
        The prior variance along each principal direction, in sampling variances, the largest first.
    trace
        The log Bayes factor against the model without features, at the start and after each step.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> prior = mmstats.full_covariance_prior(mmstats.fit("bad ~ duration_months + age", credit))
    >>> prior.covariance.shape, prior.rank
    ((2, 2), 1)
    """

    covariance: pd.DataFrame
    precision: pd.DataFrame
    strengths: np.ndarray
    trace: tuple[float, ...]
    converged: bool

    @property
    def correlation(self) -> pd.DataFrame:
        """The precision matrix scaled to a unit diagonal, which is the thesis's estimated correlation."""
        scale = np.sqrt(np.diag(self.precision))
        return self.precision / np.outer(scale, scale)

    @property
    def rank(self) -> int:
        """The number of directions in which the evidence wants any variance."""
        return int(np.count_nonzero(self.strengths > 10 * _FLOOR))

    @property
    def log_bayes_factor(self) -> float:
        """The log evidence gained over the model without features."""
        return self.trace[-1]

    def __repr__(self) -> str:
        return (
            f"Full prior covariance of rank {self.rank} in {len(self.strengths)} dimensions, log Bayes "
            f"factor {self.log_bayes_factor:.4g}\nCorrelation in the precision matrix:\n{self.correlation}"
        )


def full_covariance_prior(result: ModelResult) -> FullCovariancePrior:
    """Maximise a one-model result's evidence over a full prior covariance, as a diagnostic.

    The best covariance collapses onto the line through the estimates, whatever the features' own
    correlations. That is why `fit` gives each term one precision, and combines collinear features instead.

    The likelihood is taken as Gaussian about the unpruned fit, and the intercept stays unpenalised. Every
    direction keeps 1/10,000 of its sampling variance, or there would be no precision matrix.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> prior = mmstats.full_covariance_prior(mmstats.fit("bad ~ duration_months + age", credit))
    >>> prior.rank, float(prior.correlation.loc["duration_months", "age"].round(3))
    (1, 1.0)
    """
    if not isinstance(result, ModelResult):
        raise OptionError(
            f"full_covariance_prior takes the result of one model, not {type(result).__name__}. "
            "Of a result with several, pass one of its models."
        )
    inference, names = result.inference, result.params.index
    if inference.estimate.separated:
        raise UnavailableError("The response is separated, so the best prior has no finite variance.")
    chosen = inference.known & (names != "Intercept")
    if not chosen.any():
        raise UnavailableError("The model has no feature that its rows can estimate, so it has no prior.")
    cov, names = inference.cov[np.ix_(chosen, chosen)], names[chosen]
    sd = np.sqrt(np.diag(cov))
    coefs = inference.estimate.coefs[chosen]
    if not (np.abs(coefs) < 1e5 * sd).all() or np.linalg.eigvalsh(cov / np.outer(sd, sd))[0] < 1e-12:
        raise UnavailableError(
            "The estimates have no usable covariance: the fit is perfect, or has too few rows or clusters."
        )
    return maximise_full_prior(coefs, cov, names)


def maximise_full_prior(coefs: Floats, cov: Floats, names: pd.Index | None = None) -> FullCovariancePrior:
    """Maximise the evidence over all C ≥ `_FLOOR`·V by Fisher scoring, from a diagonal C of full rank.

    ``coefs`` and ``cov`` are ŵ and V. The search is over ``excess``, which is C less its floor where V = I.
    """
    sd, eye = np.sqrt(np.diag(cov)), np.eye(len(coefs))
    colour = linalg.cholesky(cov / np.outer(sd, sd), lower=True)
    whiten = linalg.solve_triangular(colour, eye, lower=True) / sd
    colour, z = colour * sd[:, None], whiten @ coefs
    excess = whiten * (coefs**2 + sd**2) @ whiten.T
    trace, converged = [_log_bayes_factor(z, excess)], False
    while not converged and len(trace) <= _MOST_STEPS:
        step = _scoring_target(z, excess) - excess
        for length in 0.5 ** np.arange(30):
            if (value := _log_bayes_factor(z, excess + length * step)) > trace[-1]:
                excess = excess + length * step
                trace.append(value)
                converged = value - trace[-2] < 1e-10
                break
        else:
            converged = True
    strengths, axes = np.linalg.eigh(excess)
    strengths = np.maximum(strengths, 0) + _FLOOR
    wide, narrow = colour @ axes, whiten.T @ axes
    return FullCovariancePrior(
        covariance=pd.DataFrame(wide * strengths @ wide.T, names, names),
        precision=pd.DataFrame(narrow / strengths @ narrow.T, names, names),
        strengths=strengths[::-1],
        trace=tuple(trace),
        converged=converged,
    )


def _log_bayes_factor(z: Floats, excess: Floats) -> float:
    values, axes = np.linalg.eigh(excess)
    total = 1 + _FLOOR + np.maximum(values, 0)
    return float(z @ z - ((z @ axes) ** 2 / total).sum() - np.log(total).sum()) / 2


def _scoring_target(z: Floats, excess: Floats) -> Floats:
    """Where a full step of Fisher scoring ends: at the maximum of its quadratic model, among the values of
    ``excess`` that have no negative variance."""
    values, axes = np.linalg.eigh(excess)
    root = np.sqrt(1 + _FLOOR + np.maximum(values, 0))
    # In these coordinates the information about C is the identity, so the constraint only clips eigenvalues.
    seen = z @ axes / root
    values, turn = np.linalg.eigh(np.outer(seen, seen) - np.diag((1 + _FLOOR) / root**2))
    back = axes * root @ turn
    return back * np.maximum(values, 0) @ back.T
