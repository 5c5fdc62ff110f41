"""`report`: the whole document, from a result to a file.

What the author adds to a report: labels for the columns, and their own text.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mmstats.analysis.validation.cross import CrossValidation, cross_validate
from mmstats.analysis.validation.methods import Origin
from mmstats.analysis.validation.stability import Stability
from mmstats.deployment.evaluation import Evaluation
from mmstats.design.design import Design
from mmstats.display.blocks import Fields, Paragraph, Table
from mmstats.display.numbers import list_names
from mmstats.display.plots.canvas import literal, optional_module
from mmstats.errors import LimitError, MMStatsError, OptionError, UnavailableError
from mmstats.reporting import page
from mmstats.reporting.checks import (
    caveats_section,
    data_section,
    holdout_sections,
    mixture_appendix,
    mixture_tests,
    monitoring_sections,
    multilevel_appendix,
    multilevel_tests,
    validation_section,
)
from mmstats.reporting.findings import (
    conclusion_section,
    deployment_sections,
    effects_sections,
    features_section,
    models_section,
)
from mmstats.reporting.page import Part, Picture, Section
from mmstats.results import AnyResult
from mmstats.results.adapter import ModelResult
from mmstats.results.base import Result
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.runtime.files import FilePath, check_writable, replacing

_OWN_SECTION = "Author's notes"


@dataclass(frozen=True)
class Author:
    """``names`` has the label of each name that a table or a picture may show: a column's, a term's or a
    coefficient's."""

    labels: Mapping[str, str]
    names: Mapping[str, str]
    notes: Mapping[str, str]

    @classmethod
    def of(cls, design: Design, labels: Any, notes: Any) -> "Author":
        notes = {_OWN_SECTION: notes} if isinstance(notes, str) else notes or {}
        if not (isinstance(notes, Mapping) and isinstance(labels or {}, Mapping)):
            raise OptionError(
                "labels must be a dict from column to label, and notes text or a dict from section to text."
            )
        labels = {name: str(label) for name, label in (labels or {}).items() if name in design.columns_read}
        names = dict(labels)
        for factor in design.terms.values():
            name, columns = factor.name, factor.expression.columns
            if len(columns) == 1 and columns[0] in labels:
                names[name] = (
                    labels[columns[0]]
                    if factor.expression.column
                    else name.replace(columns[0], labels[columns[0]])
                )
        if names:
            # A factor's name starts a term's or follows a colon, and a level in brackets is left as it is.
            pattern = re.compile(
                f"(?:^|(?<=:))({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})(?=$|[:[])"
            )
            names |= {
                name: pattern.sub(lambda found: names[found[1]], name)
                for name in (*design.columns, *(term.name for term in design.spans))
            }
        return cls(labels, names, {str(title): str(text) for title, text in notes.items()})

    def applied(self, sections: Sequence[Section]) -> list[Section]:
        """Equations and sentences keep the columns' own names, for which there is a key."""
        first, *rest = sections
        whole = [first, *[Section(_OWN_SECTION, [])] * (_OWN_SECTION in self.notes), *rest]
        if unknown := self.notes.keys() - {section.title for section in whole}:
            raise OptionError(
                f"This report has no section {min(unknown)!r}. It has "
                f"{list_names((each.title for each in sections), 20)}."
            )
        found = []
        for section in whole:
            own = [
                Paragraph(" ".join(text.split()))
                for text in re.split(r"\n\s*\n", self.notes.get(section.title, ""))
                if text.strip()
            ]
            parts = list(map(self._labelled, section.parts))
            # The conclusion opens with its headline, whatever the author adds.
            found.append(Section(section.title, parts + own if section is first else own + parts))
        return found + [Section("Columns", [Fields(list(self.labels.items()))])] * bool(self.labels)

    def _labelled(self, part: Part) -> Part:
        if isinstance(part, Table):
            rows = [[self.names.get(row[0], row[0]), *row[1:]] for row in part.rows]
            return replace(part, title=self.names.get(part.title, part.title), rows=rows)
        return (
            replace(part, draw=partial(self._draw, part.draw))
            if isinstance(part, Picture) and self.names
            else part
        )

    def _draw(self, draw: Callable[..., Any], ax: Any) -> None:
        draw(ax=ax)
        shown = {
            literal(name, longest): literal(label, longest)
            for longest in (100, 40)
            for name, label in self.names.items()
        }
        for axes in ax.axes:
            axes.set_title(shown.get(title := axes.get_title("left"), title), loc="left", fontsize="medium")
            ticks = axes.get_yticklabels()
            if any(tick.get_text() in shown for tick in ticks):
                axes.set_yticks(
                    axes.get_yticks(),
                    [shown.get(tick.get_text(), tick.get_text()) for tick in ticks],
                    fontsize=ticks[0].get_fontsize(),
                )


Renderer = Callable[[str, Sequence[Section]], str]

_FORMATS: dict[str, Renderer] = {
    ".html": page.html_page,
    ".htm": page.html_page,
    ".md": page.markdown_page,
    ".tex": page.latex_page,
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
    if render is page.html_page:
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
