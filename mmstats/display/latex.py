"""Blocks as LaTeX, for a document that loads booktabs and longtable.

Greek letters and common mathematical signs become commands. Other scripts pass through as they are, and
need an engine and a font that have them.
"""

import re
from collections.abc import Sequence

from mmstats.display.blocks import Element, Fields, Table
from mmstats.display.characters import printable
from mmstats.display.panels import Line, Panel, cut_into_panels

# About as many small characters as fit across the text of the article class.
_WIDTH = 78

_SYMBOLS = (
    "αalpha βbeta γgamma δdelta εvarepsilon ζzeta ηeta θtheta ιiota κkappa λlambda μmu νnu ξxi πpi ρrho "
    "σsigma τtau υupsilon φvarphi χchi ψpsi ωomega ΓGamma ΔDelta ΘTheta ΛLambda ΞXi ΠPi ΣSigma ΦPhi ΨPsi "
    "ΩOmega ≤leq ≥geq ≠neq ≈approx ∞infty √surd"
)
_COMMANDS = str.maketrans(
    {special: "\\" + special for special in "#$%&_{}"}
    | {symbol[0]: rf"\ensuremath{{\{symbol[1:]}}}" for symbol in _SYMBOLS.split()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": r"\ensuremath{-}",
    }
)
_LIGATURES = re.compile(r"([-',])(?=\1)")


def render(title: str, blocks: Sequence[Element]) -> str:
    """A whole summary."""
    heading = rf"\subsection*{{{_escape(title)}}}" if title else ""
    return "\n\n".join(filter(None, [heading, *map(render_block, blocks)])) + "\n"


def render_block(block: Element) -> str:
    """One block, with all its text escaped. A wide table is cut into panels."""
    if isinstance(block, Table):
        return _table(block)
    if isinstance(block, Fields):
        return "\n".join(
            _paragraph(rf"\textbf{{{_escape(label)}:}} {_escape(value)}") for label, value in block.items
        )
    text = _escape(block.text)
    return "\\medskip\n" + _paragraph(rf"\textbf{{{text}}}" if block.strong else text)


def _escape(text: str) -> str:
    return _LIGATURES.sub(r"\1{}", printable(text).translate(_COMMANDS))


def _paragraph(latex: str) -> str:
    return rf"\noindent {latex}\par"


def _table(table: Table) -> str:
    title = _paragraph(rf"\textbf{{{_escape(table.title)}}}") + r"\nopagebreak"
    return "\n".join(
        [
            *([r"\medskip", title] if table.title else []),
            r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}",
            *map(_panel, cut_into_panels(table, _WIDTH)),
            *(_paragraph(_escape(note)) for note in table.notes),
            r"\endgroup",
        ]
    )


def _panel(panel: Panel) -> str:
    return "\n".join(
        [
            rf"\begin{{longtable}}[l]{{@{{}}{panel.align}@{{}}}}",
            r"\toprule",
            *map(_line, panel.header),
            r"\midrule",
            r"\endhead",
            *map(_line, panel.body),
            r"\bottomrule",
            r"\end{longtable}",
        ]
    )


def _line(cells: Line) -> str:
    line = " & ".join(map(_escape, cells))
    # The line break or rule before this line would take a leading [ or * as its own argument.
    guard = "{}" if line.lstrip().startswith(("[", "*")) else ""
    return rf"{guard}{line} \\"
