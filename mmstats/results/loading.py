"""`load`: a saved model of any kind."""

from collections.abc import Mapping
from typing import Any

from mmstats.results import saving
from mmstats.results.mixture import MixtureResult
from mmstats.results.mixture_component import ComponentResult
from mmstats.results.model import ModelResult
from mmstats.results.multilevel import MultilevelResult

RESULTS = (ModelResult, MultilevelResult, MixtureResult, ComponentResult)


def load(path: saving.FilePath, functions: Mapping[str, Any] | None = None) -> Any:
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
    return saving.read(path, RESULTS, functions)
