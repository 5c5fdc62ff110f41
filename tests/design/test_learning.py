import pickle
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import patsy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstats.data.frames import as_frame
from mmstats.design.groupings import KMeans
from mmstats.errors import DataError, MMStatsError, MMStatsWarning, OptionError
from mmstats.runtime.lazy import Lazy
from tests.design.copies import reloaded
from tests.design.learning import learn, learn_parts

FORMULA = "y ~ x + C(k) + I(k**2) + a*flag + I(b == 'u')"


def arrow(frame):
    pytest.importorskip("pyarrow")
    return frame.convert_dtypes(dtype_backend="pyarrow")


def polars(frame):
    pl = pytest.importorskip("polars")
    kinds = {"a": pl.Enum(["Mid", "low", "top"]), "b": pl.Categorical, "g": pl.Categorical}
    return pl.from_pandas(frame.convert_dtypes()).cast(kinds)


FORMS = {
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow": arrow,
    "polars": polars,
    "objects": lambda frame: frame.convert_dtypes().astype(object),
    "decimals": lambda frame: frame.assign(x=[None if np.isnan(x) else Decimal(x) for x in frame.x]),
    "categories": lambda frame: frame.astype({"a": pd.CategoricalDtype(["A", "Mid", "low", "top"])}),
    "dict": lambda frame: {name: column.to_numpy() for name, column in frame.items()},
    "records": lambda frame: frame.to_records(index=False),
    "int8": lambda frame: frame.astype({"k": "Int8"}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("holes", [False, True])
def test_every_form_gives_the_clean_answer(frame, form, holes):
    frame["k"] *= 30
    clean = frame
    if holes:
        clean, frame = frame[6:], frame.astype({"flag": object, "k": object})
        for row, name in enumerate(["y", "x", "k", "a", "flag", "g"]):
            frame.loc[row, name] = None
    expected = patsy.dmatrix(FORMULA[3:], clean)
    data = FORMS[form](frame)
    design, sample = learn(FORMULA, data, groups="g")
    assert list(design.columns) == expected.design_info.column_names
    np.testing.assert_allclose(sample.matrix(), expected)
    assert design.group_labels[sample.groups].tolist() == clean.g.tolist()
    np.testing.assert_allclose(design.encode(clean).x, expected)
    np.testing.assert_allclose(learn(FORMULA, clean)[0].encode(data).x[sample.kept], expected)


def test_frames_share_memory_and_other_things_are_refused(frame):
    copy_on_write = not pd.__version__.startswith("2.")
    assert np.shares_memory(as_frame(frame).x.to_numpy(), frame.x.to_numpy()) == copy_on_write
    for bad in (np.zeros((3, 2)), "data.csv", {"a": [1], "b": [1, 2]}):
        with pytest.raises(DataError, match="The data must be"):
            as_frame(bad)


def test_one_mask_with_counts_that_add_up(frame):
    data = frame.assign(y=frame.k, w=1.0, t=1.0, o=0.5, c=frame.g).set_axis([0, 1] * 60)
    changes = [("y", np.nan), ("x", np.nan), ("g", None), ("w", np.nan), ("o", np.nan), ("c", None), ("w", 0)]
    for row, (name, value) in enumerate([*changes, ("z", -1.0), ("t", 0.0)]):
        data.iloc[row, data.columns.get_loc(name)] = value
    data.iloc[8, 0], data.iloc[0, 1], data.iloc[1, 4] = 0, np.nan, "only here"
    right = "center(x) + bs(np.log(z), df=4) + a"
    roles = {"freq_weights": "w", "offset": "o", "exposure": "t", "clusters": "c"}
    design, sample = learn(f"y ~ {right}", data, family="poisson", groups="g", **roles)
    reasons = [*(f"missing {name}" for name in "yxgwoc"), "zero weight", "zero exposure"]
    assert design.counts.dropped == dict.fromkeys([*reasons, "undefined bs(np.log(z), df=4)"], 1)
    assert (design.counts.total, design.counts.used, design.roles) == (120, 111, roles)
    assert sample.kept.tolist() == list(range(9, 120))
    assert sample.index.equals(data.index[9:])
    np.testing.assert_allclose(sample.matrix(), patsy.dmatrix(right, data[9:]), atol=1e-12)
    np.testing.assert_array_equal(sample.clusters, pd.factorize(data.c[9:], sort=True)[0])


def test_missing_values_are_kept_only_where_the_formula_handles_them(frame):
    frame.loc[:9, "x"] = np.nan
    assert learn("y ~ I(x > 0)", frame)[0].counts.used == 110
    assert learn("y ~ I(z.fillna(0) * (x > 0))", frame)[0].counts.used == 110
    _, sample = learn("y ~ 0 + x.fillna(x.median())", frame)
    np.testing.assert_allclose(sample.matrix()[:, 0], frame.x.fillna(frame.x.median()))


@pytest.mark.parametrize("how", ["frequencies", "two columns", "proportion"])
def test_weighted_rows_encode_like_the_rows_expanded(frame, how):
    right = (
        "bs(x, df=6) + cr(z, df=3, constraints='center') + standardize(z) + poly(x, 2) + I(x > x.median())"
    )
    data = frame.assign(s=frame.flag * 1)
    formula, options = {
        "frequencies": ("y", {"freq_weights": "k"}),
        "two columns": ("cbind(s, k - s)", {}),
        "proportion": ("s / k", {"var_weights": "k", "family": "binomial"}),
    }[how]
    design, sample = learn(f"{formula} ~ {right}", data, groups=KMeans(3), **options)
    rows = np.repeat(np.arange(120), data.k)
    _, expanded = learn(f"y ~ {right}", data.iloc[rows], groups=KMeans(3))
    np.testing.assert_allclose(sample.matrix(rows), expanded.matrix(), atol=1e-10)
    np.testing.assert_array_equal(sample.groups[rows], expanded.groups)
    if how != "frequencies":
        for read in (sample, design.encode(data, response=True)):
            np.testing.assert_allclose([read.y, read.trials], [data.s / data.k, data.k])
            assert read.var_weights is None


@pytest.mark.parametrize(
    "values",
    [
        *([0, 1], [-1, 1], [1, 2], [False, True], ["no", "Yes"], ["bad", "Good"], ["<=50K", ">50K"]),
        *(["échec", "succès"], pd.Categorical(["ill", "well"], ["ill", "unused", "well"])),
        pd.Categorical(["z", "a"], ["z", "a"]),
    ],
)
def test_the_event_is_the_second_level(values):
    design, sample = learn("r ~ 1", {"r": pd.Series(values).iloc[[1, 0, 1]]}, var_weights=[1, 2, 3])
    assert (design.family.name, design.family_guessed) == ("binomial", True)
    assert (design.event, design.response_levels) == (f"r = {values[1]}", tuple(values))
    assert (sample.y.tolist(), sample.trials, sample.var_weights.tolist()) == ([1, 0, 1], None, [1, 2, 3])


def test_other_responses(frame):
    design, _ = learn("k ~ x", frame)
    assert (design.family.name, design.event, design.response_levels) == ("gaussian", None, None)
    np.testing.assert_array_equal(learn("flag ~ x", frame, family="gaussian")[1].y, frame.flag)
    design, sample = learn("dead + alive ~ 1", {"dead": [1, 0, 0], "alive": [3, 0, 2]})
    assert (design.event, design.counts.dropped, sample.y.tolist()) == ("dead", {"zero trials": 1}, [0.25, 0])


def spoilt(frame):
    return frame.z.astype(str).where(frame.index > 2, "n/a")


@pytest.mark.parametrize(
    ("formula", "changes", "options", "message"),
    [
        ("k ~ x", {}, {"family": "binomial"}, "no numbers of trials"),
        ("y ~ x", {}, {"family": "poisson"}, r"y is negative in \d+ rows, first at index 1\."),
        ("k - 1 ~ x", {}, {"family": "gamma"}, "zero or negative"),
        ("cbind(k, 2 - k) ~ x", {}, {}, "count 2 - k is negative"),
        ("a ~ x", {}, {}, "two different labels"),
        ("b ~ x", {}, {"family": "poisson"}, "numeric response"),
        ("y ~ x", {}, {"freq_weights": "x"}, "is negative"),
        ("y ~ x", {}, {"var_weights": "a"}, "must hold numbers"),
        ("y ~ x", {}, {"groups": "gg"}, "Did you mean 'g'"),
        ("y ~ x", {}, {"groups": ["g", "bb"]}, "Did you mean 'b'"),
        ("y ~ x", {}, {"offset": np.ones(3)}, "3 values but the data have 120 rows"),
        ("k ~ x", {}, {"family": "poisson", "exposure": np.arange(120)}, "exposure is zero but k is not"),
        ("y ~ x", {"x": np.inf}, {}, "'x' is infinite"),
        ("y ~ x", {"x": 1e200}, {}, "huge"),
        ("y ~ log(k - 1)", {}, {}, "infinite"),
        ("y ~ bs(log(k - 1), df=3)", {}, {}, "not finite"),
        ("y ~ log(center(x))", {}, {}, "undefined"),
        ("y ~ x", {"x": None}, {}, r"No rows are left to fit: missing x \(120 rows\)"),
        ("y ~ z", {"z": spoilt}, {}, "such as 'n/a', among numbers"),
        ("z ~ x", {"z": spoilt}, {}, "such as 'n/a', among numbers"),
        ("y ~ log(z)", {"z": spoilt}, {}, "such as 'n/a', among numbers"),
        ("y ~ k", {"k": [1, 2, "?"] * 40}, {}, "among numbers"),
        ("y ~ day", {"day": pd.date_range("2024", periods=120)}, {}, "dates or durations"),
        ("y ~ a", {"a": [[1]] * 120}, {}, "one plain value"),
    ],
)
def test_bad_data_are_explained(frame, formula, changes, options, message):
    with pytest.raises(DataError, match=message):
        learn(formula, frame.assign(**changes), **options)


def test_options_that_do_not_fit_the_family(frame):
    with pytest.raises(OptionError, match="family='poisson'"):
        learn("k ~ x", frame, exposure="z")
    with pytest.raises(OptionError, match="only the binomial"):
        learn("k + z ~ x", frame, family="poisson")


class Parts:
    def __init__(self, frames):
        self.frames, self.columns = frames, list(frames[0].columns)

    def open(self, columns):
        self.frames = [frame[list(columns)] for frame in self.frames]

    def later(self, call):
        return Lazy(call)

    def map(self, fn):
        fn = pickle.loads(pickle.dumps(fn))
        return [pickle.loads(pickle.dumps(fn(frame))) for frame in self.frames]


def test_partitions_learn_what_one_frame_does(frame):
    data = frame.sort_values(["a", "g"]).assign(c=lambda d: d.k * 7)
    data.iloc[:5, 1] = np.nan
    parts = [data[:0], data[:5], data[5:30].astype({"c": float}), data[30:31], data[31:]]
    formula = "flag ~ a*standardize(x) + bs(center(z), df=5) + C(k)"
    formula += " + te(cr(x, df=3), cr(z, df=3), constraints='center')"
    options = {"groups": ["g", "b"], "freq_weights": "k", "offset": "y", "clusters": "c", "gating": "z"}
    whole, sample = learn(formula, data, **options)
    for frames in (parts, [part.astype({"a": "category"}) for part in parts]):
        design = learn_parts(formula, Parts(frames), **options)
        assert (design.columns, design.counts, design.event) == (whole.columns, whole.counts, whole.event)
        assert design.group_labels.equals(whole.group_labels)
        samples = [design.sample(part) for part in frames]
        np.testing.assert_allclose(np.vstack([s.matrix() for s in samples]), sample.matrix(), atol=1e-10)
        for name in ("y", "groups", "offset", "freq_weights"):
            np.testing.assert_array_equal(
                np.hstack([getattr(s, name) for s in samples]), getattr(sample, name)
            )
        clusters = np.hstack([s.clusters for s in samples])
        np.testing.assert_array_equal(pd.factorize(clusters)[0], pd.factorize(sample.clusters)[0])
    with pytest.raises(OptionError, match="partition"):
        learn_parts("y ~ x", Parts(parts), offset=np.ones(120))


@pytest.mark.parametrize("rows", [300, 15_000])
def test_partitions_find_the_segments_of_one_frame(rows):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(rows, 3)).round(2), columns=["u", "v", "y"]).sort_values("u")
    data = data.assign(w=rng.integers(1, 4, rows), late=np.arange(rows) > 100)
    options = {"groups": KMeans(5), "freq_weights": "w"}
    whole, sample = learn("y ~ u + v + late", data, **options)
    design = learn_parts("y ~ u + v + late", Parts([data[:0], data[:1], data[1:90], data[90:]]), **options)
    np.testing.assert_allclose(design.grouping.segments.centres, whole.grouping.segments.centres, atol=1e-8)
    np.testing.assert_array_equal(design.sample(data).groups, sample.groups)


