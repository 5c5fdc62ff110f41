"""One split that the caller chose, such as a later period."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mmstats.display.numbers import count_of
from mmstats.encoding import Design, Sample, as_frame
from mmstats.encoding.dropped import how_to_keep
from mmstats.encoding.frame_rows import FrameRows, kind_of, to_numbers
from mmstats.encoding.labels import Labels
from mmstats.encoding.learning import learn_table
from mmstats.encoding.matching import recoded
from mmstats.errors import DataError, OptionError
from mmstats.formula.names import no_such_column
from mmstats.validation.refit import plan_of
from mmstats.validation.splits import Scheme, Split, row_values, whole_column


def hold_out(design: Design, sample: Sample, holdout: Any) -> tuple[Design, Sample, Scheme, list[str]]:
    """``holdout`` marks rows of the data, or is a table of new ones. Those are put after the fit's own, so
    that their new levels and groups are treated as in any fold. The notes count those that are unusable."""
    if isinstance(holdout, dict) or hasattr(holdout, "columns"):
        total = len(sample.frame)
        design, sample = _extended(design, sample, as_frame(holdout, design.columns_read))
        marked = np.arange(len(sample.frame)) >= total
    else:
        marks = row_values(sample, holdout, "holdout")
        if kind_of(marks) not in ("bool", "integer", "number") or not marks.isin([0, 1]).all():
            raise OptionError("holdout must be a table of new rows, or True for each row to hold out.")
        marked = to_numbers(whole_column(sample, holdout, "holdout"), "holdout") == 1
    held = marked[sample.kept]
    if held.all() or not held.any():
        raise DataError(f"The holdout leaves no usable rows to {'fit' if held.any() else 'score'}.")
    description, notes = f"a holdout of {count_of(marked.sum(), 'row')}", []
    if lost := marked.sum() - held.sum():
        rows = FrameRows(sample.frame, design.types, dict(sample.arrays))
        counts = design.select(rows.where(marked)).counts
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.dropped.items())
        description += f", of which {lost:,} could not be scored"
        notes.append(
            f"{lost:,} of the holdout's {counts.total:,} rows could not be scored ({reasons}), and the "
            f"figures say nothing of them. {how_to_keep(replace(design, counts=counts))}"
        )
    return design, sample, Scheme([Split(np.flatnonzero(held))], description), notes


def _extended(design: Design, sample: Sample, new: pd.DataFrame) -> tuple[Design, Sample]:
    if sample.arrays:
        role = next(iter(sample.arrays)).strip("<>").split()[0]
        raise OptionError(f"{role} was an array, which says nothing of the holdout's rows. Make it a column.")
    plan = plan_of(design, sample)
    names = design.columns_read
    for name in names:
        if name not in new.columns:
            raise DataError(f"holdout: {no_such_column(name, new.columns)}")
    groups = design.grouping.columns if design.grouping else ()
    factors = [factor.expression.column for factor in design.factors.values() if factor.labels]
    labels = {*groups, *factors, design.outcome.parts[0].column if design.response_levels else None}
    for name in filter(labels.__contains__, names):
        new[name] = _spelt_alike(sample.frame[name], new[name], strict=name in groups)
    frame = pd.DataFrame({name: _joined(sample.frame[name], new[name]) for name in names})
    frame.index = sample.frame.index.append(new.index)
    joint_design, joint = learn_table(plan, FrameRows(frame, design.types))
    if joint_design.response_levels != design.response_levels:
        raise DataError(f"In the holdout, {design.response} must have the values {design.response_levels}.")
    if plan.kmeans is not None:
        # Report by the fit's own segments. Only a row with a new level has none, and keeps the joint one.
        own = design.encode(frame.iloc[joint.kept], unseen="nan").groups
        assert own is not None
        assert joint.groups is not None
        joint = replace(joint, groups=np.where(own >= 0, own, joint.groups))
    return joint_design, replace(joint, plan=sample.plan)


def _spelt_alike(old: pd.Series, new: pd.Series, strict: bool) -> pd.Series:
    """The new labels in the type of the old, without which "7" and 7 would be two groups."""
    known, labels = Labels.read(old, old.name).values.tolist(), Labels.read(new, new.name)
    alike = recoded(labels, known, f"holdout: column {new.name!r}", strict)
    if alike is labels and old.dtype == new.dtype:
        return new
    return pd.Series(np.fromiter([*alike.values, None], object)[alike.codes], new.index, dtype=object)


def _joined(old: pd.Series, new: pd.Series) -> pd.Series:
    """One column after the other. Declared categories keep their order, which decides the reference level."""
    if isinstance(old.dtype, pd.CategoricalDtype):
        old = old.cat.add_categories(
            [value for value in new.dropna().unique() if value not in old.cat.categories]
        )
        new = new.astype(object).astype(old.dtype)
    return pd.concat([old, new], ignore_index=True)
