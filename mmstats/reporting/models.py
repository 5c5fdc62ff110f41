"""The sections on the models and their features."""

import math
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd

from mmstats.arrays import Bools
from mmstats.display.blocks import Paragraph, Table
from mmstats.display.numbers import count_of, format_number, format_probability
from mmstats.encoding.arguments import ARRAY
from mmstats.errors import UnavailableError
from mmstats.families import IDENTITY
from mmstats.records.record import Record
from mmstats.reporting.parts import MOST_ROWS, Equation, Part, Picture, Section, cov_types, span, table_of
from mmstats.results.adapter.result import ModelResult
from mmstats.results.loading import AnyResult
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.results.parts import COVARIANCES, combination_blocks
from mmstats.results.whole_terms import combined_columns, shaped_columns

_MOST_TABLES = 24
_DIGITS = 7


def models_of(result: AnyResult) -> dict[str, ModelResult]:
    """Each model by its label."""
    return {"The model": result} if isinstance(result, ModelResult) else result.models


def models_section(result: AnyResult, overview: list[Table]) -> Section:
    """``overview`` has the summary's tables of all the models together."""
    record, models = result.record, models_of(result)
    parts: list[Part] = [*overview]
    combined = combined_columns(result._tested)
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
    if any(factor.curve for factor in record.design.factors.values()):
        text += (
            "s(x)[5] is 1 where x is 5, and falls in a straight line to 0 at the next knot on either side. "
        )
        text += "s(x)[= 7] is 1 where x is just 7, and the term's other columns are then 0. " * any(
            factor.curve and factor.curve.spikes for factor in record.design.factors.values()
        )
    if record.options.select or record.design.grouping:
        text += "The equations use the estimates, which are shrunken and predict. "
    errors = " or ".join(COVARIANCES[kind] for kind in cov_types(result.record))
    text += f"Intervals and p-values are those of the unpruned fit, with {errors} errors"
    if any(model.estimate and model.estimate.is_pooled for model in record.models):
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
    terms += [f"+ effect of {factor.expression.name}" for factor in design.coded.values()]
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
    log_p = model.inference.log_pvalues if model.record.model.estimate else table["pvalue"].to_numpy()
    listed = ~shaped_columns(model.record)
    table, log_p, combined = table[listed], log_p[listed], combined[listed]
    kept = table["status"] == "kept"
    columns = {
        "Term": table["term"],
        "Estimate": table["estimate"].map(format_number).where(kept, table["status"]),
    }
    if ratio:
        columns[ratio] = table["estimate"].map(format_ratio).where(kept, "")
    if model.record.model.estimate is None:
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
        single = [term.name for term in result.design.terms if term.width == 1]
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