POOLS = [
    *[([0.5, 1.0, 2.0, 3.5, 7.0], "float64")] * 6,
    *[([0, 1, 2, 3], "int8")] * 3,
    ([0.0, 1.0, np.nan, -1.0, 1e300, np.inf], "float64"),
    ([0, 1, None], "Int64"),
    ([1.5, 2, None], object),
    ([True, False, None], "boolean"),
    ([True, False], bool),
    (["a", "b", None], "str"),
    (["a", "b", "c"], "category"),
    ([1, 2, None], "category"),
    (["a", 1, (2, 3), None], object),
    (["2024-01-01", "2024-06-01", None], "datetime64[s]"),
    ([1, 2], "timedelta64[s]"),
]
TERMS = [
    "u",
    "v",
    "u:v",
    "C(u)",
    "log(v)",
    "center(u)",
    "scale(v)",
    "bs(u, df=4)",
    "cr(v, df=3)",
    "poly(u, 2)",
]
TERMS += ["I(u^2)", "I(u > 1)", "C(v, Sum)", "C(u, Poly)", "offset(v)", "u.fillna(0)", "I(u - u.mean())", "."]


@st.composite
def small_frames(draw):
    rows = draw(st.integers(0, 9))
    pools = {name: draw(st.sampled_from(POOLS)) for name in "yuvw"}
    return pd.DataFrame(
        {
            name: pd.Series(
                draw(st.lists(st.sampled_from(values), min_size=rows, max_size=rows)), dtype=dtype
            )
            for name, (values, dtype) in pools.items()
        }
    )


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    small_frames(),
    small_frames(),
    st.sampled_from(["y", "y", "y + w", "log(y)"]),
    st.lists(st.sampled_from(TERMS), min_size=1, max_size=2),
    st.sampled_from([None, None, None, "binomial", "poisson", "gamma"]),
    st.sampled_from([None, "w", ["w", "v"], KMeans(2), KMeans(2, ["w"])]),
    st.sampled_from([None, "freq_weights", "var_weights", "offset", "exposure", "clusters", "gating"]),
)
def test_any_frame_gives_finite_arrays_or_our_error(data, new, left, terms, family, groups, role):
    before = data.copy()
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", MMStatsWarning)
        try:
            options = {role: "w"} if role else {}
            design, sample = learn(
                f"{left} ~ {'+'.join(terms)}", data, family=family, groups=groups, **options
            )
            matrix = sample.matrix()
            assert np.isfinite(matrix).all() and np.isfinite(sample.y).all()
            assert design.counts.used + sum(design.counts.dropped.values()) == len(data)
            design = reloaded(design)
            np.testing.assert_allclose(design.encode(data.iloc[sample.kept]).x, matrix)
            encoded = design.encode(new, unseen="nan", response=True)
            assert len(encoded.x) == len(new) and np.isfinite(encoded.x).all()
        except MMStatsError:
            pass
    pd.testing.assert_frame_equal(data, before)
