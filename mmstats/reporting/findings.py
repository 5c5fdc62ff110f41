"""The section that comes first: what to do, and why, in plain sentences.

The sections on the models and their features.

The section on the shapes of curves, bins and factors with many levels.

The section with the points or the rating table.
"""

import math
from contextlib import suppress
from functools import partial
from typing import cast

import numpy as np
import pandas as pd

from mmstats.analysis.validation.cross import CrossValidation
from mmstats.analysis.validation.stability import Stability
from mmstats.arrays import Bools
from mmstats.data.frames import ARRAY
from mmstats.deployment.evaluation import Evaluation
from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import count_of, format_amount, format_number, format_probability, list_names
from mmstats.errors import LimitError, UnavailableError
from mmstats.families import IDENTITY
from mmstats.inference.outcomes import UNTESTED
from mmstats.records.record import Record, SingleRecord
from mmstats.records.several import MixtureRecord, MultilevelRecord
from mmstats.reporting.page import (
    MOST_ROWS,
    Equation,
    Part,
    Picture,
    Section,
    cov_types,
    shortened,
    span,
    table_of,
)
from mmstats.results import AnyResult
from mmstats.results.adapter import ModelResult
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.summaries.mixture import mixture_verdict
from mmstats.summaries.parts import (
    COVARIANCES,
    combination_blocks,
    combined_columns,
    evidence_verdict,
    shaped_columns,
)
from mmstats.summaries.verdict import multilevel_verdict, remarks
from mmstats.tables.coefficients import relevance_table
from mmstats.terms.curve import Curve

_MOST_TABLES = 24
_DIGITS = 7


def models_of(result: AnyResult) -> dict[str, ModelResult]:
    """Each model by its label."""
    return {"The model": result} if isinstance(result, ModelResult) else result.models


def models_section(result: AnyResult, overview: list[Table]) -> Section:
    """``overview`` has the summary's tables of all the models together."""
    record, models = result.record, models_of(result)
    parts: list[Part] = [*overview]
    combined = combined_columns(result.record)
    if isinstance(result, MixtureResult):
        parts.append(
            Paragraph("A prediction averages the models' means, weighted by the probability of each.")
        )
        if len(models) > 1:
            parts.append(
                Picture(
                    "Solid blocks mean that membership is clear.", partial(result.plot, "responsibilities")
                )
            )
    parts.append(Paragraph(_how_to_read(result)))
    for number, (label, model) in enumerate(list(models.items())[:MOST_ROWS]):
        if model is not result:
            groups = model.record.groups
            whom = f"for {record.describe(groups, 60)}" if groups else "a component"
            parts.append(Paragraph(f"{label}, {whom}", strong=True))
        parts.append(equation(record, model.params))
        if number < _MOST_TABLES:
            parts.append(_coefficients(model, combined))
    if len(models) > _MOST_TABLES:
        cut = f", and equations after {MOST_ROWS}" * (len(models) > MOST_ROWS)
        parts.append(
            Paragraph(f"Tables stop after {_MOST_TABLES} models{cut}. tidy() has all {len(models):,}.")
        )
    if isinstance(result, MultilevelResult) and record.scoring.shifts is not None:
        parts.append(_own_intercepts(result))
    parts.append(Picture("The coefficients on a common scale.", partial(result.plot, "coefficients")))
    return Section("Models", parts)


def _own_intercepts(result: MultilevelResult) -> Table:
    columns = {
        "Group": result.record.group_names(range(len(result.assignment))),
        "Model": result.assignment.tolist(),
        "Intercept": [format_number(value, _DIGITS) for value in result.group_params.loc["Intercept"]],
    }
    note = "A group's own intercept replaces the first number in its model's equation."
    return table_of("Own intercepts", columns, "llr", [note])


