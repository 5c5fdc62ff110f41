"""The summary of a mixture."""

import numpy as np
import pandas as pd

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.document import Summary
from mmstats.display.numbers import (
    STAR_LEGEND,
    count_of,
    format_count,
    format_number,
    format_probability,
    list_names,
    stars,
)
from mmstats.mixture.adequacy import SizeTest
from mmstats.mixture.fit import MixtureFit
from mmstats.results import mixture_tables, troubles
from mmstats.results.comparisons import MOST_PAIRS_SHOWN
from mmstats.results.context import Context
from mmstats.results.summary_parts import combination_blocks, header, trouble_blocks

_MOST_MODELS_SHOWN = 12
# Starts whose objectives are this close have found the same mode.
_SAME_MODE = 0.05


def summarise_mixture(
    context: Context, fit: MixtureFit, tidy: pd.DataFrame, combinations: pd.DataFrame
) -> Summary:
    labels = tidy["model"].unique().tolist()
    blocks: list[Element] = [header(context), Paragraph(verdict(context, fit), strong=True)]
    blocks += [_models(context, fit, labels), _coefficients(context, tidy, labels)]
    blocks += combination_blocks(combinations)
    if len(labels) > 1 and fit.gating.width > 1:
        blocks.append(_gate(mixture_tables.gate(context, fit, labels)))
    if len(labels) > 1:
        blocks.append(_pairs(fit, labels))
    if fit.tests:
        blocks.append(_tests(context, fit))
    items = [
        ("Log-likelihood", format_number(fit.llf, 6)),
        ("Log evidence", format_number(fit.log_evidence, 6)),
        *_search(fit),
    ]
    blocks += [Fields(items), *trouble_blocks(troubles.of_mixture(context, fit))]
    return Summary("Mixture model", blocks)


def verdict(context: Context, fit: MixtureFit) -> str:
    """The conclusion, in a sentence or two."""
    size, alpha, test = len(fit.components), context.options.alpha, mixture_tables.deciding_test(fit)
    members = "rows" if fit.of_groups is None else count_of(fit.of_groups.shape[1], "group")
    beyond = next((test for test in fit.tests if test.size == size + 1), None)
    if test is None:
        if beyond is None or beyond.rejects(alpha):
            return "There is 1 model, and no more were kept."
        if np.isnan(beyond.statistic):
            return f"The {members} share 1 model: a second always emptied or collapsed."
        return f"There is no evidence of a mixture (p {_stated(beyond)}): the {members} share 1 model."
    if not test.rejects(alpha):
        return f"merge=False leaves {size:,} models, but fewer may well do (p {_stated(test)})."
    text = f"The {members} need {size:,} models: fewer are rejected (p {_stated(test)})"
    if beyond is None:
        return f"{text}. More were not tested."
    if beyond.rejects(alpha):
        return f"{text}. A further one emptied when its terms were selected."
    if np.isnan(beyond.statistic):
        return f"{text}, and a further one always emptied or collapsed."
    return f"{text}, and there is no evidence of more (p {_stated(beyond)})."


def _stated(test: SizeTest) -> str:
    return f"{'=' if test.replicates else '<='} {format_probability(test.log_p_adjusted)}"


def _null(test: SizeTest) -> str:
    if test.replicates:
        return f"bootstrap of {test.replicates:,}"
    return "no such fit" if np.isnan(test.statistic) else "bound"


def _models(context: Context, fit: MixtureFit, labels: list[str]) -> Table:
    columns = {
        "Model": labels,
        "Proportion": [f"{part.proportion:.3f}" for part in fit.components],
        "Rows": [format_count(round(part.rows)) for part in fit.components],
    }
    if context.family.has_dispersion:
        columns["Dispersion"] = [format_number(part.model.dispersion) for part in fit.components]
    align, notes = "l" + "r" * (len(columns) - 1), ["Rows are expected numbers."]
    if fit.of_groups is not None:
        likeliest, sure = fit.of_groups.argmax(axis=0), fit.of_groups.max(axis=0) >= 0.8
        names = np.array(context.group_names(np.arange(len(sure))), dtype=object) + np.where(sure, "", " (?)")
        columns[f"Likeliest for {context.design.group_name}"] = [
            list_names(names[likeliest == k], 20) for k in range(len(labels))
        ]
        align += "l"
        notes += ["(?) Less than 80% sure."] * (not sure.all())
    return Table.of_columns("Models", columns, align, notes)


