import datetime

import numpy as np
import pandas as pd
import pytest

from mmstats.errors import DataError, OptionError
from tests.design.copies import reloaded
from tests.design.learning import learn


def test_a_row_out_for_every_row_in(frame):
    design, sample = learn("y ~ x + log(z) + a", frame, groups="g", gating="~ k")
    new = frame[:6].set_axis([0, 0, 1, 1, 2, 2]).astype({"k": float})
    for row, (name, value) in enumerate(
        [("x", np.nan), ("z", -1), ("g", None), ("k", np.nan), ("y", np.nan)]
    ):
        new.iloc[row, new.columns.get_loc(name)] = value
    encoded = design.encode(
        new.astype({"a": pd.CategoricalDtype(["top", "other", "low", "Mid"])}), response=True
    )
    assert encoded.index.equals(new.index)
    assert encoded.complete.tolist() == [False] * 4 + [True] * 2
    np.testing.assert_array_equal(encoded.x, sample.matrix()[:6] * encoded.complete[:, None])
    np.testing.assert_array_equal(encoded.gating[4:], sample.gating_matrix()[4:6])
    np.testing.assert_array_equal(encoded.y, new.y)
    pooled = design.encode(new, unseen="pooled")
    assert (pooled.complete[2], pooled.groups[2]) == (True, -1)


def test_unseen_groups_and_levels(frame):
    design, _ = learn("y ~ a", frame.rename(columns={"g": "region"}), groups="region")
    new = pd.DataFrame({"a": "low", "region": ["Nrth"] * 3 + ["north"]})
    with pytest.raises(DataError) as error:
        design.encode(new)
    assert str(error.value) == (
        "Column 'region' has the value 'Nrth' (3 rows), which the fit never saw. "
        "Correct it, or pass unseen='pooled'."
    )
    assert design.encode(new, unseen="pooled").groups.tolist() == [-1, -1, -1, 1]
    assert design.encode(new, unseen="nan").complete.tolist() == [False, False, False, True]
    assert design.encode(new[["a"]], with_groups=False).groups is None
    new = pd.DataFrame({"a": ["lo", "low"], "region": "north"})
    with pytest.raises(DataError, match=r"Column 'a' has the value 'lo' \(1 row\)"):
        design.encode(new)
    np.testing.assert_allclose(design.encode(new, unseen="pooled").x[0], [1, 1 / 3, 1 / 3])
    assert design.encode(new, unseen="nan").complete.tolist() == [False, True]


def test_offsets_are_read_again_or_required(frame):
    design, sample = learn("k ~ a + offset(2 * y)", frame, family="poisson", offset="x", exposure="z")
    np.testing.assert_allclose(sample.offset, frame.x + 2 * frame.y)
    np.testing.assert_allclose(design.encode(frame).offset, sample.offset + np.log(frame.z))
    np.testing.assert_allclose(design.encode(frame, exposure=1).offset, sample.offset)
    assert design.encode(frame.assign(z=0)).offset[0] == -np.inf
    with pytest.raises(DataError, match="'z', which the fit used as exposure"):
        design.encode(frame.drop(columns="z"))
    design, sample = learn("y ~ a", frame, offset=frame.x, groups=frame.g.tolist())
    assert design.roles == {"offset": "<array>"}
    for given, needed in (({}, "offset"), ({"offset": "x"}, "groups")):
        with pytest.raises(OptionError, match=f"Pass {needed}="):
            design.encode(frame, **given)
    np.testing.assert_array_equal(design.encode(frame, offset=frame.x, groups=frame.g).groups, sample.groups)


def test_bs_continues_in_a_straight_line(frame):
    design, _ = learn("y ~ bs(z, df=5)", frame)
    top = frame.z.max()
    x = design.encode({"z": [top - 1e-6, top, top + 1, top + 2]}).x
    np.testing.assert_allclose([x[2] - x[1], x[3] - x[2]], [(x[1] - x[0]) / 1e-6] * 2, atol=1e-4)


LABELS = {
    "ints": [10, 2, 2**60 + 1],
    "text": ["b", "a", "nan"],
    "bools": [True, False, True],
    "floats": [0.1, 2.0, -1e-9],
    "dates": [datetime.date(2024, month, 1) for month in (3, 1, 2)],
    "stamps": pd.date_range("2024", periods=3),
    "zoned": pd.date_range("2024-03-30", periods=3, tz="Europe/London"),
    "periods": pd.period_range("2024", periods=3, freq="M"),
    "durations": pd.to_timedelta([1, 2, 3], unit="D"),
    "tuples": [(1, "b"), (1, "a"), (0, "c")],
    "mixed": ["a", 1, "b"],
    "intervals": pd.cut([1, 5, 9], [-np.inf, 2, 6, np.inf]),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("groups", ["v", ["v", "b"]])
def test_labels_of_any_type_round_trip(frame, kind, groups):
    data = frame.assign(v=pd.Series(LABELS[kind]).iloc[frame.k % 3].array)
    design, sample = learn("y ~ C(v)", data, groups=groups, clusters="v")
    expected = data.v.tolist() if groups == "v" else list(zip(data.v, data.b, strict=True))
    assert design.group_labels[sample.groups].tolist() == expected
    loaded = reloaded(design)
    pd.testing.assert_index_equal(loaded.group_labels, design.group_labels)
    assert loaded.factor_levels == design.factor_levels
    np.testing.assert_array_equal(loaded.encode(data).groups, sample.groups)
    np.testing.assert_array_equal(loaded.encode(data).x, sample.matrix())


def test_groups_are_in_category_order(frame):
    data = frame.astype({"g": pd.CategoricalDtype(["west", "south", "north", "east"])})
    assert learn("y ~ x", data, groups="g")[0].group_labels.tolist() == ["south", "north", "east"]
    labels = learn("y ~ x", data, groups=["g", "b"])[0].group_labels
    assert (labels.names, labels[:3].tolist()) == (
        ["g", "b"],
        [("south", "u"), ("south", "v"), ("north", "u")],
    )


def test_expressions_see_the_categories_of_the_fit(frame):
    data = frame.astype({"a": pd.CategoricalDtype(["low", "Mid", "top"], ordered=True)})
    data["day"] = pd.date_range("2024", periods=120).date
    design, _ = learn("y ~ 0 + a.cat.codes + day.dt.month + I((day - day.min()).dt.days)", data)
    assert reloaded(design).encode({"a": ["top"], "day": pd.to_datetime(["2024-05-01"])}).x.tolist() == [
        [2, 5, 121]
    ]
