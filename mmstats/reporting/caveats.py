"""The section on assumptions, warnings and versions."""

import platform
from importlib.metadata import version

from mmstats._version import __version__
from mmstats.display.blocks import Fields, Paragraph
from mmstats.display.numbers import count_of
from mmstats.reporting.parts import Part, Section, cov_types
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult

_LIBRARIES = ("numpy", "scipy", "pandas", "patsy", "statsmodels")


def caveats_section(result: AnyResult, alarms: int) -> Section:
    parts: list[Part] = [Fields(_assumptions(result))]
    parts += [Paragraph(f"Warning: {text}") for text in result.warnings] or [
        Paragraph("The fit itself gave no warnings." if alarms else "The fit gave no warnings.")
    ]
    parts += [
        Paragraph(f"Warning: the held-out rows raise {count_of(alarms, 'alarm')}. See the conclusion.")
    ] * bool(alarms)
    versions = [f"mmstats {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in _LIBRARIES]
    parts.append(Fields([("Written with", ", ".join(versions)), ("Seed", str(result.options.random_state))]))
    return Section("Assumptions, warnings and versions", parts)


def _assumptions(result: AnyResult) -> list[tuple[str, str]]:
    design, family = result.design, result.record.family
    dependence = "Rows are independent. If several come from one subject, refit with clusters=."
    if "clusters" in design.roles:
        dependence = "Clusters are independent; the rows of one cluster need not be."
    variance = f"The standard errors trust the variance of the {family.title} family."
    if cov_types(result.record) != ["nonrobust"]:
        variance = "The standard errors do not rely on the family's variance."
    items = [
        ("Form", f"Within each model, the terms add up on the scale of the {family.link} link."),
        ("Independence", dependence),
        ("Variance", variance),
    ]
    if design.counts.dropped:
        items.append(
            ("Dropped rows", "Given the features, whether a row was dropped says nothing of its response.")
        )
    if isinstance(result, MultilevelResult):
        how = (
            "by a search, for which the tests of groups allow"
            if len(result.search)
            else "without looking at the response"
        )
        text = (
            f"The groups were chosen {how}. Groups that share a model were not "
            "shown to differ, which does not show that they are the same. A term that the formula lacks "
            "can make groups differ."
        )
        items.append(("Segments", text))
    if isinstance(result, MixtureResult):
        text = (
            "A missing curve, outliers or overdispersion also call for components, "
            "which need not be real segments."
        )
        items.append(("Components", text))
    return [*items, ("Scope", "Effects are associations, and hold for rows like those that were fitted.")]