def _how_to_read(result: AnyResult) -> str:
    record = result.record
    text = "A name such as x[T.a] is 1 where x is a, and else 0. " * bool(record.design.factor_levels)
    if curves := [term for term in record.design.terms.values() if isinstance(term, Curve)]:
        text += (
            "s(x)[5] is 1 where x is 5, and falls in a straight line to 0 at the next knot on either side. "
        )
        if any(curve.basis.spikes for curve in curves):
            text += "s(x)[= 7] is 1 where x is just 7, and the term's other columns are then 0. "
    if record.options.select or record.design.grouping:
        text += "The equations use the estimates, which are shrunken and predict. "
    errors = " or ".join(COVARIANCES[kind] for kind in cov_types(result.record))
    text += f"Intervals and p-values are those of the unpruned fit, with {errors} errors"
    if any(estimate.is_pooled for estimate in record.estimates):
        text = text.replace("the unpruned fit", "the unpruned, partially pooled fit")
        text += (
            ": the common effect of all the groups where the models share a term, and else the average "
            "of a model's groups"
        )
    elif isinstance(result, MultilevelResult) and record.options.merge:
        text += "; they take each model's groups as given, though the same data chose them"
    ratio = record.family.ratio_names.get(record.family.link)
    return f"{text}." + (
        f" Each {ratio.lower()} is for a rise of one unit, all else being equal; "
        "the intercept's is the baseline."
        if ratio
        else ""
    )


def equation(record: Record, params: pd.Series) -> Equation:
    """The whole linear predictor, offsets included."""
    design, link = record.design, record.family.link
    mean = f"P({design.event})" if design.event else f"E({design.response})"
    terms = [
        f"{'−' if value < 0 else '+'} {format_number(abs(value), _DIGITS)}"
        + f" × {name}" * (name != "Intercept")
        for name, value in params[params != 0].items()
    ]
    terms += [f"+ effect of {factor.name}" for factor in design.coded.values()]
    terms += [f"+ ({offset.name})" for offset in design.offsets]
    for role, form in (("offset", "+ {}"), ("exposure", "+ log({})")):
        if role in design.roles:
            terms.append(form.format(design.roles[role].replace(ARRAY, role)))
    first = terms[0].removeprefix("+ ").replace("− ", "−", 1) if terms else "0"
    return Equation(mean if link is IDENTITY else f"{link}({mean})", [first, *terms[1:]])


def format_ratio(log_ratio: float) -> str:
    """A ratio near 1 gets the digits that show how it differs.

    >>> format_ratio(math.log(2.5)), format_ratio(0.0000312), format_ratio(1000)
    ('2.5', '1.000031', 'Inf')
    """
    if not 1e-12 < abs(log_ratio) < 700:
        return format_number(math.inf if log_ratio >= 700 else math.exp(log_ratio))
    return format_number(math.exp(log_ratio), max(3, 2 - math.floor(math.log10(abs(log_ratio)))))


def _coefficients(model: ModelResult, combined: Bools) -> Table:
    alpha, ratio = model.options.alpha, model.record.family.ratio_names.get(model.record.family.link)
    table = model.tidy(alpha)
    log_p = model.inference.log_pvalues if model.record.model.estimate() else table["pvalue"].to_numpy()
    listed = ~shaped_columns(model.record)
    table, log_p, combined = table[listed], log_p[listed], combined[listed]
    kept = table["status"] == "kept"
    columns = {
        "Term": table["term"],
        "Estimate": table["estimate"].map(format_number).where(kept, table["status"]),
    }
    if ratio:
        columns[ratio] = table["estimate"].map(format_ratio).where(kept, "")
    if model.record.model.estimate() is None:
        return table_of("", {title: cells[kept] for title, cells in columns.items()}, "lr")
    write = format_ratio if ratio else format_number
    if not model.record.model.is_unpruned:
        known = table["unpruned"].where(table["std_error"].notna())
        columns["Unpruned ratio" if ratio else "Unpruned"] = known.map(write)
    ends = zip(table["conf_low"], table["conf_high"], strict=True)
    whose = "" if model.record.model.is_unpruned else "Its "
    columns[f"{whose}{100 - 100 * alpha:g}% interval"] = [span(low, high, write) for low, high in ends]
    columns["p-value"] = list(map(format_probability, log_p))
    for title in list(columns)[2 + bool(ratio) :]:
        columns[title] = np.where(combined, "", np.array(columns[title], dtype=object))
    return table_of("", columns, "lr")


