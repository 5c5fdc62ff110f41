"""The columns of a design matrix, and their assembly.

patsy chooses the contrasts, the order and the names, from stand-ins that have levels but no rows. Each
column is then a product of numeric columns and of contrast columns looked up by code.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import patsy

from mmstats.arrays import Floats
from mmstats.encoding.expressions import Expression
from mmstats.encoding.factors import Factor
from mmstats.encoding.names import Feature
from mmstats.encoding.table import all_finite
from mmstats.engine.terms import Term
from mmstats.errors import DataError, FormulaError
from mmstats.formula.limits import check_columns
from mmstats.formula.terms import TermCodes

# Factors kept for later blocks. Keeping them all could double the memory.
_HELD = 8


@dataclass(frozen=True, eq=False)
class Product:
    """All products of one column from each factor, the first varying fastest.

    ``contrasts`` has a levels × columns matrix for each factor with levels, and None for each other.
    """

    factors: tuple[str, ...]
    contrasts: tuple[Floats | None, ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """A design matrix without its rows. ``factors`` is keyed by code, which blocks refer to."""

    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    factors: Mapping[str, Factor]
    blocks: tuple[Product, ...]

    @property
    def expressions(self) -> list[Expression]:
        """The expression of each factor."""
        return [factor.expression for factor in self.factors.values()]

    def widths(self, block: Product) -> list[int]:
        """How many columns each factor of a block has."""
        pairs = zip(block.factors, block.contrasts, strict=True)
        return [
            self.factors[code].width if contrast is None else contrast.shape[1] for code, contrast in pairs
        ]

    def assemble(self, count: int, fetch: Callable[[str], Any]) -> Floats:
        """A new matrix in Fortran order. ``fetch`` gives a factor's codes or its matrix of numbers."""
        matrix = np.empty((count, len(self.columns)), order="F")
        uses = Counter(code for block in self.blocks for code in block.factors)
        held: dict[str, Any] = {}
        at = 0
        for block in self.blocks:
            held |= {code: fetch(code) for code in block.factors if code not in held}
            for picks in itertools.product(*map(range, reversed(self.widths(block)))):
                _fill(matrix[:, at], block, held, picks[::-1])
                if len(picks) > 1 and not all_finite(matrix[:, at]):
                    raise DataError(f"{self.columns[at]} overflows. Rescale the columns that it multiplies.")
                at += 1
            uses.subtract(block.factors)
            held = {code: values for code, values in held.items() if uses[code] and len(held) <= _HELD}
        return matrix


def _fill(column: Floats, block: Product, values: Mapping[str, Any], picks: Sequence[int]) -> None:
    if not picks:
        column[:] = 1.0
    for at, (code, contrast, pick) in enumerate(zip(block.factors, block.contrasts, picks, strict=True)):
        if at:
            with np.errstate(all="ignore"):
                column *= values[code][:, pick] if contrast is None else contrast[:, pick].take(values[code])
        elif contrast is None:
            column[:] = values[code][:, pick]
        else:
            # Unlike the default mode, "clip" writes straight into the column.
            contrast[:, pick].take(values[code], out=column, mode="clip")


class _StandIn:
    """A factor in patsy's protocol."""

    origin = None

    def __init__(self, code: str, factor: Factor, contrast: Any) -> None:
        self.code, self.factor, self.contrast = code, factor, contrast

    def name(self) -> str:
        return self.factor.expression.name

    def memorize_passes_needed(self, *_: Any) -> int:
        return 0

    def eval(self, *_: Any) -> Any:
        if self.factor.levels is None:
            return np.empty((0, self.factor.width))
        return patsy.builtins.C((), self.contrast, self.factor.levels)


