"""`fit` and `load`: the two ways to get a result."""

from collections.abc import Mapping
from typing import Any, overload

from mmstats.data.frames import caller_namespace
from mmstats.fitting.call import fit_call
from mmstats.options import KEYWORDS, showing_keywords
from mmstats.results import AnyResult
from mmstats.results.adapter import ModelResult
from mmstats.results.base import KINDS, Result, result_of, warn_of_trouble
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.runtime.files import FilePath
from mmstats.saving.document import read_model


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
    if keywords.get("namespace") is None:
        keywords["namespace"] = caller_namespace(1)
    result = result_of(fit_call(formula, data, groups, keywords))
    warn_of_trouble(result, stacklevel=2)
    return result


def load(path: FilePath, functions: Mapping[str, Any] | None = None) -> AnyResult:
    """Read a model that ``result.save(path)`` wrote. No code from the file is run.

    The result predicts, tests and prints as it did. What needs the training rows raises an error.

    Parameters
    ----------
    path
        The JSON file.
    functions
        Your own functions that the formula calls, by their names there, as in ``{"floored": floored}``.

    Examples
    --------
    >>> import tempfile
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age", credit)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result.save(f"{folder}/credit.json")
    ...     model = load(f"{folder}/credit.json")
    >>> model.predict(credit).equals(result.predict(credit))
    True
    """
    kind, record = read_model(path, {kind: result.record_type for kind, result in KINDS.items()}, functions)
    result: Any = KINDS[kind](record)
    return result