def kept_anywhere(result: AnyResult) -> pd.Series:
    """For each term but the intercept, the number of models that keep it."""
    counts = sum(model.relevance["kept"].astype(int) for model in models_of(result).values())
    return pd.Series(counts).drop("Intercept", errors="ignore")


def features_section(result: AnyResult, whole_terms: list[Table]) -> Section:
    models, kept = list(models_of(result).values()), kept_anywhere(result)
    if kept.empty:
        return Section("Features", [Paragraph("The formula has only an intercept.")])
    status = models[0].relevance.loc[kept.index, "status"].mask(kept > 0, "kept")
    some = (kept > 0) & (kept < len(models))
    columns = {
        "Term": kept.index,
        "Status": status.mask(some, "kept in " + kept.map(partial(count_of, noun="model"))),
    }
    notes = []
    if isinstance(result, MultilevelResult):
        marks = result.heterogeneity["status"][kept.index]
        columns["Between groups"] = marks.where(marks != "dropped", "")
        notes.append('A term "varies" only if a test shows it.')
    align = "l" * len(columns) + "r"
    parts: list[Part] = []
    if result.options.select:
        factors = result.relevance.loc[kept.index, "log_bayes_factor"]
        columns["Log Bayes factor"] = [format_number(round(value, 2), 3) for value in factors]
        notes.append(
            "The log Bayes factor is the log evidence lost by dropping the term; below about 1 it is weak. "
            "Kept does not mean significant."
        )
        parts.append(Picture("The evidence for each term.", partial(result.plot, "relevance")))
    else:
        notes.append("select=False keeps every term that the data can determine.")
    with suppress(UnavailableError):
        vif = result.collinearity().vif
        largest = vif.groupby(
            pd.Series(result.record.per_column(result.record.term_names), result.design.columns)
        ).max()
        # The columns of one curve or factor inflate each other's variance by their coding alone.
        single = [term.name for term in result.design.spans if term.width == 1]
        if largest.index.isin(single).any():
            columns["Variance inflation"] = [
                format_number(largest[name], 3) if name in single and name in largest else ""
                for name in kept.index
            ]
            notes.append(
                "Variance inflation is for terms of one column; above about 5, the others hide much of "
                "its effect."
            )
    combined = combination_blocks(result.record) or [Paragraph("No features were combined.")]
    return Section("Features", [table_of("Terms", columns, align, notes), *combined, *whole_terms, *parts])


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
            _tests(cast("MultilevelRecord | MixtureRecord", result.record)),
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
    if isinstance(record, MultilevelRecord):
        test = record.deciding_test
        if np.isnan(test.log_p_adjusted):
            return "Do not segment yet: there is too little data to compare the groups."
    else:
        test = record.deciding_test.test if record.deciding_test else UNTESTED
    several = len(record.models) > 1 or record.scoring.shifts is not None
    if not several or not test.rejects(record.options.alpha):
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


_MOST_LEVELS = 20
_PANELS = 9
_TITLES = {"woe": "WoE", "iv": "IV"}


