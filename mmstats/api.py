"""`fit`: the whole pipeline."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from mmstats.control import Control
from mmstats.encoding import caller_namespace, is_dask_frame, learn
from mmstats.errors import MMStatsWarning
from mmstats.options import Options
from mmstats.pipeline import (
    check_limits,
    fit_rows,
    memory_rows,
)
from mmstats.results.base import Result


def fit(
    formula: str,
    data: Any,
    groups: Any = None,
    *,
    family: Any = None,
    freq_weights: Any = None,
    var_weights: Any = None,
    offset: Any = None,
    exposure: Any = None,
    clusters: Any = None,
    select: str | bool = "laplace",
    combine: bool | float = True,
    keep: str | Iterable[str] = (),
    precision: Mapping[str, float] | None = None,
    min_log_bayes_factor: float = 0.0,
    cov_type: str | None = None,
    merge: str | bool = "tree",
    shrink: bool = True,
    alpha: float = 0.05,
    null: str = "robust",
    components: int | str | None = None,
    gating: str | list[str] | None = None,
    concentration: float = 1.0,
    random_state: int = 0,
    control: Control | None = None,
    namespace: Mapping[str, Any] | None = None,
) -> Any:
    """Fit a generalised linear model, select its features, and find which groups need their own.

    Parameters
    ----------
    formula
        A patsy formula. ``y ~ .`` takes every column not otherwise used.
    data
        A pandas, polars or Dask frame, or a dict of columns. It is never changed.
    groups
        The segments: a column, a list of columns, an array, or ``KMeans(k)``.
    family
        "binomial", "gaussian", "poisson", "gamma", "negative_binomial", "tweedie" or "inverse_gaussian", with
        a link if need be ("binomial(probit)"), or a statsmodels family. Left out, it is binomial for a
        two-valued or two-column response, and else Gaussian. By name, the negative binomial's alpha is
        estimated and the Tweedie power is 1.5.
    freq_weights, var_weights, offset, exposure, clusters
        Each a column name or an array. Rows of one cluster may be dependent; tests and intervals allow for
        it.
    select
        How the evidence is computed: "laplace", "variational" (logistic models) or "diagonal". False gives
        plain maximum likelihood, with no combining.
    combine
        Whether to combine collinear features, or the correlation above which to do so. True combines
        those above 0.7, and looser sets of five or more that behave as noisy copies of one quantity.
    keep
        Terms that stay, unpenalised, whatever the evidence says.
    precision
        Fixed prior precisions by term, for the term standardised.
    min_log_bayes_factor
        The log evidence that a term must earn to stay. Raise it for a sparser model.
    cov_type
        "nonrobust", "sandwich", or "cluster" (the default with ``clusters``). Left out, it is "nonrobust",
        but unless ``select=False`` it allows for counts that are clearly overdispersed.
    merge
        "tree", the thesis's "pairwise" or "clique", or False for one model a group.
    shrink
        Whether groups borrow strength from each other. False fits each model by itself.
    alpha
        The level at which models must differ.
    null
        Where the groups' p-values come from: "robust", "chi2" or "permutation".
    components
        Fit a mixture, for when the segments are not known: the most models to keep, or "auto". With
        ``groups``, a whole group belongs to one. For a mixture, ``merge="tree"`` means pairwise.
    gating
        A one-sided formula, such as "~ z1 + z2", on which a mixture's membership depends.
    concentration
        The Dirichlet prior on a mixture's proportions. At 1e-6, surplus components empty themselves.
    random_state
        The seed of k-means, permutations, and a mixture's starts and tests.
    control
        Tolerances, limits, threads and progress bars.
    namespace
        Where the formula finds functions and constants. By default, where `fit` is called.

    Returns
    -------
    ModelResult; MixtureResult if there are components, or else MultilevelResult if there are groups

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age", credit, groups="checking_status")
    >>> result.assignment["no_account"] == result.assignment["below_0"]
    False
    """
    options = Options.read(
        grouped=groups is not None,
        clustered=clusters is not None,
        select=select,
        combine=combine,
        keep=keep,
        precision=precision,
        min_log_bayes_factor=min_log_bayes_factor,
        cov_type=cov_type,
        merge=merge,
        shrink=shrink,
        alpha=alpha,
        null=null,
        components=components,
        gating=gating,
        concentration=concentration,
        random_state=random_state,
        control=control,
    )
    reading = {
        "family": family,
        "groups": groups,
        "freq_weights": freq_weights,
        "var_weights": var_weights,
        "offset": offset,
        "exposure": exposure,
        "clusters": clusters,
        "gating": gating,
        "namespace": caller_namespace(1) if namespace is None else namespace,
        "random_state": options.random_state,
    }
    result = (_fit_partitions if is_dask_frame(data) else _fit_frame)(formula, data, options, reading)
    if result.warnings:
        warnings.warn(" ".join(result.warnings), MMStatsWarning, stacklevel=2)
    return result


def _fit_frame(formula: str, data: Any, options: Options, reading: Mapping[str, Any]) -> Result:
    design, sample = learn(formula, data, **reading)
    check_limits(design, options)
    return fit_rows(design, memory_rows(design, sample, options.control), options, sample)


def _fit_partitions(formula: str, data: Any, options: Options, reading: Mapping[str, Any]) -> Result:
    from mmstats.partitioned import encode_partitions  # noqa: PLC0415

    with encode_partitions(formula, data, options, **reading) as (design, rows):
        result = fit_rows(design, rows, options, None)
        result.remove_data()
    return result
