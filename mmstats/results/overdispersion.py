"""What a summary says of a response that varies more than its family allows."""

from collections.abc import Sequence

from mmstats.display.blocks import Element, Paragraph
from mmstats.display.numbers import format_number, list_names
from mmstats.inference.overdispersion import clear_dispersion
from mmstats.records.record import ModelRecord, Record


def overdispersion_blocks(record: Record, labels: Sequence[str]) -> list[Element]:
    """What was done about overdispersion in these models of one fit, or what should be.

    A lone model's label is empty.
    """
    allowed, ignored = [], {}
    for label, model in zip(labels, record.models, strict=True):
        if model.estimate is not None and model.estimate.cov_type == "overdispersed":
            allowed.append(label)
        elif ratio := _ignored_dispersion(record, model):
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


def _ignored_dispersion(record: Record, model: ModelRecord) -> float | None:
    fixed = record.design.family.is_fixed_count
    if not (fixed or model.count > model.rows) or record.options.covariance(fixed) != "nonrobust":
        return None
    return clear_dispersion(model.measures.pearson, model.rows - model.measures.edf)
