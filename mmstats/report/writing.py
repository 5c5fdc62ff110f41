"""`report`: the whole document, from a result to a file."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mmstats.display.plots.canvas import optional_module
from mmstats.errors import LimitError, MMStatsError, OptionError, UnavailableError
from mmstats.files import FilePath, check_writable, replacing
from mmstats.report import page
from mmstats.report.caveats import caveats_section
from mmstats.report.conclusion import conclusion_section
from mmstats.report.effects import effects_sections
from mmstats.report.models import features_section, models_section
from mmstats.report.parts import Section
from mmstats.report.segments import data_section
from mmstats.report.testing import mixture_tests, multilevel_tests
from mmstats.report.validating import validation_section
from mmstats.results.adapter.result import ModelResult
from mmstats.results.base import Result
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.component import ComponentResult
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.validation.cross import cross_validate
from mmstats.validation.origin import Origin
from mmstats.validation.result import CrossValidation
from mmstats.validation.stability_result import Stability

Renderer = Callable[[str, Sequence[Section]], str]

_FORMATS: dict[str, Renderer] = {
    ".html": page.as_html,
    ".htm": page.as_html,
    ".md": page.as_markdown,
    ".tex": page.as_latex,
}
_MOST_MODELS_COMPARED = 12


def report(
    result: AnyResult,
    path: FilePath,
    *,
    validation: CrossValidation | bool = True,
    stability: Stability | None = None,
    title: str | None = None,
) -> Path:
    """Write the conclusion, data, models, tests, features, validation and assumptions, and return the path.

    Parameters
    ----------
    result
        What `fit` or `load` gave. Without its training rows, the report says what it leaves out.
    path
        Ends in .html for one self-contained page with pictures, or in .md or .tex for text and tables.
    validation
        True runs `cross_validate` with its defaults. Pass its result for other splits, or False for none.
    stability
        What `stability` gave, to be included.
    title
        By default, it names the response and the groups.

    Examples
    --------
    >>> import tempfile
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> result = mmstats.fit("bad ~ duration_months + age", credit, groups="checking_status")
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = report(result, f"{folder}/credit.md", validation=False, title="Scorecards")
    ...     path.read_text(encoding="utf-8").splitlines()[0]
    '# Scorecards'
    """
    _check_subjects(result, validation, stability)
    render = check_report(path)
    sections = _sections(result, _validated(result, validation), stability)
    text = render(_title(result) if title is None else str(title), sections)
    with replacing(path, "report") as file:
        file.write(text.encode())
    return Path(path)


def check_report(path: FilePath) -> Renderer:
    """The renderer for this path, once it is known that the report could be written."""
    check_writable(path, "report")
    render = _FORMATS.get(Path(path).suffix.lower())
    if render is None:
        raise OptionError(f"A report's name must end in .html, .md or .tex, unlike {os.fspath(path)!r}.")
    if render is page.as_html:
        optional_module("matplotlib.figure")
        optional_module("jinja2")
    return render


def _check_subjects(result: object, validation: Any, stability: Any) -> None:
    if not isinstance(result, Result):
        raise OptionError(f"report takes a result of fit or load, not {type(result).__name__}.")
    if isinstance(result, ComponentResult) or (isinstance(result, ModelResult) and result.record.groups):
        raise OptionError("report takes the whole result, not one of its models.")
    if not isinstance(validation, CrossValidation | bool):
        raise OptionError(
            f"validation must be True, False or from cross_validate, not {type(validation).__name__}."
        )
    if not isinstance(stability, Stability | None):
        raise OptionError(f"stability must be what mmstats.stability gave, not {type(stability).__name__}.")
    for name, given, maker in (
        ("validation", validation, "cross_validate"),
        ("stability", stability, "stability"),
    ):
        if not isinstance(given, bool | None) and (why := given.origin.difference(Origin.of(result))):
            raise OptionError(
                f"{name} is of another fit: {why}. Pass mmstats.{maker}(result) for this result."
            )


def _validated(result: AnyResult, validation: CrossValidation | bool) -> CrossValidation | str:
    """The cross-validation, or why there is none."""
    if isinstance(validation, CrossValidation):
        return validation
    if not validation:
        return "It was not asked for."
    if result.training is None or result.training.sample is None:
        return "It needs the training rows, as do the plots of calibration and residuals."
    try:
        return cross_validate(result)
    except MMStatsError as error:
        return f"It failed. {error}"


def _title(result: AnyResult) -> str:
    design = result.design
    if isinstance(result, ModelResult):
        return f"A model of {design.response}"
    if design.group_name is None:
        return f"A mixture of models of {design.response}"
    return f"Models of {design.response}, by {design.group_name}"


def _sections(
    result: AnyResult, validation: CrossValidation | str, stability: Stability | None
) -> list[Section]:
    summary = result.summary()
    overview, tests = summary.named("models", "gate"), summary.named("search", "tests", "similarity")
    testing = []
    if isinstance(result, MultilevelResult):
        testing = [multilevel_tests(result, tests, _differences(result))]
    elif isinstance(result, MixtureResult):
        testing = [mixture_tests(result, tests)]
    return [
        conclusion_section(result, None if isinstance(validation, str) else validation),
        data_section(result, result.training.sample if result.training else None),
        models_section(result, overview),
        *effects_sections(result, summary.named("terms")),
        *testing,
        features_section(result, [] if result.record.shapes else summary.named("terms")),
        validation_section(result, validation, stability),
        caveats_section(result),
    ]


def _differences(result: MultilevelResult) -> pd.DataFrame | str:
    """The tests of each term, or why there are none."""
    if result.n_slope_sets == 1:
        return pd.DataFrame()
    if result.n_models > _MOST_MODELS_COMPARED:
        return f"There are more than {_MOST_MODELS_COMPARED} models: see the result's differences."
    try:
        return result.differences
    except UnavailableError:
        return "They need the training rows."
    except LimitError as error:
        return str(error)
