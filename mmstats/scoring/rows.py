"""Rows that a result can predict, beside the data that they came from."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats, Ints
from mmstats.caching import cached_property
from mmstats.encoding import Encoded, Sample
from mmstats.encoding.arguments import Arguments
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.mask import read_role
from mmstats.errors import DataError
from mmstats.scoring.model import ScoringModel


class Weights(NamedTuple):
    """Each line's frequency weight ``rows``; ``cases``, which is that × trials; and ``weight``, which is that
    × var_weights. One that rests on a missing value is 0."""

    rows: Floats
    cases: Floats
    weight: Floats


def weights_of(lines: Encoded | Sample) -> Weights:
    found = [np.ones(len(lines.index))]
    for each in (lines.freq_weights, lines.trials, lines.var_weights):
        found.append(found[-1] if each is None else found[-1] * np.nan_to_num(each))
    return Weights(*found[1:])


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """``whole`` is the caller's frame, of which the rows at the positions ``kept`` are ``encoded``."""

    whole: pd.DataFrame
    kept: Ints
    encoded: Encoded

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.whole if len(self.kept) == len(self.whole) else self.whole.iloc[self.kept]

    @classmethod
    def of(cls, model: ScoringModel, frame: pd.DataFrame, **given: Any) -> "ScoredRows":
        """All the rows, with any response and weights that they have. ``given`` is as for `Design.encode`."""
        design = model.design
        encoded = model.encode(frame, response=design.has_response(frame), **given)
        if encoded.y is None:
            # A line stands for as many rows whether or not their outcomes are known yet.
            rows = FrameRows(frame, design.types)
            named = {role: name for role, name in design.role_columns.items() if name in frame.columns}
            trials = read_role(rows, named, "var_weights") if design.outcome.proportion else None
            encoded = replace(encoded, trials=trials, freq_weights=read_role(rows, named, "freq_weights"))
        return cls(frame, np.arange(len(frame)), encoded)

    def predictable(self) -> "ScoredRows":
        if not (usable := self.encoded.complete & np.isfinite(self.encoded.offset)).any():
            raise DataError("No row can be predicted: there are none, or each lacks a feature.")
        return self.where(usable)

    def within(self, marked: Bools) -> "ScoredRows":
        """Those in the marked part of the whole frame, which becomes their whole."""
        found = self.where(marked[self.kept])
        return ScoredRows(self.whole[marked], (np.cumsum(marked) - 1)[found.kept], found.encoded)

    def where(self, marked: Bools) -> "ScoredRows":
        if marked.all():
            return self
        values = {each.name: getattr(self.encoded, each.name) for each in fields(Encoded)}
        taken = {name: value[marked] for name, value in values.items() if np.ndim(value)}
        return ScoredRows(self.whole, self.kept[marked], replace(self.encoded, **taken))

    def column(self, value: Any, argument: str) -> pd.Series:
        """A column, or an array with a value for each of the caller's rows, at these rows."""
        arguments = Arguments(self.whole.columns, self.whole)
        name = arguments.column(argument, value)
        return (
            (arguments.arrays[name] if name in arguments.arrays else self.whole[name])
            .iloc[self.kept]
            .reset_index(drop=True)
        )
