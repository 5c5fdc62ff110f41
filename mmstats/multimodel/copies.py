"""Copies of small data under new labels, so that many tests or shuffles can share one pass."""

from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from mmstats.errors import LimitError, OptionError
from mmstats.glm.arrays import Floats, Ints
from mmstats.glm.rows import Block, MemoryRows, Rows

# The most numbers in one batch of copies.
COPY_CELLS = 2**19
MAX_PERMUTATION_ROWS = 1_000_000


def gather(rows: Rows, units: Ints) -> Block:
    """The units' rows as one block."""
    blocks = rows.collect(_itself, units)
    names = [
        f.name
        for f in fields(Block)
        if f.name not in ("units", "edges") and getattr(blocks[0], f.name) is not None
    ]
    unit = np.concatenate([block.unit_of_row() for block in blocks])
    whole = replace(blocks[0], **{name: np.concatenate([getattr(b, name) for b in blocks]) for name in names})
    present, sizes = np.unique(unit, return_counts=True)
    return whole.take(np.argsort(unit, kind="stable"), present, np.append(0, np.cumsum(sizes)))


def stack(block: Block, picks: list[Ints]) -> MemoryRows:
    """Rows in which group ``g`` is a copy of the block's rows ``picks[g]``."""
    edges = np.cumsum([0, *map(len, picks)])
    return MemoryRows([block.take(np.concatenate(picks), np.arange(len(picks)), edges)], len(picks))


def shuffles(
    block: Block, coefs: Floats, limit: int, rng: np.random.Generator
) -> Iterator[tuple[Rows, Floats]]:
    """Batches of shuffles of the rows between the block's units, with the size of each copied unit."""
    sizes = np.sort(block.sum(block.count)).round().astype(np.intp)
    single = _single_rows(block)
    # A fixed order of the rows and the units keeps the answer from depending on how the data were sorted.
    order = np.lexsort((single.y, (single.x @ coefs + single.offset).round(9)))
    done, batch = 0, 25
    while done < limit:
        batch = min(2 * batch, max(COPY_CELLS // single.x.size, 1), limit - done)
        picks = [
            pick for _ in range(batch) for pick in np.split(rng.permutation(order), np.cumsum(sizes)[:-1])
        ]
        yield stack(single, picks), np.tile(sizes.astype(float), batch)
        done += batch


def check_whole(rows: Rows) -> None:
    """Refuse rows that could not be written out one by one for shuffling."""
    if not all(rows.collect(_is_whole, rows.together)):
        raise OptionError("null='permutation' needs whole frequency weights and counts. Use null='robust'.")


def _is_whole(block: Block) -> bool:
    repeats = _outcome_counts(block)
    return np.allclose(repeats, repeats.round())


def _outcome_counts(block: Block) -> Floats:
    """How many events each row stands for, and then how many other rows."""
    events = block.count * block.y if block.trials is not None else block.count
    return np.append(events, block.count - events)


def _single_rows(block: Block) -> Block:
    """Frequency weights and trials written out as rows."""
    repeats = _outcome_counts(block)
    if repeats.sum() > MAX_PERMUTATION_ROWS:
        raise LimitError(
            f"null='permutation' takes at most {MAX_PERMUTATION_ROWS:,} rows. Use null='robust'."
        )
    picks = np.repeat(np.arange(len(repeats)), repeats.round().astype(np.intp))
    single = block.take(picks % len(block.y), block.units[:1], np.array([0, len(picks)]))
    y = single.y if block.trials is None else (picks < len(block.y)).astype(float)
    return replace(single, y=y, weight=single.weight / single.count, count=np.ones(len(picks)), trials=None)


def _itself(block: Block) -> Block:
    return block
