"""What a fit keeps of its own rows, for its rating table and for evaluating new ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.encoding import Design, Sample
from mmstats.encoding.frame_rows import FrameRows
from mmstats.scoring.rows import weights_of
from mmstats.scoring.snapshot import Snapshot

# The snapshot of more rows than this is of a random sample of about so many.
MOST_ROWS = 200_000


@dataclass(frozen=True, eq=False)
class LevelTotals:
    """Of each level or bin of the factor with this ``name``. Events and exposure are None where they do not
    apply."""

    name: str
    rows: Floats
    events: Floats | None
    exposure: Floats | None

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                name: values
                for name in ("rows", "exposure", "events")
                if (values := getattr(self, name)) is not None
            }
        )


@dataclass(frozen=True, eq=False)
class Development:
    snapshot: Snapshot
    levels: tuple[LevelTotals, ...]


def thinned(size: int, total: int, seed: int = 0) -> Bools:
    """Which of some rows, of ``total`` in all, the snapshot is of."""
    return np.random.default_rng(seed).random(size) * total < MOST_ROWS


def level_totals(design: Design, sample: Sample) -> tuple[LevelTotals, ...]:
    """With sampling weights, ``rows`` counts lines, and the others are weighted."""
    rows, ones = FrameRows(sample.frame, design.types, chosen=sample.kept), np.ones(len(sample.y))
    (_, count, weight), size = weights_of(sample), sample.exposure
    if sample.offset is not None and design.family.link.is_multiplicative:
        size = np.exp(sample.offset) * (ones if size is None else size)
    values = (
        ones if "sampling_weights" in design.roles else count,
        weight * sample.y if design.family.counts_events else None,
        None if size is None and sample.var_weights is None else weight * (ones if size is None else size),
    )
    found = []
    for code, factor in (*design.layout.factors.items(), *design.coded.items()):
        if factor.levels:
            codes = sample.features.ready[code] if code in sample.features.ready else factor.codes(rows)
            totals: list[Any] = [
                None if each is None else np.bincount(codes, each, len(factor.levels)) for each in values
            ]
            found.append(LevelTotals(factor.expression.name, *totals))
    return tuple(found)


def joined_totals(parts: Sequence[tuple[LevelTotals, ...]]) -> tuple[LevelTotals, ...]:
    """Those of several partitions together."""

    def total(values: list[Any]) -> Any:
        return None if values[0] is None else np.sum(values, axis=0)

    return tuple(
        LevelTotals(
            own[0].name,
            *(total([getattr(each, name) for each in own]) for name in ("rows", "events", "exposure")),
        )
        for own in zip(*parts, strict=True)
    )
