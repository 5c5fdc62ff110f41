"""The section on validation."""

from dataclasses import replace
from functools import partial

from mmstats.display.blocks import Paragraph
from mmstats.reporting.parts import Part, Picture, Section
from mmstats.results.loading import AnyResult
from mmstats.validation.result import CrossValidation
from mmstats.validation.stability_result import Stability


def validation_section(
    result: AnyResult, validation: CrossValidation | str, stability: Stability | None
) -> Section:
    """``validation`` is text if it was left out, and says why."""
    parts: list[Part]
    if isinstance(validation, str):
        parts = [Paragraph(f"Left out: cross-validation. {validation}")]
        parts.append(Picture("Training rows flatter a model.", partial(result.plot, "calibration")))
    else:
        ranking = "roc" if validation.family.has_trials else "lift"
        parts = [
            *replace(validation, evaluation=None).summary().blocks,
            Paragraph(
                "The whole procedure was repeated on each split's training rows, and scored on the others."
            ),
            Picture(
                "A method is better where its whole interval is above zero.",
                partial(validation.plot, "gains"),
            ),
            Picture("Calibrated predictions lie on the diagonal.", partial(validation.plot, "calibration")),
            Picture("A higher curve ranks the rows better.", partial(validation.plot, ranking)),
        ]
    parts.append(Picture("The binned means should stay near zero.", partial(result.plot, "residuals")))
    if stability is not None:
        parts += [
            Paragraph("Stability under resampling", strong=True),
            *stability.summary().blocks,
            Picture("Each subsample repeats the selection.", partial(stability.plot, "frequency")),
            Picture("Each subsample repeats the merging.", partial(stability.plot, "together")),
        ]
    return Section("Validation", parts)
