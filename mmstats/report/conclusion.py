"""The section that comes first: what to do, and why, in plain sentences."""

from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.blocks import Paragraph
from mmstats.display.numbers import count_of, list_names
from mmstats.report.models import kept_anywhere
from mmstats.report.parts import Section
from mmstats.results import mixture_summary, mixture_tables, summary_multilevel
from mmstats.results.detectable import power_line
from mmstats.results.mixture import MixtureResult
from mmstats.results.model import ModelResult
from mmstats.results.multilevel import MultilevelResult
from mmstats.validation.result import CrossValidation

_MOST_GROUPS_NAMED = 12


def conclusion_section(
    result: Any, validation: CrossValidation | None, differences: pd.DataFrame | None
) -> Section:
    """Where validation has asked whether segmenting pays, it decides. Otherwise the tests do."""
    held_out = list(validation.verdict.sentences) if validation else ["No held-out rows have checked this."]
    if isinstance(result, ModelResult):
        headline, paragraphs = _features(result), [" ".join(held_out)]
        if validation:
            headline, paragraphs = held_out[0], [" ".join(held_out[1:]), _features(result)]
    else:
        decides = validation is not None and validation.verdict.segment is not None
        headline = held_out.pop(0) if decides else _advice_of_tests(result)
        if decides and validation and not validation.verdict.segment and result.n_models > 1:
            held_out.insert(0, "But separate models must also predict better to be worth keeping.")
        paragraphs = [_tests(result), " ".join(held_out), _features(result) + _differing(result, differences)]
    if troubles := len(result.warnings):
        paragraphs.append(f"The fit gave {count_of(troubles, 'warning')}: see the last section.")
    return Section("Conclusion", [Paragraph(headline, strong=True), *map(Paragraph, paragraphs)])


def _advice_of_tests(result: Any) -> str:
    fit = result.record.fit
    test = mixture_tables.deciding_test(fit) if isinstance(result, MixtureResult) else fit.overall
    if isinstance(result, MultilevelResult) and (test is None or np.isnan(test.log_p)):
        return "Do not segment yet: there is too little data to compare the groups."
    if result.n_models == 1 or test is None or not test.rejects(result.options.alpha):
        return "Do not segment: the tests do not support several models."
    return f"The tests support {result.n_models:,} models. Validate them before you segment."


def _tests(result: Any) -> str:
    context, fit = result.context, result.record.fit
    if isinstance(result, MixtureResult):
        return mixture_summary.verdict(context, fit)
    sentences = [summary_multilevel.verdict(context, fit), *power_line(context, fit)]
    if result.n_models > 1 and len(fit.assignment) <= _MOST_GROUPS_NAMED:
        served = [
            f"{label} serves {list_names(context.group_names(part), 4)}"
            for label, part in zip(result.labels, fit.partition.parts, strict=True)
        ]
        sentences.append("; ".join(served) + ".")
    return " ".join(sentences).replace(" See power().", "")


def _features(result: Any) -> str:
    kept = kept_anywhere(result) > 0
    if kept.empty:
        return "The formula has only an intercept."
    if not result.options.select:
        return "No terms were selected: the fit keeps all that the data can determine."
    if not kept.any():
        return "The evidence keeps no term: no feature helps to predict."
    dropped = "" if kept.all() else f", and drops {list_names(kept.index[~kept], 6)}"
    return f"The evidence keeps {kept.sum():,} of {count_of(len(kept), 'term')}{dropped}."


def _differing(result: Any, differences: pd.DataFrame | None) -> str:
    if differences is None or differences.empty:
        return ""
    terms = differences.loc[differences["pvalue_adjusted"] <= result.options.alpha, "term"].unique()
    if not len(terms):
        return " No single term can be shown to account for the difference between the models."
    slopes = [term for term in terms if term != "Intercept"]
    ways = ["in their level"] * (len(slopes) < len(terms))
    ways += [f"in the effect{'s' * (len(slopes) > 1)} of {list_names(slopes, 5)}"] * bool(slopes)
    return f" The models are shown to differ {', and '.join(ways)}."
