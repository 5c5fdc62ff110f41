"""What a summary says of a response that varies more than its family allows."""

from collections.abc import Mapping

import numpy as np

from mmstats.display.blocks import Element, Paragraph
from mmstats.display.numbers import format_number, list_names
from mmstats.results.model_record import ModelRecord
from mmstats.similarity import chi2_logsf


def overdispersion_blocks(records: Mapping[str, ModelRecord]) -> list[Element]:
    """What was done about overdispersion in these models of one fit, or what should be.

    A lone model's label is empty.
    """
    allowed, ignored = [], {}
    for label, record in records.items():
        if record.estimate is not None and record.estimate.cov_type == "overdispersed":
            allowed.append(label)
        elif ratio := _ignored_dispersion(record):
            ignored[label] = ratio
    if allowed:
        text = (
            f"The counts{_in_models(allowed)} vary more than this family allows, so the coefficients' "
            "standard errors and tests allow for overdispersion. The evidence does not, and keeps terms "
            "too readily: family='negative_binomial' may fit better."
        )
        return [Paragraph(text)]
    if ignored:
        text = (
            f"The response{_in_models(list(ignored))} varies {'up to ' * (len(ignored) > 1)}"
            f"{format_number(max(ignored.values()), 3)} times as much as this family allows, so "
            f"{'these' if '' in ignored else 'its'} standard errors are too small. Refit with "
            "cov_type='sandwich'."
        )
        return [Paragraph(text, strong=True)]
    return []


def _in_models(labels: list[str]) -> str:
    return f" in {list_names(labels, 6)}" if any(labels) else ""


def _ignored_dispersion(record: ModelRecord) -> float | None:
    context, fit = record.context, record.fit
    totals, family = context.totals, context.design.family
    counts = family.is_fixed_count or record.total(totals.count) > record.total(totals.rows)
    df_resid = record.total(totals.rows) - fit.edf.sum()
    if not counts or context.options.covariance(family.is_fixed_count) != "nonrobust" or df_resid < 1:
        return None
    clear = fit.pearson >= 1.2 * df_resid and chi2_logsf(fit.pearson, df_resid) <= np.log(0.01)
    return fit.pearson / df_resid if clear else None
