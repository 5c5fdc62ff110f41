"""`report`: the whole document, from a result to a file."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.plots.canvas import optional_module
from mmstats.errors import LimitError, MMStatsError, OptionError, UnavailableError
from mmstats.files import FilePath, check_writable, replacing
from mmstats.reporting import page
from mmstats.reporting.author import Author
from mmstats.reporting.caveats import caveats_section
from mmstats.reporting.conclusion import conclusion_section
from mmstats.reporting.deploying import deployment_sections
from mmstats.reporting.effects import effects_sections
from mmstats.reporting.models import features_section, models_section
from mmstats.reporting.monitoring import holdout_sections, monitoring_sections
from mmstats.reporting.parts import Section
from mmstats.reporting.segments import data_section
from mmstats.reporting.testing import mixture_appendix, mixture_tests, multilevel_appendix, multilevel_tests
from mmstats.reporting.validating import validation_section
from mmstats.results.adapter.result import ModelResult
from mmstats.results.base import Result
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.results.loading import AnyResult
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
    result: AnyResult | Evaluation,
    path: FilePath,
    *,
    validation: CrossValidation | bool = True,
    stability: Stability | None = None,
    evaluation: Evaluation | None = None,
    title: str | None = None,
    labels: Mapping[str, str] | None = None,
    notes: str | Mapping[str, str] | None = None,
) -> Path:
    """Write the conclusion, data, models, tests, features, validation and assumptions, and return the path.

    Parameters
    ----------
    result
        What `fit` or `load` gave. Without its training rows, the report says what it leaves out. What
        `evaluate` gave makes a monitoring report.
    path
        Ends in .html for one self-contained page with pictures, or in .md or .tex for text and tables.
    validation
        True runs `cross_validate` with its defaults. Pass its result for other splits, or False for none.
    stability
        What `stability` gave, to be included.
    evaluation
        What the result's `evaluate` gave on a holdout. By default, the validation's, if that is of a holdout
        or a later period.
    title
        By default, it names the response and the groups.
    labels
        The names to print, by column of the data.
    notes
        Your own text, to follow the conclusion; or a dict from the title of a section to the text that opens
        it.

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
    render = check_report(path)
    if isinstance(result, Evaluation):
        if not isinstance(validation, bool) or stability or evaluation:
            raise OptionError(
                "A monitoring report is of one evaluation, and takes no validation, stability or other "
                "evaluation."
            )
        author = Author.of(result.record.design, labels, notes)
        usual = f"Monitoring a model of {result.record.design.response}"
        sections = monitoring_sections(result)
    else:
        _check_subjects(result, validation, stability, evaluation)
        author = Author.of(result.design, labels, notes)
        usual = _title(result)
        validated = _validated(result, validation)
        sections = _sections(
            result, validated, stability, evaluation or getattr(validated, "evaluation", None)
        )
    text = render(usual if title is None else str(title), author.applied(sections))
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


def _check_subjects(result: object, validation: Any, stability: Any, evaluation: Any) -> None:
    if not isinstance(result, Result):
        raise OptionError(f"report takes a result of fit or load, not {type(result).__name__}.")
    if result.record.is_one_of_several:
        raise OptionError("report takes the whole result, not one of its models.")
    if not isinstance(validation, CrossValidation | bool):
        raise OptionError(
            f"validation must be True, False or from cross_validate, not {type(validation).__name__}."
        )
    if not isinstance(stability, Stability | None):
        raise OptionError(f"stability must be what mmstats.stability gave, not {type(stability).__name__}.")
    if evaluation is not None and not (
        isinstance(evaluation, Evaluation)
        and np.array_equal(evaluation.record.scoring.coefs, result.record.scoring.coefs)
    ):
        raise OptionError("evaluation must be what this result's evaluate() gave.")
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
    result: AnyResult,
    validation: CrossValidation | str,
    stability: Stability | None,
    evaluation: Evaluation | None,
) -> list[Section]:
    summary = result.summary()
    overview, tests = summary.named("models", "gate"), summary.named("search", "tests", "similarity")
    testing, appendix = [], []
    if isinstance(result, MultilevelResult):
        testing = [multilevel_tests(result, tests, _differences(result))]
        appendix = [multilevel_appendix(result)]
    elif isinstance(result, MixtureResult):
        testing, appendix = [mixture_tests(tests)], [mixture_appendix(result)]
    return [
        conclusion_section(
            result, None if isinstance(validation, str) else validation, stability, evaluation
        ),
        data_section(result, result.training.sample if result.training else None),
        models_section(result, overview),
        *effects_sections(result, summary.named("terms")),
        *deployment_sections(result),
        *testing,
        features_section(result, [] if result.record.shapes else summary.named("terms")),
        validation_section(result, validation, stability),
        *holdout_sections(evaluation),
        caveats_section(result, len(evaluation.alarms) if evaluation else 0),
        *appendix,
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
