import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstats.engine import blocks as blocks_module
from mmstats.engine.blocks import make_blocks
from mmstats.engine.rows import MemoryRows


def moments(block):
    return block.sum(block.weight), block.moment(block.y), block.gram(block.weight)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(-1, 3)), min_size=1, max_size=12),
    st.sampled_from([1, 2]),
)
def test_a_pass_adds_up_each_unit_however_the_blocks_fall(groups, threads):
    sizes, units = map(np.array, zip(*groups, strict=True))
    units[0] = max(units[0], 0)
    rng, codes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x, y, weight = rng.normal(size=(len(codes), 3)), rng.normal(size=len(codes)), rng.random(len(codes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks_module, "_BLOCK_ENTRIES", 60)
        blocks = make_blocks(np.asfortranarray(x), y, groups=codes, freq_weights=weight)
    totals = MemoryRows(blocks, len(sizes), threads).total(moments, units)
    for unit in range(units.max() + 1):
        mine = units[codes] == unit
        assert totals[0][unit] == pytest.approx(weight[mine].sum())
        assert totals[1][unit] == pytest.approx(y[mine] @ x[mine])
        assert totals[2][unit] == pytest.approx((x[mine].T * weight[mine]) @ x[mine])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=12))
def test_a_block_holds_whole_groups_or_an_even_piece_of_one(sizes):
    codes = np.repeat(np.arange(len(sizes)), sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks_module, "_block_lines", lambda width: 20)
        blocks = make_blocks(
            np.ones((len(codes), 1), order="F"), np.arange(len(codes), dtype=float), groups=codes
        )
    np.testing.assert_array_equal(np.concatenate([block.y for block in blocks]), np.arange(len(codes)))
    np.testing.assert_array_equal(np.concatenate([block.unit_of_row() for block in blocks]), codes)
    assert max(len(block.y) for block in blocks) <= 30
    for group, size in enumerate(sizes):
        pieces = [np.count_nonzero(block.unit_of_row() == group) for block in blocks if group in block.units]
        assert len(pieces) == 1 if size <= 20 else min(pieces) >= 10
