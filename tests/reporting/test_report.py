import base64
import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from markdown_it import MarkdownIt

import mmstats
from mmstats.errors import FileAccessError, OptionError, UnavailableError

pytestmark = pytest.mark.filterwarnings("ignore::mmstats.MMStatsWarning")

DATA = Path(__file__).parents[3] / "shared" / "data"
MARKUP = ["<script>alert(1)</script>", "a|b *c* {{ 7*7 }}", r"$\bad{$ & 5% _x"]


class Page(HTMLParser):
    """The tags, attributes, text and table rows of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text, self.rows, self.cell = set(), [], "", [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self.cell = tag in ("td", "th")
        if tag == "tr":
            self.rows.append([])
        if self.cell:
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.cell = False

    def handle_data(self, data):
        self.text += data
        if self.cell:
            self.rows[-1][-1] += data

    def row(self, first):
        return next(row for row in self.rows if row[0] == first)


@pytest.fixture
def read(tmp_path):
    def write_and_read(result, **options):
        text = mmstats.report(result, tmp_path / "report.md", **options).read_text(encoding="utf-8")
        return Page(MarkdownIt("commonmark").enable("table").render(text))

    return write_and_read


def make(slopes, names="abc", rows=300):
    rng = np.random.default_rng(1)
    code = np.repeat(np.arange(len(slopes)), rows)
    x, noise = rng.normal(size=(2, len(code)))
    y = rng.random(len(code)) < 1 / (1 + np.exp(0.3 - np.array(slopes)[code] * x))
    return pd.DataFrame({"y": y * 1, "x": x, "noise": noise, "g": np.array(list(names))[code]})


def headline(page):
    return page.text.split("Conclusion\n")[1].split("\n")[0]


@pytest.fixture(scope="module")
def differing():
    return mmstats.fit("y ~ x + noise", make([1.5, 1.5, -1.5], MARKUP), groups="g")


def test_the_page_is_whole_self_contained_and_keeps_names_as_text(differing, tmp_path):
    html = mmstats.report(differing, tmp_path / "r.html", title="<b>Q3</b>").read_text(encoding="utf-8")
    page = Page(html)
    assert re.findall("<h2>(.*?)</h2>", html) == [
        *("Conclusion", "Data", "Models", "Tests", "Features", "Validation"),
        *("Assumptions, warnings and versions", "Appendix: merge history"),
    ]
    assert headline(page).startswith("Segmenting pays")
    assert "differ in the effect of x." in page.text
    assert not page.tags & {"script", "b", "link", "iframe"}
    assert all(page.row(name)[2] == "300" for name in MARKUP)
    links = [value for name, value in page.attributes if name in ("src", "href")]
    assert all(link.startswith(("#", "data:image/svg+xml;base64,")) for link in links)
    pictures = [ElementTree.fromstring(base64.b64decode(link.split(",")[1])) for link in links if "," in link]
    assert len(pictures) == 8
    assert any(all(name in "".join(picture.itertext()) for name in MARKUP) for picture in pictures)


def test_markdown_and_latex_keep_names_as_text(differing, read, tmp_path):
    page = read(differing, validation=False)
    assert all(page.row(name)[2] == "300" for name in MARKUP)
    assert not page.tags & {"script", "em"}
    latex = mmstats.report(differing, tmp_path / "r.TEX", validation=False).read_text(encoding="utf-8")
    assert r"\$\textbackslash{}bad\{\$ \& 5\% \_x" in latex
    assert r"\bad" not in latex
    assert latex.startswith(r"\documentclass") and latex.endswith("\\end{document}\n")


def test_equal_groups_are_not_segmented_even_if_left_unmerged(read):
    frame = make([1, 1, 1])
    page = read(mmstats.fit("y ~ x", frame, groups="g"))
    assert headline(page).startswith("Do not segment")
    assert "80% power" in page.text
    unmerged = mmstats.fit("y ~ x", frame, groups="g", merge=False)
    assert headline(read(unmerged, validation=False)).startswith("Do not segment")


def test_a_given_validation_decides_unless_it_asks_another_question(differing, read):
    strict = mmstats.cross_validate(differing, cv=2, min_gain=0.9)
    assert headline(read(differing, validation=strict)).startswith("Do not segment: the gain is real")
    page = read(differing, validation=mmstats.cross_validate(differing, cv="groups"))
    assert headline(page).startswith("The tests support 2 models")
    with pytest.raises(OptionError, match="another fit"):
        read(mmstats.fit("y ~ x", make([1])), validation=strict)


def test_a_validation_must_be_of_the_same_rows_and_options(read, tmp_path):
    frame = make([1, -1], rows=100)
    result = mmstats.fit("y ~ x", frame, "g")
    given = {"validation": mmstats.cross_validate(result, cv=2), "stability": mmstats.stability(result, 2)}
    for why, other in [
        ("their rows", mmstats.fit("y ~ x", frame.iloc[1:], "g")),
        ("their rows", mmstats.fit("y ~ x", frame.assign(x=-frame.x), "g")),
        ("alpha", mmstats.fit("y ~ x", frame, "g", alpha=0.04)),
    ]:
        for name, found in given.items():
            with pytest.raises(OptionError, match=f"{name} is of another fit: they differ in {why}"):
                read(other, **{"validation": False, name: found})
    result.save(tmp_path / "model.json")
    for same in (
        mmstats.load(tmp_path / "model.json"),
        mmstats.fit("y ~ x", frame[::-1], "g", random_state=1),
    ):
        assert headline(read(same, **given)) == headline(read(result, **given))


def test_each_segments_missing_values(read):
    frame = make([1, 1, 1], rows=100).assign(unused=np.nan).set_axis([7] * 300)
    frame.iloc[[0, 1, 2, 100], 1] = np.nan
    frame.iloc[[2, 3], 2] = np.nan
    frame.iloc[299, 3] = None
    page = read(mmstats.fit("y ~ x + noise", frame, groups="g"), validation=False)
    events = str(frame["y"].iloc[4:100].sum())
    assert [page.row("a")[at] for at in (2, 3, 5, 6)] == ["96", events, "4", "x: 3; noise: 2"]
    assert page.row("b")[-2:] == ["1", "x: 1"]
    assert page.row("c")[-2:] == ["0", "none"]
    assert page.row("(none)")[-2:] == ["1", "g: 1"]


def test_the_printed_equations_reproduce_the_predictions(read):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(2000, 2, 600), "t": rng.uniform(1, 3, 600), "g": np.arange(600) % 2}
    )
    frame["z"] = rng.normal(0, 0.1, 600)
    frame["y"] = rng.poisson(frame["t"] * np.exp((frame["g"] - 0.5) * 0.5 * (frame["x"] - 2000)))
    result = mmstats.fit("y ~ x + offset(z)", frame, groups="g", family="poisson", exposure="t")
    page = read(result, validation=False)
    assert "Rate ratio" in page.row("Term")
    equations = dict(zip(result.labels, re.findall(r"log\(E\(y\)\) = (.*)", page.text), strict=True))
    for group, rows in frame.groupby("g"):
        eta = rows.eval(equations[result.assignment[group]].replace("×", "*").replace("−", "-"))
        assert np.exp(eta.to_numpy()) == pytest.approx(result.predict(rows).to_numpy(), rel=1e-3)


def test_odds_ratios_equal_statsmodels(read):
    frame = make([1])
    result = mmstats.fit("y ~ x", frame, select=False)
    page = read(result)
    peer = smf.glm("y ~ x", frame, family=sm.families.Binomial()).fit()
    _, _, ratio, interval, p = page.row("x")
    found = [float(text) for text in (ratio, *interval.split(" to "), p)]
    wanted = [*np.exp([peer.params["x"], *peer.conf_int().loc["x"]]), peer.pvalues["x"]]
    assert found == pytest.approx(wanted, rel=5e-3, abs=0)
    assert headline(page) == mmstats.cross_validate(result).verdict.sentences[0]


def test_a_loaded_result_says_what_is_left_out(differing, read, tmp_path):
    differing.save(tmp_path / "model.json")
    page = read(mmstats.load(tmp_path / "model.json"))
    assert headline(page) == "The tests support 2 models. Validate them before you segment."
    left_out = " ".join(re.findall("Left out.*", page.text))
    assert all(part in left_out for part in ("missing values", "single terms", "cross-validation"))
    assert page.row("Slopes") == read(differing, validation=False).row("Slopes")


def test_a_mixture_with_its_stability(read):
    rng = np.random.default_rng(0)
    x = rng.normal(size=160)
    y = np.where(np.arange(160) < 100, 3 + 2 * x, -3 - x) + rng.normal(0, 0.3, 160)
    result = mmstats.fit("y ~ x", {"x": x, "y": y}, components=2)
    page = read(result, validation=False, stability=mmstats.stability(result, 2))
    assert "The rows need 2 models" in page.text
    assert "2 subsamples" in page.text
    intercepts = [float(value.replace("−", "-")) for value in re.findall(r"E\(y\) = (\S+)", page.text)]
    assert intercepts == pytest.approx([3, -3], abs=0.15)


def test_a_validation_that_fails_is_reported(read):
    page = read(mmstats.fit("y ~ 1", {"y": [1, 2, 4.0]}))
    assert "Left out: cross-validation. It failed." in page.text


def test_refusals_leave_an_old_report_alone(differing, tmp_path, monkeypatch):
    path = tmp_path / "r.html"
    path.write_text("old")
    with pytest.raises(OptionError, match=r"end in \.html"):
        mmstats.report(differing, tmp_path / "r.pdf")
    with pytest.raises(FileAccessError, match="folder does not exist"):
        mmstats.report(differing, tmp_path / "no" / "r.html")
    with pytest.raises(OptionError, match="whole result"):
        mmstats.report(differing.models["M1"], path)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(UnavailableError, match="matplotlib"):
        mmstats.report(differing, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.skipif(not DATA.exists(), reason="the real data sets are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("lending_club", "Do not segment"),
        ("taiwan_credit", "Segmenting pays"),
        ("bank_marketing", "Segmenting pays"),
    ],
)
def test_the_advice_on_real_data(read, name, advice):
    spec = next(spec for spec in json.loads((DATA / "specs.json").read_text()) if spec["name"] == name)
    result = mmstats.fit(spec["formula"], pd.read_csv(DATA / spec["file"]), groups=spec["groups"])
    assert headline(read(result, validation=mmstats.cross_validate(result, cv=2))).startswith(advice)
