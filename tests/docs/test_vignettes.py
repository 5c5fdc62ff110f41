import re

import pytest

from vignettes.build import FOLDER, PAGES, build, differences, stale, write

PAGE = """# A page

```python
import matplotlib.pyplot as plt

total = 1 + 2
open("left behind", "w").close()
```

Prose.

```python
print(total)
plt.plot([0, total])
```

![A line](line.png)

<!-- check
assert total < 10
-->
"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "page.md"
    path.write_text(PAGE)
    write(path, build(path))
    return path


def edit(page, old, new):
    page.write_text(page.read_text().replace(old, new))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_the_page_runs_and_is_current(path):
    assert stale(path, build(path)) == [], "Run `make vignettes`, and check that the prose still holds."


def test_links_resolve_and_every_figure_is_used():
    linked = {
        (path.parent / link).resolve()
        for path in PAGES
        for link in re.findall(r"\]\(([\w./-]+)[#)]", path.read_text(encoding="utf-8"))
    }
    assert [path for path in linked if not path.exists()] == []
    assert set((FOLDER / "figures").iterdir()) <= linked


def test_output_goes_below_its_block_and_nothing_else_is_written(page):
    assert page.read_text() == PAGE.replace("\n![A line]", "\n```text\n3\n```\n\n![A line]")
    assert build(page).text == page.read_text()
    assert stale(page, build(page)) == []
    assert sorted(path.name for path in page.parent.iterdir()) == ["line.png", "page.md"]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("print(total)", "print(total + 1)", "'3' is now '4'"),
        ("print(total)\n", "", "lines are now"),
        ("[0, total]", "[0, 2 * total]", "line.png, line 1"),
        ("(line.png)", "(other.png)", "other.png is missing"),
    ],
)
def test_a_changed_page_is_stale(page, old, new, complaint):
    edit(page, old, new)
    assert complaint in " ".join(stale(page, build(page)))


def test_a_false_claim_fails_at_its_line(page):
    edit(page, "total < 10", "total > 10")
    with pytest.raises(AssertionError) as caught:
        build(page)
    assert page.read_text().splitlines()[caught.traceback[-1].lineno] == "assert total > 10"


def test_a_figure_needs_a_link(page):
    edit(page, "![A line](line.png)", "")
    with pytest.raises(ValueError, match="draws 1 figures, and 0 image links"):
        build(page)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("p = 3.52e-19", "p = 3.53e-19", True),
        ("x  -0.000", "x   0.000", True),
        ("0.3", "0.2999", True),
        ("4,240,062", "4,240,063", True),
        ("p = 3.52e-19", "p = 3.52e-18", False),
        ("0.751", "0.753", False),
        ("0.25", "-0.25", False),
        ("3 models", "4 models", False),
        ("kept 1", "dropped 1", False),
        ("1 2", "1 2 3", False),
    ],
)
def test_only_last_digits_may_differ(old, new, same):
    assert (differences(old, new) == []) == same
