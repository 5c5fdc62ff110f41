"""The section on the data: each segment's size, events and missing values."""

from collections import Counter

import numpy as np
import pandas as pd

from mmstats.display.blocks import Paragraph
from mmstats.display.numbers import format_amount, format_count, format_number
from mmstats.encoding import Design, Sample
from mmstats.encoding.arguments import is_array
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.grouping import joint_labels
from mmstats.reporting.parts import Part, Section, table_of
from mmstats.results.loading import AnyResult
from mmstats.results.multilevel.result import MultilevelResult
from mmstats.results.parts import header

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
