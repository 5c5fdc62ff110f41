"""A design as JSON values, and back. Each expression is checked against the allow-list, and none is run."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from mmstats.encoding.expressions import Expression
from mmstats.encoding.grouping import Grouping
from mmstats.encoding.layout import Layout
from mmstats.encoding.records import Reader, Writer, expect, reading
from mmstats.errors import ModelFileError
from mmstats.formula.transforms import STATISTICS, TRANSFORMS
from mmstats.formula.vocabulary import check_allowed


def dump(design: Any) -> dict[str, Any]:
    """The fields of a design."""
    return Writer(_without_functions).write(design, type(design))


def load(record: type, saved: Any, functions: Mapping[str, Any]) -> Any:
    """The design that ``dump`` was given."""
    with reading("The saved design"):
        design = Reader(partial(_with_functions, functions), {}).read(saved, record)
        _check_design(design)
    return design


def _without_functions(record: Any) -> Any:
    if not isinstance(record, Expression):
        return record
    # A file that could not be loaded is better refused now.
    check_allowed(record.code, record.name)
    return dataclasses.replace(record, functions=dict.fromkeys(record.functions))


def _with_functions(functions: Mapping[str, Any], record: Any) -> Any:
    if not isinstance(record, Expression):
        return record
    check_allowed(record.code, record.name)
    for name in record.functions:
        if name not in functions:
            raise ModelFileError(
                f"The formula uses your own function {name!r}, which is not stored in the file. "
                f"Pass it when loading: functions={{{name!r}: ...}}."
            )
    known = {*TRANSFORMS, *STATISTICS, *record.functions}
    expect(all(step.kind in known and step.state is not None for step in record.steps), "learned transforms")
    return dataclasses.replace(record, functions={name: functions[name] for name in record.functions})


def _check_design(design: Any) -> None:
    """The parts must fit together, or encoding would fail obscurely or leave columns unfilled."""
    grouping: Grouping | None = design.grouping
    for layout in design.layouts:
        _check_layout(layout)
    features = [item for layout in design.layouts for item in layout.expressions]
    for item in (*features, *design.offsets, *design.outcome.parts):
        expect(all(name in design.types for name in item.columns), f"the types of {item.name}")
        expect(item.column is None or item.columns == (item.column,), f"the column of {item.name}")
    expect(len(design.outcome.parts) in (1, 2) and len(design.outcome.levels or (0, 1)) == 2, "a response")
    if grouping is not None:
        expect(grouping.index.is_unique, "different groups")
        expect(grouping.segments is not None or len(grouping.columns) == len(grouping.names), "group columns")
    if grouping is not None and grouping.segments is not None:
        segments = grouping.segments
        used = np.arange(len(grouping.layout.columns) if grouping.layout else 0)[segments.columns]
        expect(segments.centres.shape == (len(grouping.values), len(used)), "a centre for each segment")
        expect(segments.mean.shape == segments.spread.shape == used.shape, "a scale for each column")


def _check_layout(layout: Layout) -> None:
    width = sum(math.prod(layout.widths(block)) for block in layout.blocks)
    edges = [0, *(term.stop for term in layout.terms)]
    expect(width == len(layout.columns) == edges[-1], "a name and a term for each column")
    expect([term.start for term in layout.terms] == edges[:-1], "terms in order")
    expect(all(0 <= at < len(layout.terms) for term in layout.terms for at in term.parents), "known parents")
    for block in layout.blocks:
        for code, contrast in zip(block.factors, block.contrasts, strict=True):
            levels = layout.factors[code].levels
            rows = None if contrast is None else len(contrast)
            expect(rows == (None if levels is None else len(set(levels))), "a contrast row for each level")
