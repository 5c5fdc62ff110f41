"""Run the code of the vignettes, the manual and the README, and rewrite their output and figures in place.

    python -m vignettes.build [PAGE ...]

A page's ``python`` blocks run in order, in one namespace and a temporary folder. What a block prints,
mmstats' warnings included, goes in a ``text`` block below it. Its figures go to the image links that
follow, one link a figure. A comment that opens with ``<!-- check`` runs too, unseen: it asserts what the
prose claims.
"""

import argparse
import contextlib
import io
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from mmstats import MMStatsWarning

FOLDER = Path(__file__).resolve().parent
_MANUAL = "fitting segments features comparing mixtures validation presenting deployment"
PAGES = [
    *sorted(FOLDER.glob("[0-9]*.md")),
    *(FOLDER.parent / "docs" / f"{name}.md" for name in _MANUAL.split()),
    FOLDER.parent / "README.md",
]

_STEP = re.compile(
    r"^<!-- check\n(?P<check>.*?)^-->\n"
    r"|^```python\n(?P<code>.*?)^```\n(?:\n```text\n.*?^```\n)?(?P<images>(?:\n!\[[^\n]*\)\n)*)",
    re.MULTILINE | re.DOTALL,
)
_LINK = re.compile(r"\]\(([^()]+)\)$", re.MULTILINE)
_NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]\d+)?)")


@dataclass(frozen=True)
class Built:
    """A page as it should be, and its figures by the path that each belongs at."""

    text: str
    figures: dict[Path, Figure]


def build(page: Path) -> Built:
    """Run a page, and write nothing."""
    page = page.resolve()
    source = page.read_text(encoding="utf-8")
    namespace: dict[str, Any] = {"__name__": "__main__"}
    figures: dict[Path, Figure] = {}

    def step(found: re.Match[str]) -> str:
        line = source.count("\n", 0, found.start()) + 1
        # The blank lines make a traceback give the page's own line numbers.
        printed = _run("\n" * line + (found["code"] or found["check"]), page, namespace)
        drawn = [plt.figure(number) for number in plt.get_fignums()]
        plt.close("all")
        links = _LINK.findall(found["images"] or "")
        if len(drawn) != len(links):
            raise ValueError(
                f"{page}:{line} draws {len(drawn)} figures, and {len(links)} image links follow."
            )
        figures.update(zip((page.parent / link for link in links), drawn, strict=True))
        if found["check"]:
            return found[0]
        output = f"\n```text\n{printed}\n```\n" if printed else ""
        return f"```python\n{found['code']}```\n{output}{found['images']}"

    with _fresh_session():
        return Built(_STEP.sub(step, source), figures)


@contextlib.contextmanager
def _fresh_session() -> Iterator[None]:
    plt.switch_backend("agg")
    plt.close("all")
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pd.option_context("display.width", 110, "display.max_columns", 20),
        plt.rc_context(),
    ):
        yield


def _run(code: str, page: Path, namespace: dict[str, Any]) -> str:
    printed = io.StringIO()

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        # Other libraries' warnings come and go with their versions, so they stay out of the page.
        print(f"{category.__name__}: {message}", file=printed if category is MMStatsWarning else sys.stderr)

    with contextlib.redirect_stdout(printed), warnings.catch_warnings():
        warnings.simplefilter("always", MMStatsWarning)
        warnings.showwarning = show
        exec(compile(code, page, "exec"), namespace)
    return "\n".join(line.rstrip() for line in printed.getvalue().splitlines()).strip("\n")


def outline(figure: Figure) -> str:
    """The titles, labels and data ranges of a figure, which unlike its pixels do not depend on the
    machine."""
    return "\n".join(
        " | ".join([ax.get_title("left"), ax.get_title(), ax.get_xlabel(), ax.get_ylabel()])
        + "".join(f" {round(limit, 6):.2e}" for limit in ax.dataLim.extents)
        for ax in figure.axes
    )


def write(page: Path, built: Built) -> None:
    """Replace a page and its figures. Each PNG has a small palette, and carries its figure's outline."""
    for path, figure in built.figures.items():
        drawing, notes = io.BytesIO(), PngImagePlugin.PngInfo()
        notes.add_text("Description", outline(figure))
        figure.savefig(drawing, format="png", dpi=100)
        image = Image.open(drawing).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
        image.save(path, optimize=True, pnginfo=notes)
    page.write_text(built.text, encoding="utf-8")


def stale(page: Path, built: Built) -> list[str]:
    """Where the page and its figures on disk differ from what its code gives now."""
    found = differences(page.read_text(encoding="utf-8"), built.text)
    for path, figure in built.figures.items():
        if path.exists():
            with Image.open(path) as image:
                changes = differences(image.info.get("Description", ""), outline(figure))
            found += [f"{path.name}, {change}" for change in changes]
        else:
            found.append(f"{path.name} is missing")
    return found


def differences(old: str, new: str) -> list[str]:
    """The lines that differ by more than their spacing and the last digits of their numbers."""
    before, after = old.splitlines(), new.splitlines()
    found = [
        f"line {number}: {first!r} is now {second!r}"
        for number, (first, second) in enumerate(zip(before, after, strict=False), 1)
        if not _same_line(first, second)
    ]
    return found if len(before) == len(after) else [*found[:1], f"{len(before)} lines are now {len(after)}"]


def _same_line(old: str, new: str) -> bool:
    first, second = _NUMBER.split(old), _NUMBER.split(new)
    words = [[part.split() for part in parts[::2]] for parts in (first, second)]
    return words[0] == words[1] and all(map(_same_number, first[1::2], second[1::2]))


def _same_number(old: str, new: str) -> bool:
    first, second = (Decimal(text.replace(",", "")) for text in (old, new))
    last_place = min(int(number.as_tuple().exponent) for number in (first, second))
    # A count is exact, unless it is so long that it came from a float.
    slack = Decimal(10) ** last_place if "." in old + new else 0
    return abs(first - second) <= max(slack, abs(first) / 100_000)


def main() -> None:
    parser = argparse.ArgumentParser(description="Rewrite the output and figures of the vignettes.")
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    for page in parser.parse_args().pages:
        write(page, build(page))
        print(f"Built {page.name}")


if __name__ == "__main__":
    main()
