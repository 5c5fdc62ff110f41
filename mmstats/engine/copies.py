"""Copies of small data under new labels, so that many shuffles can share one pass."""

import numpy as np

from mmstats.arrays import Ints
from mmstats.engine.blocks import Block
from mmstats.engine.rows import MemoryRows, Rows

# The most numbers in one batch of copies.
COPY_CELLS = 2**19


def gather(rows: Rows, units: Ints) -> Block:
    """The units' rows as one block."""
    return Block.join(rows.collect(_itself, units))


def stack(block: Block, picks: list[Ints]) -> MemoryRows:
    """Rows in which group ``g`` is a copy of the block's rows ``picks[g]``."""
    edges = np.cumsum([0, *map(len, picks)])
    return MemoryRows([block.take(np.concatenate(picks), np.arange(len(picks)), edges)], len(picks))


def _itself(block: Block) -> Block:
    return block
