"""The section on the data: each segment's size, events and missing values.

The section on the tests, and the appendix on the merge history.

The section on validation.

The sections on new rows: those of a monitoring report, and that of a holdout.

The section on assumptions, warnings and versions.
"""

import platform
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import numpy as np
import pandas as pd

from mmstats._version import __version__
from mmstats.analysis.validation.cross import CrossValidation
from mmstats.analysis.validation.stability import Stability
from mmstats.data.frames import is_array
from mmstats.data.rows import FrameRows
from mmstats.deployment.evaluation import Evaluation, alarm_blocks
from mmstats.design.design import Design
from mmstats.design.groupings import joint_labels
from mmstats.design.sample import Sample
from mmstats.display.blocks import Fields, Paragraph, Table
from mmstats.display.numbers import (
    count_of,
    format_amount,
    format_count,
    format_df,
    format_number,
    format_probability,
    list_names,
)
from mmstats.reporting.page import Part, Picture, Section, cov_types, table_of
from mmstats.results import AnyResult
from mmstats.results.mixture import MixtureResult
from mmstats.results.several import MultilevelResult
from mmstats.summaries.parts import header

_MOST_COLUMNS_NAMED = 6


def data_section(result: AnyResult, sample: Sample | None) -> Section:
    record, design = result.record, result.design
    totals, grouped = record.totals, design.grouping is not None
    names = record.group_names(range(len(totals.count))) if grouped else ["All rows"]
    columns: dict[str, list[str]] = {"Segment": names}
    if isinstance(result, MultilevelResult):
        columns["Model"] = result.assignment.tolist()
    align = "l" * len(columns)
    columns["Rows used"] = list(map(format_count, totals.lines))
    if not np.array_equal(totals.count, totals.lines):
        columns["Effective size" if totals.sampled else "Standing for"] = list(
            map(format_count, totals.count)
        )
    if record.family.counts_events:
        columns["Effective events" if totals.sampled else "Events"] = list(map(format_count, totals.events))
    if np.isnan(totals.exposure).all():
        columns["Mean"] = [format_number(mean, 3) for mean in totals.mean]
    else:
        columns["Effective exposure" if totals.sampled else "Exposure"] = list(
            map(format_amount, totals.exposure)
        )
        amounts = totals.events if record.family.has_zeros else totals.mean * totals.count
        columns["Rate"] = [format_number(rate, 3) for rate in amounts / totals.exposure]
    notes = []
    if sample is not None:
        size = len(names)
        dropped, missing = _losses(design, sample, size)
        if dropped[-1] or missing[-1]:
            size += 1
            columns = {title: [*cells, ""] for title, cells in columns.items()}
            columns["Segment"][-1] = "(none)"
            notes.append("(none): rows with no segment, or of a segment that has no usable row.")
        columns["Rows dropped"] = list(map(format_count, dropped[:size]))
        columns["Missing values"] = list(map(_listed, missing[:size]))
        notes.append(
            "Missing values are counted in every column that the fit reads, so a row may have several."
        )
    align = align.ljust(len(columns) - (sample is not None), "r") + "l"
    title = f"Segments of {design.group_name}" if grouped else "Rows"
    parts: list[Part] = [header(record), table_of(title, columns, align, notes)]
    if sample is None:
        parts.append(Paragraph("Left out, for want of the training rows: each segment's missing values."))
    return Section("Data", parts)


def _losses(design: Design, sample: Sample, n_groups: int) -> tuple[np.ndarray, list[Counter[str]]]:
    """The rows dropped and the values missing: of each segment, and lastly of the rows that have none."""
    rows = FrameRows(sample.frame, columns=dict(sample.arrays))
    group = np.zeros(len(rows), dtype=np.intp)
    read = [*design.types, *design.role_columns.values()]
    if (grouping := design.grouping) is not None:
        read += grouping.columns
        group[:] = joint_labels(rows, grouping.columns).positions(grouping.values) if grouping.columns else -1
        assert sample.groups is not None
        group[sample.kept] = sample.groups
        group[group < 0] = n_groups
    dropped = np.bincount(np.delete(group, sample.kept), minlength=n_groups + 1)
    missing: list[Counter[str]] = [Counter() for _ in dropped]
    for name in dict.fromkeys(read):
        title = "groups" if is_array(name, "groups") else name
        for segment, count in pd.Series(group[rows.column(name).isna().to_numpy()]).value_counts().items():
            missing[segment][title] = count
    return dropped, missing


def _listed(missing: Counter[str]) -> str:
    named = [f"{name}: {count:,}" for name, count in missing.most_common(_MOST_COLUMNS_NAMED)]
    if rest := missing.total() - sum(count for _, count in missing.most_common(_MOST_COLUMNS_NAMED)):
        named.append(f"other columns: {rest:,}")
    return "; ".join(named) or "none"


_APPENDIX = "Appendix: merge history"


def multilevel_tests(
    result: MultilevelResult, tests: list[Table], differences: pd.DataFrame | str
) -> Section:
    """``tests`` are the summary's tables. ``differences`` is a table, or the reason why there is none."""
    parts: list[Part] = [*tests]
    if not tests:
        parts.append(Paragraph("There is only one group, so nothing was tested."))
    if isinstance(differences, str):
        parts.append(Paragraph(f"Left out: the tests of single terms. {differences}"))
    elif not differences.empty:
        parts.append(_differences(differences, result.options.alpha))
    if result.n_models > 2:
        parts.append(Picture("Darker pairs differ more clearly.", partial(result.plot, "heatmap")))
    return Section("Tests", parts)


