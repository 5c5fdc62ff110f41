import re
import shutil
import subprocess
import unicodedata
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmstats.display.blocks import Fields, Paragraph, Table
from mmstats.display.summary import HTML, LATEX, MARKDOWN, TEXT, Summary
from mmstats.errors import OptionError

quick = settings(derandomize=True, deadline=None, max_examples=40)

AWKWARD = [
    "<b>bold</b>",
    "[x](page.html)",
    "![x](a.png)",
    "[x]: page.html",
    "a|b\\|c\\",
    "*a* **b** _c_ `d` ~~e~~",
    "* item",
    "- item",
    "1. item",
    "# heading #",
    "> 65",
    "---",
    "***",
    "R&D &amp; 50% of $5 or $6",
    "x^2_{i} ~ \\textbf{y}",
    "[18, 25)",
    "χ² ≥ α",
]


def columns(line):
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in line)


def everywhere(name):
    """A summary with `name` in each place that takes text."""
    table = Table(name, [name, name], [[name, name]], "lr", notes=[name])
    return Summary(name, [Fields([(name, name)]), Paragraph(name), Paragraph(name, strong=True), table])


def twenty_models():
    header = ["term", *(cell for k in range(20) for cell in (f"model {k}", ""))]
    rows = [
        [term, *(cell for k in range(20) for cell in (f"-{k}.125", "***"))] for term in ("age", "q" * 120)
    ]
    return Table("Coefficients", header, rows, "l" + "rl" * 20)


def many_groups():
    names = ", ".join(f"district_{k}" for k in range(160))
    return Table("Groups", ["model", "groups", "rows"], [["A", names, "12,345"]], "llr")


def texts_and_tags(fragment):
    root = ElementTree.fromstring(f"<root>{fragment}</root>")
    return [piece.strip() for piece in root.itertext() if piece.strip()], {node.tag for node in root.iter()}


def test_text_layout():
    table = Table(
        "Tests", ["pair", "p", ""], [["年齢", "0.001", "**"], ["e\u0301", "1", ""]], "lrl", ["A note."]
    )
    summary = Summary(
        "Title", [Fields([("Family", "binomial"), ("Rows", "10")]), Paragraph("Verdict."), table]
    )
    assert str(summary).split("\n") == [
        *("Title", "", "Family: binomial", "Rows:   10", "", "Verdict.", "", "Tests:"),
        "pair      p",
        "年齢  0.001  **",
        "e\u0301         1",
        *("---", "A note."),
    ]
    assert repr(summary) == summary.as_text()
    assert summary._repr_html_() == summary.as_html()
    assert summary.tables == [table]


def test_a_long_cell_wraps_inside_its_column():
    lines = TEXT.block(many_groups()).splitlines()[2:]
    assert 90 < max(map(len, lines)) <= 100
    assert re.findall(r"district_(\d+)", " ".join(lines)) == [str(k) for k in range(160)]
    assert lines[0].endswith("12,345")
    assert all(line[7:].startswith("district") for line in lines)


def test_a_wide_table_is_cut_into_panels_that_repeat_the_stub():
    shown = TEXT.block(twenty_models())
    panels = shown.split("\n\n")
    assert len(panels) > 1
    assert max(map(len, shown.splitlines())) <= 100
    assert re.findall(r"model (\d+)", shown) == [str(k) for k in range(20)]
    for panel in panels:
        assert "\nage " in panel
        assert panel.count("q") == 120
        assert panel.count("***") == 2 * panel.count("model")


def test_ordinary_names_stay_whole_in_panels():
    term, model = "credit_history[T.critical_or_other_credits]", "unknown_or_no_account"
    shown = TEXT.block(Table("", ["", *[model] * 9], [[term, *"1" * 9]], "l" + "r" * 9))
    assert shown.count(model) == 9
    assert shown.count(term) == len(shown.split("\n\n")) > 1


def test_a_wide_stub_is_narrowed_so_that_it_can_be_repeated():
    table = Table(
        "", ["", "", *["estimate"] * 12], [["x" * 70, "y" * 70, *"1" * 12]], "ll" + "r" * 12, stub=2
    )
    for panel in TEXT.block(table).split("\n\n"):
        assert panel.count("x") == panel.count("y") == 70


