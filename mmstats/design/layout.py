"""The columns of a design matrix, and their assembly.

Each column is a product of numeric columns and of contrast columns looked up by level.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.data.expressions import subject
from mmstats.data.rows import all_finite
from mmstats.engine.basis import Span
from mmstats.errors import MAX_DUMMIES, DataError, LimitError, check_columns
from mmstats.formula.contrasts import LevelCoding, Product, StandIn, code_terms
from mmstats.formula.expansion import TermCodes
from mmstats.formula.expression import Expression
from mmstats.formula.names import Feature
from mmstats.runtime.lazy import cached_property
from mmstats.runtime.resources import empty_matrix, threaded_map
from mmstats.terms.base import Term

# Factors kept for later products. Keeping them all could double the memory.
_HELD = 8


class MainEffect(NamedTuple):
    """A term with its ``coding``: the values of its columns at each of its points."""

    term: Term
    coding: Floats


@dataclass(frozen=True, eq=False)
class Layout:
    """A design matrix without its rows.

    ``spans`` has the columns of the intercept, of each main effect and of each interaction. ``terms`` is
    keyed by code, and each of the ``products`` multiplies the columns of the terms whose codes it has.
    """

    columns: tuple[str, ...]
    spans: tuple[Span, ...]
    terms: Mapping[str, Term]
    products: tuple[Product, ...]

    @property
    def expressions(self) -> list[Expression]:
        """The expression of each factor."""
        return [factor.expression for factor in self.terms.values()]

    def widths(self, product: Product) -> list[int]:
        """How many columns each factor of a product has."""
        return [(contrast or self.terms[code]).width for code, contrast in product.items()]

    def terms_of(self, columns: Bools) -> set[str]:
        """The codes of the factors that the marked columns are made of."""
        marked = columns.tolist()
        return {
            code
            for product, span in self._placed()
            if any(marked[span.start : span.stop])
            for code in product
        }

    def columns_of(self, codes: Collection[str]) -> tuple[int, ...]:
        """The columns that any of these factors is part of."""
        return tuple(
            at for product, span in self._placed() if any(code in codes for code in product) for at in span
        )

    @cached_property
    def term_products(self) -> list[list[Product]]:
        """Each term's products."""
        found: list[list[Product]] = [[] for _ in self.spans]
        stops = [term.stop for term in self.spans]
        for product, span in self._placed():
            if span:
                found[bisect.bisect_right(stops, span.start)].append(product)
        return found

    def codes_of(self, term: int) -> tuple[str, ...]:
        """The factors of a term."""
        return tuple(
            dict.fromkeys(code for product in reversed(self.term_products[term]) for code in product)
        )

    def subset(self, chosen: Sequence[int]) -> "Layout":
        """Only these terms, with their columns as they are."""
        terms, columns, places = list[Span](), list[str](), {t: place for place, t in enumerate(chosen)}
        for term in (self.spans[t] for t in chosen):
            parents = tuple(places[t] for t in term.parents if t in places)
            terms.append(replace(term, start=len(columns), stop=len(columns) + term.width, parents=parents))
            columns += self.columns[term.start : term.stop]
        products = tuple(product for t in chosen for product in self.term_products[t])
        return Layout(
            tuple(columns),
            tuple(terms),
            {code: self.terms[code] for each in products for code in each},
            products,
        )

    def at_points(self, points: Mapping[str, Ints]) -> Floats:
        """The rows (any number × columns) in which each factor is at these of its `Term.points`."""
        count = max(map(len, points.values()), default=1)
        return self.assemble(count, lambda code: self.terms[code].at_points(points[code]))

    def main_effect(self, name: str) -> tuple[int, Floats] | None:
        """The first column and the contrast (levels × columns) of a factor that has a term of its own."""
        for product, span in self._placed():
            for code, contrast in product.items():
                if len(product) == 1 and contrast and self.terms[code].expression.name == name:
                    return span.start, contrast.matrix()
        return None

    @property
    def main_effects(self) -> dict[int, MainEffect]:
        """Each term that has a span to itself, by the position of that span."""
        found, places = {}, {span.start: t for t, span in enumerate(self.spans)}
        for product, columns in self._placed():
            if len(product) == 1 and (t := places.get(columns.start)) is not None:
                ((code, contrast),) = product.items()
                if self.spans[t].name == (term := self.terms[code]).name:
                    coding = contrast.matrix() if contrast else term.at_points(np.arange(len(term.points)))
                    found[t] = MainEffect(term, coding)
        return found

    @property
    def shaped_spans(self) -> list[int]:
        """The positions of the main effects that are curves or bins."""
        return [t for t, effect in self.main_effects.items() if effect.term.is_shaped]

    def assemble(self, count: int, fetch: Callable[[str], Any], threads: int = 1) -> Floats:
        """A new matrix in Fortran order. ``fetch`` gives a factor's codes or its matrix of numbers."""
        matrix, size = empty_matrix(count, len(self.columns)), len(self.products)
        # Each thread takes a few runs of products. Within a run, they share their factors.
        length = max(size if threads == 1 else size // (4 * threads), 1)
        runs = [slice(start, start + length) for start in range(0, size, length)]
        list(threaded_map(partial(self._fill_products, matrix, fetch), runs, threads))
        return matrix

    def _fill_products(self, matrix: Floats, fetch: Callable[[str], Any], run: slice) -> None:
        uses = Counter(code for product in self.products[run] for code in product)
        held: dict[str, Any] = {}
        for product, span in zip(self.products[run], self._spans[run], strict=True):
            held |= {code: fetch(code) for code in product if code not in held}
            for at, picks in enumerate(
                itertools.product(*map(range, reversed(self.widths(product)))), span.start
            ):
                _fill(matrix[:, at], product, held, picks[::-1])
                if len(picks) > 1 and not all_finite(matrix[:, at]):
                    raise DataError(f"{self.columns[at]} overflows. Rescale the columns that it multiplies.")
            uses.subtract(product.keys())
            held = {code: values for code, values in held.items() if uses[code] and len(held) <= _HELD}

    @cached_property
    def _spans(self) -> list[range]:
        """Each product's columns."""
        edges = itertools.accumulate((math.prod(self.widths(each)) for each in self.products), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _placed(self) -> Iterator[tuple[Product, range]]:
        return zip(self.products, self._spans, strict=True)


def _fill(column: Floats, product: Product, values: Mapping[str, Any], picks: Sequence[int]) -> None:
    if not picks:
        column[:] = 1.0
    for at, ((code, contrast), pick) in enumerate(zip(product.items(), picks, strict=True)):
        if at:
            with np.errstate(all="ignore"):
                column *= contrast.lookup(pick).take(values[code]) if contrast else values[code][:, pick]
        elif contrast:
            # Unlike the default mode, "clip" writes straight into the column.
            contrast.lookup(pick).take(values[code], out=column, mode="clip")
        else:
            column[:] = values[code][:, pick]


def lay_out(
    terms: Sequence[TermCodes], features: Mapping[str, Feature], factors: Mapping[str, Term]
) -> Layout:
    """Code the terms as patsy would."""
    _check_width(terms, factors)
    used = {code: factors[code] for term in terms for code in term}
    stand_ins = {
        code: StandIn(factor.name, factor.width, factor.levels, features[code].contrast)
        for code, factor in used.items()
    }
    columns, products, spans = code_terms(terms, stand_ins)
    names = list(columns)
    for term, span in spans.items():
        if len(term) == 1 and (labels := used[term[0]].column_labels):
            names[span] = [f"{used[term[0]].expression.name}[{label}]" for label in labels]
    return Layout(tuple(names), _describe(spans, features, used), used, products)


def each_factor(layout: Layout) -> Layout:
    """Each expression once, without interactions, and with a column for every level of a factor."""
    columns: list[str] = []
    terms, products = [], []
    for code, factor in layout.terms.items():
        name, start, levels = factor.name, len(columns), factor.levels
        columns += [f"{name}[{label}]" for label in levels or range(factor.width)]
        terms.append(Span(name, start, len(columns), (), factor.expression.columns, levels is None))
        products.append({code: None if levels is None else LevelCoding(len(levels))})
    return Layout(tuple(columns), tuple(terms), layout.terms, tuple(products))


def subsets(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    """All of them, the smallest first."""
    return [some for size in range(len(items) + 1) for some in itertools.combinations(items, size)]


def _check_width(terms: Sequence[TermCodes], factors: Mapping[str, Term]) -> None:
    """Count the columns before any is named: each set of factors is coded once beside each set of numbers."""
    for code in dict.fromkeys(code for term in terms for code in term):
        if (count := len(factors[code].levels or ())) > MAX_DUMMIES:
            raise LimitError(
                f"{subject(factors[code].expression)} has {count:,} different values, and would need a "
                f"column for each. The limit is {MAX_DUMMIES:,} levels. A larger factor must be a term by "
                "itself, beside an intercept, without a contrast, a mixture, or select=, keep=, precision= "
                "or vary= that concern it."
            )
    counted: set[tuple[frozenset[str], frozenset[str]]] = set()
    total = 0
    for term in terms:
        numeric = frozenset(code for code in term if factors[code].levels is None)
        width = math.prod(factors[code].width for code in numeric)
        for subset in map(frozenset, subsets([code for code in term if code not in numeric])):
            if (numeric, subset) not in counted:
                counted.add((numeric, subset))
                total += width * math.prod(len(factors[code].levels or ()) - 1 for code in subset)
        check_columns(total, "The formula")


def _describe(
    spans: Mapping[TermCodes, slice], features: Mapping[str, Feature], factors: Mapping[str, Term]
) -> tuple[Span, ...]:
    """A term's parents have some of its bases, each to no higher a power."""
    powers: list[Counter[Any]] = [Counter() for _ in spans]
    with_bases = defaultdict(list)
    for at, term in enumerate(spans):
        for code in term:
            powers[at][features[code].base] += features[code].power
        with_bases[frozenset(powers[at])].append(at)
    described = []
    for own, (term, span) in zip(powers, spans.items(), strict=True):
        candidates = (at for bases in subsets(list(own))[1:] for at in with_bases.get(frozenset(bases), ()))
        expressions = [factors[code].expression for code in term]
        described.append(
            Span(
                ":".join(expression.name for expression in expressions) or "Intercept",
                span.start,
                span.stop,
                tuple(sorted(at for at in candidates if powers[at] < own)),
                tuple(dict.fromkeys(name for expression in expressions for name in expression.columns)),
                all(factors[code].levels is None for code in term),
            )
        )
    return tuple(described)
