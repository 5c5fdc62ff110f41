import re

import pytest

import mmstats
from docs import make_reference
from docs.make_reference import PAGE, RETURNED, SECTIONS, find, render

NAMES = [name for names in SECTIONS.values() for name in names.split()]


def test_the_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run `make vignettes`."


def test_everything_public_is_listed():
    public = set(mmstats.__all__) - {"__version__", "datasets"} | {"datasets.load"}
    public |= {f"sklearn.{name}" for name in vars(mmstats.sklearn) if name.startswith("Multimodel")}
    assert sorted(NAMES) == sorted(public | set(RETURNED))


@pytest.mark.parametrize("name", [name for name in NAMES if name not in RETURNED])
def test_every_public_name_has_an_example(name):
    assert ">>> " in find(name).__doc__


def test_the_contents_link_to_headings():
    page = render()
    titles = re.findall(r"^### (.*)", page, re.MULTILINE)
    anchors = [title.lower().replace(".", "").replace(" ", "-") for title in titles]
    assert re.findall(r"\]\(#([\w-]+)\)", page) == anchors
    assert len(set(anchors)) == len(NAMES)


def test_a_public_member_without_a_docstring_is_refused(monkeypatch):
    monkeypatch.setattr(mmstats.Stability.summary, "__doc__", None)
    with pytest.raises(ValueError, match=r"Stability\.summary"):
        make_reference.render()
