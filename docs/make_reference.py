"""Write docs/reference.md from the signatures and docstrings of everything public.

python -m docs.make_reference
"""

import inspect
import re
import textwrap
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

from statsmodels.genmod.generalized_linear_model import GLMResults

import mmstats
from mmstats import errors
from mmstats.analysis.validation.tables import Verdict
from mmstats.deployment.evaluation import Evaluation
from mmstats.deployment.scorecard import Scorecard
from mmstats.display.summary import Summary
from mmstats.results.base import Result
from mmstats.summaries.journal import ModelTable
from mmstats.tables.coefficients import Collinearity
from mmstats.tables.prediction import Prediction

PAGE = Path(__file__).resolve().with_name("reference.md")

SECTIONS = {
    "Fitting": "fit Search KMeans Control datasets.load",
    "Results": "Result ModelResult MultilevelResult MixtureResult Prediction Summary Collinearity",
    "Comparing models": "anova table ModelTable "
    "compare s_score s_score_null critical_s_score power rows_needed model_count_bounds "
    "Gaussian kl_divergence jensen_shannon hellinger bhattacharyya",
    "Features": "stability Stability combine_features FeatureCombination full_covariance_prior "
    "FullCovariancePrior",
    "Validating and deploying": "cross_validate CrossValidation Verdict Scorecard Evaluation report load",
    "scikit-learn": "sklearn.MultimodelClassifier sklearn.MultimodelRegressor",
    "Errors": "MMStatsError MMStatsWarning",
}
# Users are handed these, and never import them.
RETURNED = {
    kind.__name__: kind
    for kind in (Result, ModelTable, Scorecard, Evaluation, Prediction, Summary, Collinearity, Verdict)
}
_CONSTRUCTED = {"Search", "KMeans", "Control", "Gaussian", "MultimodelClassifier", "MultimodelRegressor"}
# These have no underscore because other modules of the package use them.
_INTERNAL = {"kind", "record_type", "context", "design", "grounds", "inference"}
# Attributes of statsmodels' results, which are properties here only so that they wait for the unpruned fit.
_INTERNAL |= {"cov_type", "cov_kwds", "use_t"}
_HEADING = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)


def find(name: str) -> Any:
    """The object behind a name of `SECTIONS`."""
    return RETURNED.get(name) or attrgetter(name)(mmstats)


def render() -> str:
    """The whole page."""
    contents = [f"| {title} | {', '.join(map(_link, names.split()))} |" for title, names in SECTIONS.items()]
    blocks = [
        "# Reference",
        "`make vignettes` writes this page from the docstrings, whose examples run as tests. In an "
        "example, a\nbare name such as `compare` stands for `mmstats.compare`, and `np` for NumPy.",
        "\n".join(["| topic | names |", "|---|---|", *contents]),
    ]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks += _entry(name, find(name))
    return "\n\n".join(blocks) + "\n"


def _heading(name: str) -> str:
    # Anchors ignore case, so the word also keeps `Stability` apart from `stability`.
    return f"class {name}" if inspect.isclass(find(name)) else name


def _link(name: str) -> str:
    return f"[{name}](#{_heading(name).lower().replace('.', '').replace(' ', '-')})"


def _entry(name: str, item: Any) -> Iterator[str]:
    yield f"### {_heading(name)}"
    if inspect.isfunction(item) or item.__name__ in _CONSTRUCTED:
        call = textwrap.fill(f"mmstats.{name}{_signature(item)}", 105, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    opening, *sections = _HEADING.split(inspect.cleandoc(item.__doc__))
    # The example of a class that users never construct is for contributors.
    yield from _paragraphs(opening.partition(">>>")[0] if name in RETURNED else opening)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        yield from _paragraphs(f"Returns: {body}" if title == "Returns" else body, title.lower()[:-1])
    if item is errors.MMStatsError:
        kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind) and item in kind.__mro__[1:]]
        yield _table("in `mmstats.errors`", [(kind.__name__, kind.__doc__) for kind in kinds])
    if inspect.isclass(item):
        yield from _members(item)


def _paragraphs(text: str, section: str = "") -> Iterator[str]:
    for paragraph in text.strip().split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph.replace('<BLANKLINE>', '')}\n```"
        elif section in ("parameter", "attribute") and "\n    " in paragraph:
            yield _table(section, re.findall(r"^(\S.*)\n((?: .*\n?)+)", paragraph, re.MULTILINE))
        else:
            yield _prose(paragraph)


def _members(kind: type) -> Iterator[str]:
    """A class's own methods and properties. What the results share is listed once, under `Result`."""
    shared = issubclass(kind, Result) and kind is not Result
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith("mmstats.")]
    rows, as_statsmodels, seen = [], [], set(_INTERNAL)
    for owner in owners:
        for name, member in vars(owner).items():
            if name.startswith("_") or name in seen or not _is_our_code(member):
                continue
            seen.add(name)
            if shared and (owner in Result.__mro__ or (hasattr(Result, name) and not member.__doc__)):
                continue
            if member.__doc__:
                method = getattr(kind, name)
                rows.append((name + (_signature(method) if callable(method) else ""), member.__doc__))
            elif issubclass(kind, GLMResults) and hasattr(GLMResults, name):
                as_statsmodels.append(f"`{name}`")
            else:
                raise ValueError(f"{owner.__name__}.{name} is public, and has no docstring.")
    if rows:
        yield _table("member", rows)
    if as_statsmodels:
        yield textwrap.fill(f"As in statsmodels: {', '.join(as_statsmodels)}.", 110)


def _is_our_code(member: Any) -> bool:
    # A property, cached property or class method wraps its function; scikit-learn adds members of its own.
    for wrapped in ("fget", "func", "__func__"):
        member = getattr(member, wrapped, member)
    return inspect.isfunction(member) and member.__module__.startswith("mmstats.")


def _signature(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def _table(title: str, rows: list[tuple[str, str]]) -> str:
    cells = [(name, " ".join(_prose(text).split()).replace("|", "\\|")) for name, text in rows]
    return "\n".join([f"| {title} | |", "|---|---|", *(f"| `{name}` | {text} |" for name, text in cells)])


def _prose(text: str) -> str:
    """A docstring's sentences as Markdown: outside code, nothing may start emphasis or a tag."""
    parts = re.sub(r"\n +", "\n", text).replace("``", "`").split("`")
    parts[::2] = [re.sub(r"([*<~])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
