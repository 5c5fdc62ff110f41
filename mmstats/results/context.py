"""What all the models of one fit have in common."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.display.numbers import format_group
from mmstats.encoding import Design, Encoded, Sample
from mmstats.engine.basis import Basis
from mmstats.engine.moments import Moments, Totals
from mmstats.engine.problem import Problem
from mmstats.errors import UnavailableError
from mmstats.families import Family
from mmstats.options import Options


@dataclass(frozen=True)
class Context:
    """``family`` differs from the design's only by an estimated shape."""

    design: Design
    options: Options
    family: Family
    basis: Basis
    totals: Totals
    moments: Moments

    @classmethod
    def of(cls, design: Design, options: Options, problem: Problem) -> "Context":
        return cls(design, options, problem.family, problem.basis, problem.totals, problem.moments)

    def group_names(self, groups: "Ints | tuple[int, ...] | list[int]") -> list[str]:
        """Group values as text."""
        labels = self.design.group_labels
        assert labels is not None
        return list(map(format_group, labels[list(groups)]))


@dataclass(frozen=True)
class Training:
    """The rows of a fit: as blocks for passes, and, if they are in this process, as the user gave them."""

    problem: Problem
    sample: Sample | None


def needs_rows(what: str) -> UnavailableError:
    """The error for a question that only the training rows can answer."""
    return UnavailableError(
        f"{what} needs the training rows, and this result has none: it was loaded from a file, fitted on "
        "Dask, or had its data removed. Fit it again on a data frame."
    )


def total_offset(sample: Sample) -> Floats | None:
    """The offset plus the log of the exposure."""
    if sample.exposure is None:
        return sample.offset
    return np.log(sample.exposure) + (0 if sample.offset is None else sample.offset)


def encode_sample(sample: Sample, rows: Ints | None = None) -> Encoded:
    """The rows used, or those at some positions among them, in the form that new rows take."""
    chosen = slice(None) if rows is None else rows
    x, offset = sample.matrix(rows), total_offset(sample)
    vectors = {
        name: value[chosen]
        for name in ("groups", "y", "trials", "freq_weights", "var_weights")
        if (value := getattr(sample, name)) is not None
    }
    return Encoded(
        index=sample.index[chosen],
        x=x,
        complete=np.ones(len(x), dtype=bool),
        offset=np.zeros(len(x)) if offset is None else offset[chosen],
        gating=sample.gating_matrix(rows),
        **vectors,
    )