def effects_sections(result: AnyResult, whole_terms: list[Table]) -> list[Section]:
    """One section, or none if the formula has no such term. ``whole_terms`` is the summary's table of
    them."""
    relevance, names = relevance_table(result.record), [shape.name for shape in result.record.shapes]
    if not whole_terms or not names:
        return []
    effects, bins = result.effects(), result.bins
    kept = [name for name in names if relevance["kept"][name] and name in set(effects["term"])]
    parts: list[Part] = [
        *whole_terms,
        Paragraph(
            f"Effects are on the {result.record.family.link} scale, from each term's average. A curve is "
            "straight between its knots, and flat beyond them. Intervals take the bins as given."
        ),
    ]
    for start in range(0, len(kept), _PANELS):
        draw = partial(result.plot, "effects", terms=kept[start : start + _PANELS])
        parts.append(Picture("Each effect with its 95% band, over the distribution of the rows.", draw))
    for name in kept:
        own = bins[bins["term"] == name]
        parts.append(
            _bins(name, own)
            if len(own)
            else _points(name, effects[effects["term"] == name], name in result.record.term_names)
        )
    return [Section("Effects", parts)]


def _bins(name: str, table: pd.DataFrame) -> Table:
    columns = {"Bin": table["bin"].astype(str)}
    for title, values in table.drop(columns=["term", "bin"]).dropna(axis=1, how="all").items():
        write = format_amount if title in ("rows", "events", "exposure") else partial(format_number, digits=3)
        columns[_TITLES.get(title, title[0].upper() + title[1:].replace("_", " "))] = values.map(write)
    return table_of(name, columns, "lr")


def _points(name: str, table: pd.DataFrame, in_full: bool) -> Table:
    notes = []
    if not in_full:
        table = table[table["model"] == "M1"].drop(columns="model") if "model" in table else table
        notes.append(f"These are the {_MOST_LEVELS} largest of {len(table):,} levels. effects() has all.")
        table = table.nlargest(_MOST_LEVELS, "rows")
    columns = {"Model": table["model"]} if "model" in table else {}
    columns |= {
        "At": [format_number(value) if isinstance(value, float) else str(value) for value in table["value"]],
        "Rows": table["rows"].round().map(format_amount),
        "Effect": table["effect"].map(format_number),
        "95% band": list(map(span, table["conf_low"], table["conf_high"])),
    }
    return table_of(name, columns, "l" * (len(columns) - 3) + "r", notes)


_MOST_MODELS = 12


def deployment_sections(result: AnyResult) -> list[Section]:
    """One, or none if the model has no such table."""
    if (
        not result.design.factor_levels
        or result.record.scoring.gate is not None
        or len(result.record.models) > _MOST_MODELS
    ):
        return []
    with suppress(UnavailableError, LimitError):
        blocks = result.scorecard().summary().blocks
        return [Section("Points", [shortened(each) if isinstance(each, Table) else each for each in blocks])]
    if result.record.family.link.is_multiplicative:
        with suppress(UnavailableError, LimitError):
            return [_rating(result)]
    return []


def _rating(result: AnyResult) -> Section:
    whole, write = result.relativities(alpha=result.options.alpha), partial(format_number, digits=4)
    text = "A prediction is the base rate, times the relativity of each level, times any exposure. "
    text += "The intervals are those of the unpruned fit."
    tables = []
    for label, table in whole.groupby("model", sort=False) if "model" in whole else [("", whole)]:
        columns = {
            "Term": table["term"],
            "Level": [write(each) if isinstance(each, float) else str(each) for each in table["level"]],
        }
        columns |= {
            name.capitalize(): table[name].map(format_amount).replace("NA", "")
            for name in ("rows", "exposure", "events")
            if name in table
        }
        columns["Relativity"] = table["estimate"].map(write)
        ends = zip(table["is_base"], table["conf_low"], table["conf_high"], strict=True)
        columns[f"{100 - 100 * result.options.alpha:g}% interval"] = [
            "base" if is_base else span(low, high, write) for is_base, low, high in ends
        ]
        tables.append(table_of(label, columns, "llr"))
    return Section(
        "Rating table", [Paragraph(text + " The totals are of all the groups." * ("model" in whole)), *tables]
    )
