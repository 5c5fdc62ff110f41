"""What a summary says of a response that varies more than its family allows."""

from collections.abc import Sequence

from scipy import special

from mmstats.display.blocks import Element, Paragraph
from mmstats.display.numbers import format_number, list_names
from mmstats.records.record import ModelRecord, Record


def overdispersion_blocks(record: Record, labels: Sequence[str]) -> list[Element]:
    """A note on the models of one fit whose standard errors ignore overdispersion, or cannot measure it.

    A lone model's label is empty.
    """
    family, models = record.design.family, dict(zip(labels, record.models, strict=True))
    plain = {
        label: model
        for label, model in models.items()
        if (family.is_fixed_count or model.count > model.rows)
        and not record.family.has_dispersion
        and model.estimate is not None
        and model.estimate.cov_type == "nonrobust"
    }
    blocks: list[Element] = []
    if not record.options.trusts_variance:
        # A pooled estimate takes the family's variance only where the tests do, and their note says so.
        plain = {
            label: model for label, model in plain.items() if model.estimate and not model.estimate.is_pooled
        }
    if saturated := [label for label, model in plain.items() if model.rows <= record.columns.rank]:
        blocks.append(
            Paragraph(
                f"No residual degrees of freedom are left{_in_models(saturated)}, so the standard errors "
                "can only trust the family's variance."
            )
        )
    if ignored := {label: ratio for label, model in plain.items() if (ratio := _clear_dispersion(model))}:
        text = (
            f"The response{_in_models(list(ignored))} varies {'up to ' * (len(ignored) > 1)}"
            f"{format_number(max(ignored.values()), 3)} times as much as this family allows, so "
            f"{'these' if '' in ignored else 'its'} standard errors are too small. Refit with "
            "cov_type='sandwich'."
        )
        blocks.append(Paragraph(text, strong=True))
    return blocks


def _in_models(labels: list[str]) -> str:
    return f" in {list_names(labels, 6)}" if any(labels) else ""


def _clear_dispersion(model: ModelRecord) -> float | None:
    """Pearson's dispersion if it is well above 1, and not by chance."""
    pearson, df_resid = model.measures.pearson, model.rows - model.measures.edf
    clear = df_resid >= 1 and pearson >= 1.2 * df_resid and special.chdtrc(df_resid, pearson) <= 0.01
    return pearson / df_resid if clear else None