def _coefficients(context: Context, tidy: pd.DataFrame, labels: list[str]) -> Table:
    shown, columns = labels[:_MOST_MODELS_SHOWN], [list(context.design.columns)]
    for label in shown:
        own = tidy[tidy["model"] == label]
        cells = own[["estimate", "std_error", "status"]].to_numpy()
        columns.append([format_number(value) if status == "kept" else status for value, _, status in cells])
        columns.append([f"({format_number(error, 3)})" * bool(np.isfinite(error)) for _, error, _ in cells])
    notes = ["Standard errors, in brackets, allow for the uncertain membership."]
    if context.options.select:
        notes[0] += " They are those of the unpruned fit, whereas the estimates are shrunken."
    notes[0] += ' For tests, see tidy() or models["M1"].summary().'
    if len(shown) < len(labels):
        notes.append(f"These are the largest {len(shown)} models; params has all {len(labels):,}.")
    titles = ["", *(title for label in shown for title in (label, ""))]
    return Table("Coefficients", titles, list(zip(*columns, strict=True)), "l" + "rl" * len(shown), notes)


def _gate(gate: pd.DataFrame) -> Table:
    rows = [
        [
            row.model,
            row.term,
            *map(format_number, (row.estimate, row.unpruned, row.std_error)),
            format_probability(row.log_pvalue),
            stars(row.log_pvalue),
        ]
        for row in gate.itertuples()
    ]
    titles = ["Model", "", "Estimate", "Unpruned", "Std. Error", "Pr(>|z|)", ""]
    return Table("Log odds of membership, against M1", titles, rows, "llrrrrl", stub=2)


def _pairs(fit: MixtureFit, labels: list[str]) -> Table:
    pairs = sorted(mixture_tables.pairs(fit), key=lambda pair: pair.outcome.statistic)
    rows = [
        [
            f"{labels[pair.first]} - {labels[pair.second]}",
            format_probability(-pair.outcome.statistic / 2),
            format_number(pair.outcome.statistic),
            format_count(pair.outcome.df),
        ]
        for pair in pairs[:MOST_PAIRS_SHOWN]
    ]
    notes = ["These rank the pairs, and are not tests: components are fitted to look different."]
    if len(rows) < len(pairs):
        notes.append(f"These are the {len(rows)} closest pairs; comparisons has all {len(pairs):,}.")
    return Table("Similarity of coefficients", ["", "s-score", "Statistic", "df"], rows, "lrrr", notes)


def _tests(context: Context, fit: MixtureFit) -> Table:
    rows = [
        [
            f"{test.size} against {test.size - 1}",
            format_number(test.statistic),
            _null(test),
            format_probability(test.log_p),
            format_probability(test.log_p_adjusted),
            stars(test.log_p_adjusted),
        ]
        for test in fit.tests[:MOST_PAIRS_SHOWN]
    ]
    notes = [STAR_LEGEND]
    if any(test.replicates for test in fit.tests):
        notes.append(
            "Bootstrap: a parametric bootstrap of the smaller mixture, which stops once the answer is plain. "
            "With n samples, p cannot be below 1/(n + 1)."
        )
    if "bound" in map(_null, fit.tests):
        notes.append("Bound: the true p-value is at most this, by the larger mixture's marginal likelihood.")
    notes.append(
        f"The tests trust the formula and the {context.family.name} family. A missing curve, outliers or "
        "overdispersion also call for more components, which need not be real segments."
    )
    titles = ["Models", "2 log LR", "Null", "p-value", "Adjusted", ""]
    return Table("Tests of the number of models", titles, rows, "lrlrrl", notes)


def _search(fit: MixtureFit) -> list[tuple[str, str]]:
    items = []
    if fit.starts:
        sizes = {start.components for start in fit.starts}
        began = min(sizes, key=lambda size: abs(size - len(fit.components)))
        values = np.array([start.objective for start in fit.starts if start.components == began])
        best = np.count_nonzero(values >= np.fmax.reduce(values) - _SAME_MODE)
        items.append(
            ("Starts", f"{len(values)} with {began:,} components, of which {best} reached the best fit")
        )
    removed = [f"{fit.emptied:,} emptied"] * bool(fit.emptied)
    if fit.merges:
        removed.append(f"{fit.merges[0].size - len(fit.components):,} merged away")
    return items + [("Components", ", ".join(removed))] * bool(removed)
