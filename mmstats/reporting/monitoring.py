"""The sections on new rows: those of a monitoring report, and that of a holdout."""

from dataclasses import replace
from functools import partial

from mmstats._version import __version__
from mmstats.display.blocks import Fields, Paragraph, Table
from mmstats.reporting.parts import Part, Picture, Section
from mmstats.results.deployment.evaluation import Evaluation
from mmstats.results.deployment.summary import alarm_blocks

_RULE = (
    "An alarm needs a change that is beyond chance, given the sizes of both the new rows and the "
    "development's, and large enough to matter: 10% in observed/expected or in discrimination, 0.02 in a "
    "stability index, or 1% of the rows missing or new. When nothing has changed, at most about one check in "
    "twenty raises any."
)


def monitoring_sections(found: Evaluation) -> list[Section]:
    summary, parts = found.summary(), _parts(found)
    return [
        Section("Conclusion", [*alarm_blocks(found), summary.blocks[0]]),
        *(Section(title, [_untitled(part, title) for part in own]) for title, own in parts.items()),
        Section("How to read this", [Paragraph(_RULE), Fields([("Written with", f"mmstats {__version__}")])]),
    ]


def holdout_sections(found: Evaluation | None) -> list[Section]:
    if found is None:
        return []
    return [
        Section(
            "Development and holdout",
            [
                alarm_blocks(found)[0],
                *(part for own in _parts(found).values() for part in own),
                Paragraph(_RULE),
            ],
        )
    ]


def _parts(found: Evaluation) -> dict[str, list[Part]]:
    summary = found.summary()
    parts: dict[str, list[Part]] = {
        "Performance": [*summary.named("performance", "segments")],
        "Trend": [*summary.named("trend")],
        "Score bands": [*summary.named("bands")],
        "Stability": [*summary.named("stability")],
    }
    for title, kind, caption in (
        ("Trend", "trend", "Each period beside the development."),
        ("Score bands", "bands", "The actual outcomes should follow the expected."),
        ("Stability", "stability", "A bar that passes its mark is more than chance usually gives."),
    ):
        parts[title] += [Picture(caption, partial(found.plot, kind))] * bool(parts[title])
    return {title: own for title, own in parts.items() if own}


def _untitled(part: Part, title: str) -> Part:
    return replace(part, title="") if isinstance(part, Table) and part.title == title else part