def lay_out(
    terms: Sequence[TermCodes], features: Mapping[str, Feature], factors: Mapping[str, Factor]
) -> Layout:
    """Code the terms as patsy would."""
    _check_width(terms, factors)
    stand_ins = {
        code: _StandIn(code, factors[code], features[code].contrast) for term in terms for code in term
    }
    described = [patsy.Term([stand_ins[code] for code in term]) for term in terms]
    for stand_in in stand_ins.values():
        _check_contrast(stand_in)
    try:
        (info,) = patsy.design_matrix_builders([described], lambda: iter([{}]), patsy.EvalEnvironment([]))
    except ValueError as error:
        raise FormulaError(
            "Two columns of the design would have one name. Rename a column or a level."
        ) from error
    blocks = [
        Product(
            tuple(item.code for item in subterm.factors),
            tuple(_matrix(subterm.contrast_matrices.get(item)) for item in subterm.factors),
        )
        for subterms in info.term_codings.values()
        for subterm in subterms
    ]
    spans = {tuple(item.code for item in term.factors): span for term, span in info.term_slices.items()}
    spans = {term: span for term, span in spans.items() if span.stop > span.start}
    if not spans:
        raise FormulaError("The formula makes no columns. Write y ~ 1 for a model with only an intercept.")
    used = {code: factors[code] for code in stand_ins}
    return Layout(tuple(info.column_names), _describe(spans, features, used), used, tuple(blocks))


def each_factor(layout: Layout) -> Layout:
    """Each expression once, without interactions, and with a column for every level of a factor."""
    columns: list[str] = []
    terms, blocks = [], []
    for code, factor in layout.factors.items():
        name, start, levels = factor.expression.name, len(columns), factor.levels
        columns += [f"{name}[{label}]" for label in levels or range(factor.width)]
        terms.append(Term(name, start, len(columns), (), factor.expression.columns, levels is None))
        blocks.append(Product((code,), (None if levels is None else np.eye(len(levels), order="F"),)))
    return Layout(tuple(columns), tuple(terms), layout.factors, tuple(blocks))


def _matrix(contrast: Any) -> Floats | None:
    return None if contrast is None else np.array(contrast.matrix, dtype=float, order="F")


def _check_contrast(stand_in: _StandIn) -> None:
    if stand_in.contrast is None:
        return
    levels = stand_in.factor.levels or ()
    try:
        matrix = patsy.contrasts.code_contrast_matrix(False, levels, stand_in.contrast).matrix
        if len(matrix) != len(levels) or not np.isfinite(matrix).all():
            raise ValueError("it needs a row of finite numbers for each level")
    except Exception as error:
        raise FormulaError(
            f"The contrast of {stand_in.name()} does not fit its levels, {list(levels[:10])}: {error}."
        ) from error


def _subsets(items: Sequence[str]) -> list[frozenset[str]]:
    return [frozenset(some) for size in range(len(items) + 1) for some in itertools.combinations(items, size)]


def _check_width(terms: Sequence[TermCodes], factors: Mapping[str, Factor]) -> None:
    """Count the columns before any is named: each set of factors is coded once beside each set of numbers."""
    counted: set[tuple[frozenset[str], frozenset[str]]] = set()
    total = 0
    for term in terms:
        numeric = frozenset(code for code in term if factors[code].levels is None)
        width = math.prod(factors[code].width for code in numeric)
        for subset in _subsets([code for code in term if code not in numeric]):
            if (numeric, subset) not in counted:
                counted.add((numeric, subset))
                total += width * math.prod(len(factors[code].levels or ()) - 1 for code in subset)
        check_columns(total, "The formula")


def _describe(
    spans: Mapping[TermCodes, slice], features: Mapping[str, Feature], factors: Mapping[str, Factor]
) -> tuple[Term, ...]:
    """A term's parents have some of its bases, each to no higher a power."""
    powers: list[Counter[str]] = [Counter() for _ in spans]
    with_bases = defaultdict(list)
    for at, term in enumerate(spans):
        for code in term:
            powers[at][features[code].base] += features[code].power
        with_bases[frozenset(powers[at])].append(at)
    described = []
    for own, (term, span) in zip(powers, spans.items(), strict=True):
        candidates = (at for bases in _subsets(list(own))[1:] for at in with_bases.get(bases, ()))
        expressions = [factors[code].expression for code in term]
        described.append(
            Term(
                ":".join(expression.name for expression in expressions) or "Intercept",
                span.start,
                span.stop,
                tuple(sorted(at for at in candidates if powers[at] < own)),
                tuple(dict.fromkeys(name for expression in expressions for name in expression.columns)),
                all(factors[code].levels is None for code in term),
            )
        )
    return tuple(described)