@quick
@given(
    st.lists(st.tuples(st.text("ab 年\n\x1b", max_size=6), st.integers(0, 40)), min_size=1, max_size=25),
    st.sampled_from(["l", "r", "lr"]),
    st.integers(0, 25),
)
def test_text_never_passes_100_columns_and_loses_nothing(pieces, align, stub):
    cells = [piece * times for piece, times in pieces]
    table = Table(cells[0], cells[::-1], [cells], (align * 25)[: len(cells)], cells, min(stub, len(cells)))
    blocks = [table, Fields(list(zip(cells, cells[::-1], strict=True))), Paragraph(" ".join(cells))]
    shown = Summary(cells[-1], blocks).as_text()
    assert max(map(columns, shown.split("\n"))) <= 100
    once = TEXT.block(Table("", cells[::-1], [cells], table.align, stub=0))
    assert once.count("年") == 2 * "".join(cells).count("年")


@pytest.mark.parametrize("form", ["as_text", "as_html", "as_latex", "as_markdown"])
def test_control_characters_never_reach_the_output(form):
    shown = getattr(everywhere("a\r\n\nb\x1b[2J\x9b\u202e\ud800"), form)()
    assert shown.replace("\n", "").isprintable()
    assert shown.count("a b") == 11


@pytest.mark.parametrize("name", AWKWARD)
def test_html_shows_names_as_text(name):
    assert texts_and_tags(everywhere(name).as_html())[0] == [name] * 11


def check_markdown(name):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    texts, tags = texts_and_tags(parser.render(everywhere(name).as_markdown()))
    assert texts == [name, name + ":", *[name] * 9]
    assert tags == {"root", "h3", "ul", "li", "p", "strong", "table", "thead", "tbody", "tr", "th", "td"}


@pytest.mark.parametrize("name", AWKWARD)
def test_markdown_shows_names_as_text(name):
    check_markdown(name)


@quick
@given(st.text("a1 *_`~[]()<>|\\#-+.!&;:=", min_size=1, max_size=10).map(str.strip).filter(bool))
def test_markdown_shows_any_punctuation_as_text(name):
    check_markdown(name)


@pytest.mark.parametrize(
    "name", ["credit_amount", "C(job)[T.skilled]", "y ~ a * b", "p < 0.05", "R&D", "größe"]
)
def test_markdown_leaves_ordinary_names_alone(name):
    assert MARKDOWN.block(Paragraph(name)) == name


def test_markdown_disarms_bare_addresses():
    assert MARKDOWN.block(Paragraph("x://a www.b")) == r"x\://a www\.b"


def test_alignment_reaches_each_format():
    table = Table("", ["a", "b"], [["x", "1"]], "lr")
    assert "| :-- | --: |" in MARKDOWN.block(table)
    assert "{@{}lr@{}}" in LATEX.block(table)
    assert re.findall(r"text-align:(\w+)", HTML.block(table)) == ["left", "right"] * 2


def test_latex_escapes():
    rows = [["[18, 25)", "a_b & 5%"], ["*", "<|> a--b"], ["\\x{}", "$#~^"]]
    lines = LATEX.block(Table("", ["", ""], rows, "ll")).splitlines()
    assert lines[6:9] == [
        r"{}[18, 25) & a\_b \& 5\% \\",
        r"{}* & \textless{}\textbar{}\textgreater{} a-{}-b \\",
        r"\textbackslash{}x\{\} & \$\#\textasciitilde{}\textasciicircum{} \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(tmp_path):
    summaries = [*map(everywhere, AWKWARD), Summary("Large", [twenty_models(), many_groups()])]
    body = "\n".join(summary.as_latex() for summary in summaries)
    preamble = r"\documentclass{article}\usepackage{booktabs,longtable}\begin{document}"
    (tmp_path / "page.tex").write_text(f"{preamble}\n{body}\\end{{document}}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "-draftmode", "page.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], [], ""), "no columns"),
        ((["a"], [], "c"), "l or r"),
        ((["a"], [["1", "2"]], "l"), "has 2 cells"),
        ((["a"], [], "l", (), 2), "stub=2"),
    ],
)
def test_a_malformed_table_is_refused(arguments, message):
    with pytest.raises(OptionError, match=message):
        Table("T", *arguments)


def test_a_later_panel_leaves_out_the_rows_that_are_blank_in_it():
    header, full = ["", "first", "second"], ["age", "1" * 60, "2" * 60]
    text = Summary("", [Table("", header, [full, ["curve", "3", ""]], "lrr")]).as_text()
    assert (text.count("age"), text.count("curve")) == (2, 1)
    text = Summary("", [Table("", header, [["region", "3", ""], ["", *full[1:]]], "lrr")]).as_text()
    assert text.count("region") == 2
