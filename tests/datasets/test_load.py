import pytest

from mmstats import datasets
from mmstats.errors import OptionError


@pytest.mark.parametrize(
    ("name", "shape", "response"),
    [
        ("german_credit", (1000, 21), "bad"),
        ("wine_white", (4898, 12), "quality"),
        ("slump", (103, 10), "slump_cm"),
    ],
)
def test_each_set_is_whole(name, shape, response):
    data = datasets.load(name)
    assert data.shape == shape
    assert data[response].dtype.kind in "if"
    assert not data.isna().any(axis=None)


def test_published_counts():
    assert datasets.load("german_credit")["bad"].sum() == 300
    assert datasets.load("wine_white").duplicated().sum() == 937


@pytest.mark.parametrize("name", ["iris", "../datasets/slump", None])
def test_other_names_are_refused_with_the_choices(name):
    with pytest.raises(OptionError, match="german_credit, slump, wine_white"):
        datasets.load(name)
