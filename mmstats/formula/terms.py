"""Expand a formula into terms.

patsy parses the operators. The expansion follows its rules, but is done here because patsy's recurses once
for each ``+``, has no ``.``, and cannot be stopped when ``(a + b + ...)**10`` makes millions of terms.
"""

import ast
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from patsy import PatsyError
from patsy.infix_parser import Operator, Token, infix_parse
from patsy.origin import Origin

from mmstats.errors import FormulaError, LimitError
from mmstats.formula.lexer import (
    Source,
    Word,
    depths,
    is_symbol,
    pieces,
    point_at,
    read_words,
    split,
    to_source,
)
from mmstats.formula.limits import MAX_EXPANSION, MAX_INTERACTION, check_columns

_PRECEDENCE = {"+": 100, "-": 100, "*": 200, "/": 200, ":": 300, "**": 500}
_OPERATORS = [Operator(symbol, 2, rank) for symbol, rank in _PRECEDENCE.items()]
_OPERATORS += [Operator("+", 1, 100), Operator("-", 1, 100)]
# "nothing" stands where an offset() was taken out.
_ATOMS = ["expression", "number", "dot", "nothing"]
_BRACKETS = {"(": Token.LPAREN, ")": Token.RPAREN}

# A term is the codes of its factors, in the order typed. The intercept has none.
TermCodes = tuple[str, ...]


@dataclass(frozen=True)
class Side:
    """The right of a formula. ``sources`` has every expression typed, even those that were subtracted."""

    terms: tuple[TermCodes, ...]
    sources: dict[str, Source]


@dataclass(frozen=True)
class Formula:
    """A formula cut at its tilde, with offset() terms taken out. ``features`` is not yet expanded."""

    text: str
    response_name: str
    responses: tuple[Source, ...]
    offsets: tuple[Source, ...]
    features: tuple[Word | list[Word], ...]


def parse(formula: str, columns: Collection[str]) -> Formula:
    """Find the two sides of a formula. Without a tilde it is all features."""
    if not isinstance(formula, str):
        raise FormulaError(f"The formula must be text such as 'y ~ x1 + x2', not {type(formula).__name__}.")
    words = read_words(formula, columns)
    *left, right = split(words, "~")
    tildes = [word for word, depth in depths(words) if depth == 0 and is_symbol(word, "~")]
    if len(tildes) > 1:
        raise point_at(formula, tildes[1].start, tildes[1].end, "A formula has only one ~.")
    if not right:
        message = "The formula has no features. Write y ~ 1 for a model with only an intercept."
        raise point_at(formula, len(formula), len(formula), message)
    responses = _responses(left[0], formula, columns) if left and left[0] else ()
    name = responses[0].name if len(responses) == 1 else formula[: tildes[0].start if tildes else 0].strip()
    features, offsets = _take_offsets(list(pieces(right, formula)), formula, columns)
    return Formula(formula, name, responses, offsets, features)


def _is_call(run: Sequence[Word], function: str) -> bool:
    inside = len(run) > 3 and all(depth for _, depth in list(depths(run))[2:])
    return inside and run[0].text == function and is_symbol(run[1], "(")


def _responses(words: list[Word], formula: str, columns: Collection[str]) -> tuple[Source, ...]:
    """On the left only + is special, so that ``deaths / n ~ x`` is arithmetic, as in R."""
    runs = split(words[2:-1], ",") if _is_call(words, "cbind") else split(words, "+")
    if len(runs) > 2 or not all(runs):
        message = "The response must be one column, or successes + failures. For a sum, write I(a + b + c)."
        raise point_at(formula, words[0].start, words[-1].end, message)
    return tuple(to_source(run, formula, columns) for run in runs)


def _take_offsets(
    parts: list[Word | list[Word]], formula: str, columns: Collection[str]
) -> tuple[tuple[Word | list[Word], ...], tuple[Source, ...]]:
    offsets = []
    depth = 0
    for at, part in enumerate(parts):
        if isinstance(part, Word):
            depth += is_symbol(part, "(") - is_symbol(part, ")")
        elif _is_call(part, "offset"):
            before = [word.text for word in parts[max(at - 1, 0) : at] if isinstance(word, Word)]
            after = [word.text for word in parts[at + 1 : at + 2] if isinstance(word, Word)]
            if depth or before not in ([], ["+"]) or after not in ([], ["+"], ["-"]):
                raise point_at(formula, part[0].start, part[-1].end, "offset() can only be added, with +.")
            offsets.append(to_source(part[2:-1], formula, columns))
            parts[at] = [Word("nothing", "", part[0].start, part[-1].end)]
    return tuple(parts), tuple(offsets)


def expand(formula: Formula, columns: Collection[str], dot: Sequence[str]) -> Side:
    """The terms on the right of a formula, where ``.`` stands for the columns ``dot``."""
    try:
        tree = infix_parse(_tokens(formula, columns), _OPERATORS, _ATOMS)
    except PatsyError as error:
        message = "The formula is broken here: a term or an operator is missing."
        raise point_at(formula.text, error.origin.start, error.origin.end, message) from None
    expansion = _Expansion(formula.text, dot)
    found = expansion.evaluate(tree)
    check_columns(len(found.terms), "The formula")
    intercept = () if found.intercept is False else ((),)
    return Side((*intercept, *found.terms.values()), expansion.sources)


