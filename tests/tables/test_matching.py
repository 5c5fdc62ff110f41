import patsy
import pytest

from mmstats.tables.matching import matchable_from_layout, matchable_from_patsy, mismatch_reason
from tests.design.learning import learn

BOUNDED = "bs(z, df=5, lower_bound=-1, upper_bound=5.5)"


@pytest.mark.parametrize("with_rows", [True, False])
@pytest.mark.parametrize("term", ["standardize(x)", "I(center(x) * z)", "cr(z, df=4)", BOUNDED])
def test_patsys_transforms_match_only_if_they_learned_the_same(frame, term, with_rows):
    def theirs(rows):
        return matchable_from_patsy(patsy.dmatrix(term, rows).design_info, rows if with_rows else None)

    for first in (matchable_from_layout(learn(f"y ~ {term}", frame)[0].layout), theirs(frame)):
        assert mismatch_reason(first, theirs(frame), first.keys[-1]) is None
        assert "learned from different rows" in mismatch_reason(first, theirs(frame[:100]), first.keys[-1])