def multilevel_appendix(result: MultilevelResult) -> Section:
    parts: list[Part] = [
        _history(result) if result.record.steps else Paragraph("No groups were merged or parted by a test.")
    ]
    parts.append(Picture("How the groups came to share models.", partial(result.plot, "tree")))
    parts.append(Picture("The observed s-score against chance.", partial(result.plot, "null")))
    return Section(_APPENDIX, parts)


def _differences(table: pd.DataFrame, alpha: float) -> Table:
    least = table.groupby("term", sort=False)["log_pvalue_adjusted"].min()
    clear = table[table["pvalue_adjusted"] <= alpha].sort_values("log_pvalue_adjusted", kind="stable")
    pairs = (
        (clear["first"] + " - " + clear["second"])
        .groupby(clear["term"])
        .agg(lambda names: list_names(names, 4))
    )
    columns = {
        "Term": least.rename({"Intercept": "Intercept (at the average row)"}).index,
        "Least adjusted p-value": least.map(format_probability),
        "Pairs that differ": pairs.reindex(least.index, fill_value="none"),
    }
    note = "The adjustment allows for every pair and term, and for any merging."
    return table_of("Terms in which the models differ", columns, "lrl", [note])


def _history(result: MultilevelResult) -> Table:
    steps = result.record.steps
    columns = {
        "Step": [str(number) for number in range(1, len(steps) + 1)],
        "Decision": [step.action + f" {step.tested}" * result.record.slopes_first for step in steps],
        "Groups": [" | ".join(result.record.describe(p, 5) for p in step.parts) for step in steps],
        "Statistic": [format_number(step.test.statistic) for step in steps],
        "df": [format_df(step.test.df) for step in steps],
        "Resid. df": [format_df(step.test.df_resid) for step in steps],
        "p-value": [format_probability(step.test.log_p) for step in steps],
        "Adjusted": [format_probability(step.test.log_p_adjusted).replace("NA", "") for step in steps],
    }
    note = "A merge unites models that cannot be told apart."
    if result.record.tree is not None:
        note = (
            (
                "The groups are first joined into a tree by s-score. From its root down, each set is tested, "
                f"and is split at the bar if its groups differ, or else kept whole. {note} To confirm two "
                "models is to test all their groups together."
            )
            + " This is done for the slopes, and then for the intercepts within each slope set."
            * result.record.slopes_first
        )
    return table_of("Merge history", columns, "lllr", [note])


def mixture_tests(tests: list[Table]) -> Section:
    return Section("Tests", tests or [Paragraph("There is only one component, so nothing was tested.")])


def mixture_appendix(result: MixtureResult) -> Section:
    parts: list[Part] = []
    if not (history := result.history).empty:
        columns = {
            "Step": history.index.map(str),
            "Decision": history["action"],
            "Models before": history["before"].map(format_count),
            "After": history["after"].map(format_count),
            "Statistic": _cells(history["statistic"], format_number),
            "Adjusted p-value": _cells(history["pvalue_adjusted"], partial(format_number, digits=3)).replace(
                "0", "< 1e-308"
            ),
        }
        note = "Components first empty, or merge by s-score. Tests then count up from one model."
        parts.append(table_of("History", columns, "llr", [note]))
    if not parts:
        parts.append(Paragraph("No components were merged."))
    parts.append(
        Picture("The search for the mixture: each line is a start.", partial(result.plot, "convergence"))
    )
    return Section(_APPENDIX, parts)


def _cells(values: pd.Series, write: Callable[[float], str]) -> pd.Series:
    return values.astype(float).map(write).replace("NA", "")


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


_LIBRARIES = ("numpy", "scipy", "pandas", "patsy", "statsmodels")


def caveats_section(result: AnyResult, alarms: int) -> Section:
    parts: list[Part] = [Fields(_assumptions(result))]
    parts += [Paragraph(f"Warning: {text}") for text in result.warnings] or [
        Paragraph("The fit itself gave no warnings." if alarms else "The fit gave no warnings.")
    ]
    parts += [
        Paragraph(f"Warning: the held-out rows raise {count_of(alarms, 'alarm')}. See the conclusion.")
    ] * bool(alarms)
    versions = [f"mmstats {__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in _LIBRARIES]
    parts.append(Fields([("Written with", ", ".join(versions)), ("Seed", str(result.options.random_state))]))
    return Section("Assumptions, warnings and versions", parts)


def _assumptions(result: AnyResult) -> list[tuple[str, str]]:
    design, family = result.design, result.record.family
    dependence = "Rows are independent. If several come from one subject, refit with clusters=."
    if "clusters" in design.roles:
        dependence = "Clusters are independent; the rows of one cluster need not be."
    variance = f"The standard errors trust the variance of the {family.title} family."
    if cov_types(result.record) != ["nonrobust"]:
        variance = "The standard errors do not rely on the family's variance."
    items = [
        ("Form", f"Within each model, the terms add up on the scale of the {family.link} link."),
        ("Independence", dependence),
        ("Variance", variance),
    ]
    if design.counts.dropped:
        items.append(
            ("Dropped rows", "Given the features, whether a row was dropped says nothing of its response.")
        )
    if isinstance(result, MultilevelResult):
        how = (
            "by a search, for which the tests of groups allow"
            if len(result.search)
            else "without looking at the response"
        )
        text = (
            f"The groups were chosen {how}. Groups that share a model were not "
            "shown to differ, which does not show that they are the same. A term that the formula lacks "
            "can make groups differ."
        )
        items.append(("Segments", text))
    if isinstance(result, MixtureResult):
        text = (
            "A missing curve, outliers or overdispersion also call for components, "
            "which need not be real segments."
        )
        items.append(("Components", text))
    return [*items, ("Scope", "Effects are associations, and hold for rows like those that were fitted.")]
