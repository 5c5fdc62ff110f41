"""The summary of one model."""

import numpy as np

from mmstats.display.blocks import Element, Fields, Paragraph, Table
from mmstats.display.numbers import (
    STAR_LEGEND,
    count_of,
    format_number,
    format_probability,
    list_names,
    stars,
)
from mmstats.display.summary import WIDTH, Summary
from mmstats.inference.wald import Wald
from mmstats.records.record import SingleRecord
from mmstats.summaries import troubles
from mmstats.summaries.parts import (
    COVARIANCES,
    combination_blocks,
    combined_columns,
    evidence_verdict,
    firth_note,
    header,
    overdispersion_blocks,
    shaped_columns,
    trouble_blocks,
    whole_term_blocks,
)

_REFITTED = {
    "same": "These rows also chose the terms, bins and segments, so "
    "selection flatters the p-values and intervals. For true ones, refit on other rows.",
    "other": "The terms, bins and segments are frozen from an earlier fit. "
    "The tests are true if that fit saw none of these rows.",
}


def summarise_model(
    record: SingleRecord,
    inference: Wald | None,
    aic: float,
    alpha: float | None,
) -> Summary:
    fit, null, extra = record.model.diagnostics, record.model.null(), []
    if record.groups is not None:
        rows = count_of(record.model.rows if record.totals.sampled else record.model.count, "row")
        extra.append(("This model", f"{rows} of {record.describe(record.groups)}"))
    blocks: list[Element] = [header(record, *extra)]
    if not record.model.is_unpruned:
        blocks.append(Paragraph(_verdict(record), strong=True))
    if record.design.refitted:
        blocks.append(Paragraph(_REFITTED[record.design.refitted], strong=True))
    blocks.append(_coefficients(record, inference, alpha))
    blocks += [*whole_term_blocks(record), *combination_blocks(record)]
    edf = format_number(record.model.edf + record.level_edf * (record.groups is None), 3)
    deviance = f"{format_number(fit.deviance, 6)} with {edf} effective coefficients"
    if null is not None:
        deviance += f"; null {format_number(null.deviance, 6)}"
    items = [("Deviance", deviance)]
    if record.family.has_dispersion:
        items.append(("Dispersion", format_number(fit.dispersion)))
    items += [("Log-likelihood", format_number(fit.llf, 6)), ("AIC", format_number(aic, 6))]
    if not np.isnan(fit.log_evidence):
        items.append(("Log evidence", format_number(fit.log_evidence, 6)))
    blocks += [
        Fields(items),
        *overdispersion_blocks(record, [""]),
        *trouble_blocks(troubles.of_model(record)),
    ]
    return Summary("Generalised linear model", blocks)


def _verdict(record: SingleRecord) -> str:
    if record.relevance.alike and not record.options.precision:
        return (
            "Too many terms matter for these rows to choose among them, so all are kept and shrunken alike."
        )
    verdict = evidence_verdict(record)
    if record.model.diagnostics.multiplicity_penalised and record.estimates:
        verdict += (
            " The rows are few for so many terms, so each also had to beat odds that allow for their number."
        )
    return verdict


def _coefficients(record: SingleRecord, inference: Wald | None, alpha: float | None) -> Table:
    params, status = record.scoring.coefs[0], record.per_column(record.relevance.status)
    estimates = [
        format_number(value) if state == "kept" else state
        for value, state in zip(params, status, strict=True)
    ]
    columns = [("", list(record.design.columns)), ("Estimate", estimates)]
    if inference is None:
        rows = [
            [record.design.columns[j], estimates[j]]
            for j in np.flatnonzero((status == "kept") & ~shaped_columns(record))
        ]
        return Table("Coefficients of the terms kept", ["", "Estimate"], rows, "lr", name="coefficients")
    letter = "z" if inference.estimate.df == np.inf else "t"
    log_p = inference.log_pvalues
    if not record.model.is_unpruned:
        columns.append(("Pooled" if inference.estimate.is_pooled else "Unpruned", _numbers(inference.params)))
    columns += [
        ("Std. Error", _numbers(inference.bse)),
        (f"{letter} value", [_statistic(t) for t in inference.tvalues]),
    ]
    if alpha is not None:
        ends = inference.conf_int(alpha).T
        columns += [
            (f"{100 * alpha / 2:g} %", _numbers(ends[0])),
            (f"{100 - 100 * alpha / 2:g} %", _numbers(ends[1])),
        ]
    columns += [(f"Pr(>|{letter}|)", list(map(format_probability, log_p))), ("", list(map(stars, log_p)))]
    if sum(max(map(len, [title, *cells])) + 2 for title, cells in columns) > WIDTH + 2:
        # Better to lose the one column that follows from the others than to cut the table in two.
        columns = [column for column in columns if column[0] != f"{letter} value"]
    align = "l" + "r" * (len(columns) - 2) + "l"
    notes = [STAR_LEGEND, f"Standard errors are {COVARIANCES[inference.estimate.cov_type]}."]
    if not record.model.is_unpruned:
        notes[1] = (
            f"Estimate is shrunken, and predicts. The {COVARIANCES[inference.estimate.cov_type]} standard "
            "errors and the tests are those of Unpruned. Kept does not mean significant: the evidence "
            "keeps about one useless column in three, strongly shrunken."
        )
    if inference.estimate.is_pooled:
        notes[1] = (
            "Estimate is shrunken, and predicts. The tests are those of Pooled: the common effect of all "
            "the groups where the models share a term, and else the partially pooled average of this "
            "model's groups."
        )
    if inference.estimate.is_firth:
        notes.append(firth_note(record))
    if profiled := [
        record.design.columns[profile.column]
        for profile in inference.profiles
        if not shaped_columns(record)[profile.column]
    ]:
        notes.append(
            f"The tests and intervals of {list_names(profiled, 6)} come from the profile likelihood."
        )
    if record.options.intercepts == "own" and record.options.merge and inference.estimate.is_pooled:
        notes.append(
            "The intercept, and so the deviance, is that of this model's average group: group_params has "
            "each one's own."
        )
    if record.groups is not None and record.options.merge and not inference.estimate.is_pooled:
        notes.append("The tests take this model's groups as given, though the same data chose them.")
    if record.options.signs:
        notes.append("signs constrains Estimate, but not the tests.")
    cells = np.array([cells for _, cells in columns], dtype=object).T
    cells[combined_columns(record), 2:] = ""
    rows = cells[~shaped_columns(record)].tolist()
    return Table("Coefficients", [title for title, _ in columns], rows, align, notes, name="coefficients")


def _numbers(values: np.ndarray) -> list[str]:
    return [format_number(value) for value in values]


def _statistic(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 1e6 else format_number(value)