def _tokens(formula: Formula, columns: Collection[str]) -> Iterator[Token]:
    for part in formula.features:
        if isinstance(part, Word):
            if part.text == "~":
                raise point_at(formula.text, part.start, part.end, "A formula has only one ~.")
            yield Token(_BRACKETS.get(part.text, part.text), Origin(formula.text, part.start, part.end))
            continue
        origin = Origin(formula.text, part[0].start, part[-1].end)
        if len(part) == 1 and part[0].kind in ("number", "nothing"):
            yield Token(part[0].kind, origin, part[0].text)
        elif len(part) == 1 and is_symbol(part[0], "."):
            yield Token("dot", origin)
        else:
            yield Token(
                "expression", origin, _spot_quoted_column(to_source(part, formula.text, columns), columns)
            )


def _spot_quoted_column(source: Source, columns: Collection[str]) -> Source:
    """Make Q("a b") the same factor as `a b`, so that ``. - Q("a b")`` works."""
    if source.column is None and source.code.startswith("Q("):
        try:
            column = ast.literal_eval(source.code[1:])
        except (ValueError, SyntaxError):
            return source
        if isinstance(column, str) and column in columns:
            return replace(source, code=Source.of_column(column).code, column=column)
    return source


@dataclass
class _Terms:
    """Terms in order, without repeats. ``intercept`` is None unless it was added or removed."""

    terms: dict[frozenset[str], TermCodes]
    intercept: bool | None = None


class _Expansion:
    def __init__(self, formula: str, dot: Sequence[str]) -> None:
        self.formula = formula
        self.dot = [Source.of_column(column) for column in dot]
        self.sources: dict[str, Source] = {}
        self.made = 0

    def error(self, node: Any, message: str) -> FormulaError:
        return point_at(self.formula, node.origin.start, node.origin.end, message)

    def evaluate(self, node: Any) -> _Terms:
        spine = []
        while node.args:
            spine.append(node)
            node = node.args[0]
        value = self.atom(node)
        for step in reversed(spine):
            value = self.unary(step, value) if len(step.args) == 1 else self.binary(step, value)
        return value

    def atom(self, node: Any) -> _Terms:
        if node.type == "number":
            if node.token.extra not in ("0", "1"):
                raise self.error(
                    node, "Only 0 and 1 can stand alone. For arithmetic write I(...), as in I(2 * x)."
                )
            return _Terms({}, node.token.extra == "1")
        if node.type == "dot":
            check_columns(len(self.dot), "The formula")
            sources = self.dot
        else:
            sources = [node.token.extra] if node.type == "expression" else []
        for source in sources:
            self.sources.setdefault(source.code, source)
        return self.collect((source.code,) for source in sources)

    def unary(self, node: Any, value: _Terms) -> _Terms:
        if node.type == "+":
            return value
        if node.args[0].type != "number":
            raise self.error(node, "There is nothing to remove this from. To negate a column, write I(-x).")
        return _Terms({}, not value.intercept)

    def binary(self, node: Any, left: _Terms) -> _Terms:
        if node.type == "**":
            return self.power(node, left)
        right = self.evaluate(node.args[1])
        if node.type in "+-":
            if right.intercept or node.args[1].type == "number":
                left.intercept = right.intercept == (node.type == "+")
            if node.type == "-":
                for key in right.terms:
                    left.terms.pop(key, None)
            else:
                left.terms |= {key: term for key, term in right.terms.items() if key not in left.terms}
                check_columns(len(left.terms), "The formula")
            return left
        if left.intercept or right.intercept:
            raise self.error(
                node, "The intercept cannot interact with anything. For arithmetic write I(...)."
            )
        lefts, rights = list(left.terms.values()), list(right.terms.values())
        if node.type == "/":
            return self.collect(chain(lefts, _products([tuple(chain(*lefts))], rights)))
        return self.collect(chain(lefts + rights if node.type == "*" else (), _products(lefts, rights)))

    def power(self, node: Any, base: _Terms) -> _Terms:
        exponent = node.args[1].token.extra if node.args[1].type == "number" else ""
        single = len(base.terms) == 1 and node.args[0].type != "dot"
        if single or base.intercept or not exponent.isdecimal() or float(exponent) < 1:
            typed = self.formula[node.origin.start : node.origin.end]
            example = typed if single and typed.count("(") == typed.count(")") else "x**2"
            message = (
                f"In a formula, (a + b)**2 means interactions, not a power. For a power, write I({example})."
            )
            raise self.error(node, message)
        terms = list(base.terms.values())
        total, highest = base, terms
        for _ in range(1, int(min(float(exponent), len(terms)))):
            highest = list(self.collect(_products(terms, highest)).terms.values())
            total = self.collect(chain(total.terms.values(), highest))
        return _Terms(total.terms)

    def collect(self, terms: Iterable[TermCodes]) -> _Terms:
        found: dict[frozenset[str], TermCodes] = {}
        for term in terms:
            self.made += 1
            if self.made > MAX_EXPANSION:
                raise LimitError(
                    f"The formula expands to over {MAX_EXPANSION:,} terms. Use fewer interactions."
                )
            key = frozenset(term)
            if key not in found:
                if len(key) > MAX_INTERACTION:
                    raise LimitError(
                        f"The formula has an interaction of over {MAX_INTERACTION} factors. Lower it."
                    )
                found[key] = tuple(dict.fromkeys(term))
                check_columns(len(found), "The formula")
        return _Terms(found)


def _products(lefts: Sequence[TermCodes], rights: Sequence[TermCodes]) -> Iterator[TermCodes]:
    return (left + right for left in lefts for right in rights)
