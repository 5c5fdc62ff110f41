"""The section that comes first: what to do, and why, in plain sentences."""

from typing import cast

import numpy as np

from mmstats.display.blocks import Paragraph
from mmstats.display.numbers import count_of, list_names
from mmstats.records.mixture import MixtureRecord
from mmstats.records.multilevel import MultilevelRecord
from mmstats.records.record import SingleRecord
from mmstats.reporting.models import kept_anywhere
from mmstats.reporting.parts import Section
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.summary import mixture_verdict
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.results.multilevel.verdict import multilevel_verdict, remarks
from mmstats.results.parts import evidence_verdict
from mmstats.validation.result import CrossValidation
from mmstats.validation.stability_result import Stability

_MOST_GROUPS_NAMED = 12


def conclusion_section(
    result: AnyResult,
    validation: CrossValidation | None,
    stability: Stability | None,
    evaluation: Evaluation | None,
) -> Section:
    """Where validation has asked whether segmenting pays, it decides. Otherwise the tests do. An alarm comes
    before either."""
    held_out = (
        list(validation.verdict.sentences)
        if validation
        else ["No held-out rows have checked this." if evaluation is None else "It was not cross-validated."]
    )
    if isinstance(record := result.record, SingleRecord):
        headline, paragraphs = _features(result), [" ".join(held_out)]
        if validation:
            headline, paragraphs = held_out[0], [" ".join(held_out[1:]), _features(result)]
    else:
        decides = validation is not None and validation.verdict.segment is not None
        headline = held_out.pop(0) if decides else _advice_of_tests(record)
        if decides and validation and not validation.verdict.segment and record.n_slope_sets > 1:
            held_out.insert(0, "But separate slopes must also predict better to be worth keeping.")
        paragraphs = [
            _tests(cast("MultilevelRecord | MixtureRecord", result._tested)),
            " ".join(held_out),
            _features(result) + _differing(result),
        ]
    paragraphs += _unconfirmed(result, stability)
    if evaluation and evaluation.alarms:
        paragraphs = [*evaluation.alarms, f"Those aside: {headline[0].lower()}{headline[1:]}", *paragraphs]
        alarms = count_of(len(evaluation.alarms), "alarm")
        headline = f"The held-out rows raise {alarms}, which you should settle before you rely on this model."
    elif evaluation:
        paragraphs.append("The held-out rows raise no alarm.")
    if troubles := len(result.warnings):
        paragraphs.append(f"The fit gave {count_of(troubles, 'warning')}: see the assumptions and warnings.")
    return Section("Conclusion", [Paragraph(headline, strong=True), *map(Paragraph, paragraphs)])


def _unconfirmed(result: AnyResult, stability: Stability | None) -> list[str]:
    if stability is None or isinstance(result.record, SingleRecord):
        return []
    draws, found = stability.n_models_draws, len(result.record.models)
    if (share := (draws == found).mean()) >= 0.5:
        return []
    usual = int(draws.mode().iloc[0])
    return [
        f"The number of models is not confirmed: only {share:.0%} of the subsamples give {found:,}, and "
        f"the commonest is {usual:,}. They have fewer rows, and so tend to give fewer."
    ]


def _advice_of_tests(record: MultilevelRecord | MixtureRecord) -> str:
    test = record.deciding_test
    if isinstance(record, MultilevelRecord) and np.isnan(record.deciding_test.log_p_adjusted):
        return "Do not segment yet: there is too little data to compare the groups."
    several = len(record.models) > 1 or record.scoring.shifts is not None
    if not several or test is None or not test.rejects(record.options.alpha):
        return "Do not segment: the tests do not support several models."
    if record.n_slope_sets == 1 or (
        isinstance(record, MultilevelRecord)
        and record.roots
        and not record.roots[1].rejects(record.options.alpha)
    ):
        return "Do not segment: the tests support own intercepts, but not own slopes."
    return f"The tests support {len(record.models):,} models. Validate them before you segment."


def _tests(record: MultilevelRecord | MixtureRecord) -> str:
    if isinstance(record, MixtureRecord):
        return mixture_verdict(record)
    sentences = [multilevel_verdict(record), *remarks(record)]
    if len(record.models) > 1 and len(record.assignment) <= _MOST_GROUPS_NAMED:
        served = [
            f"{label} serves {record.describe(part, 4)}"
            for label, part in zip(record.scoring.labels, record.parts, strict=True)
        ]
        sentences.append("; ".join(served) + ".")
    return " ".join(sentences)


def _features(result: AnyResult) -> str:
    if kept_anywhere(result).empty:
        return "The formula has only an intercept."
    if not result.options.select:
        return "No terms were selected: the fit keeps all that the data can determine."
    return evidence_verdict(result.record)


def _differing(result: AnyResult) -> str:
    if not isinstance(result, MultilevelResult) or result.tests["pvalue"].isna().all():
        return ""
    terms = result.heterogeneity.query("status == 'varies'").index
    if terms.empty:
        return " No single term can be shown to account for the difference between the models." * (
            result.n_models > 1
        )
    slopes = [term for term in terms if term != "Intercept"]
    ways = ["in their intercepts"] * (len(slopes) < len(terms))
    ways += [f"in the effect{'s' * (len(slopes) > 1)} of {list_names(slopes, 5)}"] * bool(slopes)
    return f" The groups are shown to differ {', and '.join(ways)}."
