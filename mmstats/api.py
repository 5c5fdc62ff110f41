"""`fit`: the whole pipeline."""

import warnings
from functools import partial
from typing import Any, overload

from mmstats.data.frames import caller_namespace, is_dask_frame
from mmstats.design.learning import learn
from mmstats.errors import MMStatsWarning
from mmstats.fitting.stages import bins_of_sample, check_limits, fit_rows, memory_rows
from mmstats.options import KEYWORDS, read_keywords, showing_keywords
from mmstats.results.adapter import ModelResult
from mmstats.results.base import Result
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult


@overload
def fit(
    formula: str, data: Any, groups: None = None, *, components: None = None, **keywords: Any
) -> ModelResult: ...
@overload
def fit(
    formula: str, data: Any, groups: Any, *, components: None = None, **keywords: Any
) -> MultilevelResult: ...
@overload
def fit(
    formula: str, data: Any, groups: Any = None, *, components: int | str, **keywords: Any
) -> MixtureResult: ...
@showing_keywords(KEYWORDS)
def fit(formula: str, data: Any, groups: Any = None, **keywords: Any) -> Result:
    """Fit a generalised linear model, select its features, and find which groups need their own.

    Parameters
    ----------
    formula
        A patsy formula. ``y ~ .`` takes every column not otherwise used.
    data
        A pandas, polars or Dask frame, or a dict of columns. It is never changed.
    groups
        The segments: a column, a list of columns, an array, ``Search()`` or ``KMeans(k)``.
    {keywords}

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
    options, reading = read_keywords(groups, keywords)
    if reading["namespace"] is None:
        reading["namespace"] = caller_namespace(1)
    if is_dask_frame(data):
        from mmstats.fitting.partitions import fit_partitions  # noqa: PLC0415

        result = fit_partitions(formula, data, options, **reading)
    else:
        design, sample = learn(formula, data, partial(bins_of_sample, options), options.control, **reading)
        check_limits(design, options)
        result = fit_rows(design, memory_rows(design, sample, options.control), options, sample)
    if result.warnings:
        warnings.warn(" ".join(result.warnings), MMStatsWarning, stacklevel=2)
    return result
