"""Change a formula as R's update() does."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from mmstats.errors import FormulaError
from mmstats.formula.expansion import Side, expand, parse
from mmstats.formula.lexer import Word, is_symbol, pieces, read_words, split
from mmstats.formula.names import no_such_column


def updated(old: str, change: str, columns: Collection[str], dot: Sequence[str]) -> str:
    """``change``, with each "." standing for that side of ``old``, in which it stood for the columns ``dot``.

    >>> updated("y ~ a * b + offset(t)", "log(.) ~ . - a:b + c", ["y", "a", "b", "c", "t"], [])
    'log(y) ~ a + b + c + offset(t)'
    """
    if not isinstance(change, str):
        raise FormulaError(f"The change must be text such as '~ . + x - z', not {type(change).__name__}.")
    *left, right = split(read_words(change, columns), "~")
    if len(left) != 1 or not right:
        raise FormulaError(f"Write the change with one ~, as in '~ . + x - z', not {change[:60]!r}.")
    (response, _), before = split(read_words(old, columns), "~"), parse(old, columns)
    was, outcome = expand(before, columns, dot), _text(old, response)
    terms = _typed(was)
    dots = [
        part[0]
        for part in pieces(right, change)
        if isinstance(part, list) and len(part) == 1 and is_symbol(part[0], ".")
    ]
    lead = "0 + " * bool(dots and () not in was.terms)
    text = _text(change, right, dots, f"({' + '.join(terms)})" if terms else "1" if () in was.terms else "0")
    new = (
        _text(change, left[0], [word for word in left[0] if is_symbol(word, ".")], outcome)
        if left[0]
        else outcome
    )
    after = parse(f"{new} ~ {lead}{text}", columns)
    side = expand(after, columns, dot)
    for code in side.sources:
        # A subtracted name is not in the new formula, so the fit could not notice a slip in it.
        if side.added[code] <= 0 and code.isidentifier() and code not in was.sources:
            raise FormulaError(no_such_column(code, columns))
    parts = ["0"] * (() not in side.terms) + _typed(side)
    _refuse_missed_shapes(pieces(right, change), terms, parts)
    parts += dict.fromkeys(f"offset({each.typed})" for each in (*before.offsets * bool(dots), *after.offsets))
    return f"{new} ~ {' + '.join(parts or '1')}"


def _typed(side: Side) -> list[str]:
    """The terms but the intercept, as a formula has them."""
    return [":".join(side.sources[code].typed for code in term) for term in side.terms if term]


def _refuse_missed_shapes(
    typed: Iterable[Word | list[Word]], old: Collection[str], new: Sequence[str]
) -> None:
    """``- x`` would silently leave the s(x) or bins(x) that a dot had made."""
    for sign, part in pairwise(typed):
        if isinstance(sign, Word) and is_symbol(sign, "-") and isinstance(part, list) and len(part) == 1:
            name = part[0].text
            for term in new:
                if term in old and name not in old and re.match(rf"(s|bins)\({re.escape(name)}[,)]", term):
                    raise FormulaError(f"The formula has {name} as {term}. Write - {term}.")


def _text(formula: str, words: Sequence[Word], dots: Sequence[Word] = (), instead: str = "") -> str:
    """What was typed from the first word to the last, with other text for the dots."""
    starts, ends = [words[0].start, *(dot.end for dot in dots)], [*(dot.start for dot in dots), words[-1].end]
    return instead.join(formula[start:end] for start, end in zip(starts, ends, strict=True))
