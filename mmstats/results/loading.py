"""`load`: a saved model of any kind."""

from collections.abc import Mapping
from typing import Any

from mmstats.results.adapter import ModelResult
from mmstats.results.mixture import ComponentResult, MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.runtime.files import FilePath
from mmstats.saving.document import read_model

AnyResult = ModelResult | MultilevelResult | MixtureResult
_RESULTS: dict[str, Any] = {
    result.kind: result for result in (ModelResult, MultilevelResult, MixtureResult, ComponentResult)
}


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
    kind, record = read_model(
        path, {kind: result.record_type for kind, result in _RESULTS.items()}, functions
    )
    return _RESULTS[kind](record)
