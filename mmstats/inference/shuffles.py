"""Shuffles of the rows between groups, for permutation tests."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmstats.arrays import Floats
from mmstats.engine.blocks import Block
from mmstats.engine.copies import COPY_CELLS, stack
from mmstats.engine.rows import Rows
from mmstats.errors import LimitError, OptionError

MAX_PERMUTATION_ROWS = 1_000_000


def shuffles(
    block: Block, coefs: Floats, limit: int, rng: np.random.Generator
) -> Iterator[tuple[Rows, Floats]]:
    """Batches of shuffles of the rows between the block's units, with the size of each copied unit."""
    sizes = np.sort(block.sum(block.count)).round().astype(np.intp)
    single = _single_rows(block)
    # A fixed order of the rows and the units keeps the answer from depending on how the data were sorted.
    order = np.lexsort((single.y, single.predictors(coefs).round(9)))
    done, batch = 0, 25
    while done < limit:
        batch = min(2 * batch, max(COPY_CELLS // (len(single.y) * single.width), 1), limit - done)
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
    return np.allclose(repeats, repeats.round()) and not block.sampled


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
    return replace(single, y=y, weight=single.precision, count=np.ones(len(picks)), trials=None)
