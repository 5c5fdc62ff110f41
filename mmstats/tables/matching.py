"""Designs restated in one form, so that two fits' coefficients are matched only if they mean the same.

In ``y ~ center(x) * g`` the intercept is the response at the mean of x and the reference level of g, and the
slope of x is the slope at that level. So a coefficient depends on how its own terms are coded, and on the
origins of the other terms in the interactions that contain it. The design may be ours, patsy's or
formulaic's. What those two call a factor is a term here, and what they call a term is a span.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.data.frames import as_frame
from mmstats.design.layout import Layout
from mmstats.errors import OptionError
from mmstats.formula.contrasts import LevelCoding
from mmstats.formula.expression import Expression
from mmstats.formula.lexer import spelt
from mmstats.formula.transforms import TRANSFORMS
from mmstats.runtime.lazy import cached_property

# A data column in a term's name, either quoted by Q() or bare.
_VARIABLE = re.compile(r"""Q\(['"](.+?)['"]\)|(?<![\w.])(?!np\.|pd\.)([^\W\d]\w*)(?!\w|\(|=[^=])""")
# A colon that joins an interaction, and so is not inside brackets.
_COLON = re.compile(r":(?![^\[(]*[\])])")
_SUMMARY = re.compile(r"\b(mean|std|var|min|max|median|quantile|percentile|rank|qcut|zscore)\(")
_TRANSFORM = re.compile(rf"\b({'|'.join(TRANSFORMS)})\(")
# Enough rows to fall between any two knots of a usual spline.
_TRIAL_ROWS = 1_000


@dataclass(frozen=True)
class MatchableTerm:
    """What gives a term's coefficients their meaning: its ``reference`` level or other ``contrast`` (a row a
    level), and the numbers that it ``learned`` from the rows. A learned NaN matches nothing.

    patsy keeps what it learned private, so its terms are judged by what ``evaluate`` gives for some
    ``trial`` rows.
    """

    reference: str | None = None
    contrast: Mapping[str, tuple[float, ...]] | None = None
    learned: tuple[float, ...] = ()
    evaluate: Callable[[pd.DataFrame], Any] | None = None
    trial: pd.DataFrame | None = None

    def matches(self, other: "MatchableTerm") -> bool:
        if (self.reference, self.contrast) != (other.reference, other.contrast):
            return False
        for trial in (self.trial, other.trial):
            if trial is not None and self.evaluate and other.evaluate:
                # Either may be unable to read the other's rows, and its code may raise anything.
                with suppress(Exception), np.errstate(all="ignore"):
                    mine, theirs = np.array([self.evaluate(trial), other.evaluate(trial)], float)
                    if (known := np.isfinite(mine)).any():
                        rounding = 1e-12 * np.abs(mine[known]).max()
                        return np.allclose(mine[known], theirs[known], rtol=1e-9, atol=rounding)
        same_size = len(self.learned) == len(other.learned)
        return same_size and np.allclose(self.learned, other.learned, rtol=1e-9, atol=1e-12)

    @property
    def has_levels(self) -> bool:
        return self.reference is not None or self.contrast is not None


@dataclass(frozen=True)
class MatchableColumn:
    """A column, with the names of its ``span`` and of the ``terms`` that it multiplies. Its meaning depends
    on those that are ``coded``, which are all but the factors with an indicator for every level."""

    name: str
    span: str
    terms: frozenset[str] = frozenset()
    coded: frozenset[str] = frozenset()


@dataclass(frozen=True)
class MatchableDesign:
    """The columns of a fit and, by their `spelling`, the terms that they are made of. ``constants`` has the
    values of the caller's own variables in each term, if the fit kept them."""

    columns: tuple[MatchableColumn, ...]
    terms: Mapping[str, MatchableTerm] = field(default_factory=dict)
    constants: Mapping[str, MatchableTerm] = field(default_factory=dict)

    @cached_property
    def keys(self) -> list[str]:
        """The columns' names, spelt so that two fits agree on them."""
        return [spelling(column.name) for column in self.columns]

    def origins(self, column: MatchableColumn) -> set[str]:
        """The terms at whose zero or reference level the column's coefficient is measured."""
        above = {other.coded for other in self.columns if column.coded <= other.terms}
        return {term for coded in above for term in coded - column.terms}


class _Part(NamedTuple):
    """One term of a product. Only a factor has ``levels`` and a ``contrast``."""

    name: str
    levels: Sequence[Any] | None
    contrast: LevelCoding | None
    term: MatchableTerm


def spelling(name: str) -> str:
    """One spelling for a:b and b:a, for g and C(g), and for the constant.

    >>> spelling("x:C(g)[T.b]"), spelling("const")
    ('g[T.b]:x', 'Intercept')
    """
    parts = (re.sub(r"^C\((\w+)\)", r"\1", part) for part in _COLON.split(name))
    return "Intercept" if name == "const" else ":".join(sorted(parts))


def matchable_from_names(names: Iterable[object]) -> MatchableDesign:
    """Restate a design of which only the columns' names are known."""
    return MatchableDesign(
        tuple(MatchableColumn(str(name), re.sub(r"\[[^\]]*\]", "", str(name))) for name in names)
    )


def matchable_from_layout(layout: Layout) -> MatchableDesign:
    """Restate one of our designs."""
    products = []
    for product in layout.products:
        parts = []
        for code, contrast in product.items():
            term = layout.terms[code]
            learned = _learned(term.expression) + term.learned_numbers
            matchable = MatchableTerm(learned=learned, evaluate=partial(_evaluate, term.expression))
            parts.append(_Part(term.name, term.levels, contrast, matchable))
        products.append((math.prod(layout.widths(product)), parts))
    constants = {
        spelling(expression.name): MatchableTerm(learned=_numbers(sorted(expression.constants.items())))
        for expression in layout.expressions
    }
    spans = [span.name for span in layout.spans for _ in range(span.width)]
    return replace(_restate(layout.columns, spans, products), constants=constants)


def matchable_from_patsy(info: Any, data: Any = None) -> MatchableDesign:
    """Restate a ``patsy.DesignInfo``, which was learned from ``data`` if the fit kept them."""
    frame = data.iloc[:: len(data) // _TRIAL_ROWS + 1] if isinstance(data, pd.DataFrame) else data
    products = []
    for subterm in chain.from_iterable(info.term_codings.values()):
        parts = []
        for factor in subterm.factors:
            name, known = factor.name(), info.factor_infos[factor]
            contrast = subterm.contrast_matrices.get(factor)
            term = MatchableTerm(learned=(np.nan,) if _TRANSFORM.search(name) else _unrecorded(name))
            if "(" in name and not _unrecorded(name):
                trial = _made_up_rows(name) if frame is None else frame
                term = replace(term, evaluate=partial(factor.eval, known.state), trial=trial)
            parts.append(_Part(name, known.categories, contrast and LevelCoding.of(contrast.matrix), term))
        products.append((subterm.num_columns, parts))
    spans = [name for name, span in info.term_name_slices.items() for _ in range(span.start, span.stop)]
    return _restate(info.column_names, spans, products)


def matchable_from_formulaic(spec: Any) -> MatchableDesign:
    """Restate a ``formulaic.ModelSpec``."""
    products = []
    for row in spec.structure:
        # formulaic does not say which of a span's columns each of its products made, so they count as one.
        parts = []
        for item in (item for scoped in row.scoped_terms for item in scoped.factors):
            name, factor = item.factor.expr, spec.factor_contrasts.get(item.factor.factor)
            if factor:
                contrast = LevelCoding.of(np.asarray(factor.get_coding_matrix(item.reduced), dtype=float))
                parts.append(_Part(name, factor.levels, contrast, MatchableTerm(learned=_unrecorded(name))))
            else:
                states = [state for code, state in spec.transform_state.items() if code in name]
                learned = _numbers(states) + _unrecorded(name)
                parts.append(_Part(name, None, None, MatchableTerm(learned=learned)))
        products.append((len(row.columns), parts))
    spans = [str(row.term) for row in spec.structure for _ in row.columns]
    return _restate(spec.column_names, ["Intercept" if span == "1" else span for span in spans], products)


def _restate(
    names: Sequence[str], spans: Sequence[str], products: Iterable[tuple[int, Sequence[_Part]]]
) -> MatchableDesign:
    """The design whose columns have these ``names`` and lie in these ``spans``. Its ``products`` come in
    order, each with its number of columns and the terms that it multiplies."""
    columns: list[MatchableColumn] = []
    terms = {}
    for width, parts in products:
        start, coded = len(columns), set()
        for name, levels, contrast, term in parts:
            if levels is not None and contrast is not None:
                has_every_level = contrast.dense is None and contrast.reference is None
                if not width or (has_every_level and not term.learned):
                    continue
                if f"{name}[T." in names[start]:
                    term = replace(term, reference=str(levels[int(contrast.matrix().sum(axis=1).argmin())]))
                else:
                    rows = map(tuple, contrast.matrix().round(9).tolist())
                    term = replace(term, contrast=dict(zip(map(str, levels), rows, strict=True)))
            terms[spelling(name)] = term
            coded.add(spelling(name))
        multiplied = frozenset(spelling(part.name) for part in parts)
        for j in range(start, start + width):
            columns.append(MatchableColumn(names[j], spans[j], multiplied, frozenset(coded)))
    return MatchableDesign(tuple(columns), terms)


def column_keys_of_terms(designs: Sequence[MatchableDesign], terms: Any) -> set[str]:
    """The keys of the columns that ``terms`` names, by their own names or by their spans'."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted:
        raise OptionError("terms is empty. Name a term, or leave terms out to compare them all.")
    known: dict[str, set[str]] = {}
    for design in designs:
        for column, key in zip(design.columns, design.keys, strict=True):
            for name in (column.span, column.name):
                known.setdefault(spelling(name.replace(" ", "")), set()).add(key)
    chosen: set[str] = set()
    for name in map(str, wanted):
        if (squeezed := spelling(name.replace(" ", ""))) not in known:
            names = list(dict.fromkeys(column.span for design in designs for column in design.columns))
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The terms are {', '.join(names[:10])}."
            raise OptionError(f"There is no term or column {name!r}. {hint}")
        chosen |= known[squeezed]
    return chosen


def mismatch_reason(first: MatchableDesign, second: MatchableDesign, key: str) -> str | None:
    """Why a coefficient that both fits have means different things in them, if it does."""
    for mine, theirs in ((first, second), (second, first)):
        column = mine.columns[mine.keys.index(key)]
        for name in sorted(column.coded | mine.origins(column)):
            term, other = mine.terms[name], theirs.terms.get(name)
            # Centring moves the origin and leaves the slope as it is.
            if name in column.coded and re.fullmatch(r"center\([^()]*\)", name):
                continue
            constants, other_constants = mine.constants.get(name), theirs.constants.get(name)
            if constants and other_constants and not constants.matches(other_constants):
                return f"{name} was given different constants. Give both the same"
            if other is None:
                name, other = _counterpart(name, mine, theirs)
            if other is not None and not term.matches(other):
                return _reason(name, term, other) if mine is first else _reason(name, other, term)
    return None


def _counterpart(
    name: str, mine: MatchableDesign, theirs: MatchableDesign
) -> tuple[str, MatchableTerm | None]:
    """The term that the other fit has in place of this one, such as log(x) for x, with the variable that both
    read. If there is none, the term's own name and None."""
    variable = _variable(name)
    for other_name, term in theirs.terms.items():
        if other_name not in mine.terms and _variable(other_name) == variable:
            return variable, term if term.has_levels else MatchableTerm(learned=(np.nan,))
    return name, None


def _reason(name: str, first: MatchableTerm, second: MatchableTerm) -> str:
    if re.match(r"(s|bins)\(", name):
        return (
            f"{name} took another shape in each. Give both the same, as in bins(x, cuts=[...]) or "
            "bs(x, knots=..., lower_bound=..., upper_bound=...), or fit once with groups="
        )
    if first.reference is not None and second.reference is not None and first.reference != second.reference:
        return (
            f"{name} has the reference level {first.reference!r} in one and {second.reference!r} in the "
            f"other. Give both the same, as in C({spelt(_variable(name))}, Treatment({first.reference!r}))"
        )
    if first.has_levels and second.has_levels and not first.learned + second.learned:
        return f"{name} is coded with different contrasts or levels. Give both the same"
    return (
        f"{name} is transformed differently, or by numbers learned from different rows. Write the same "
        "numbers into both formulas, as in I((x - 40) / 10) or bs(x, knots=..., lower_bound=..., "
        "upper_bound=...), or fit once with groups="
    )


def _variable(name: str) -> str:
    """The first data column in a term's name."""
    match = _VARIABLE.search(name)
    return name if match is None else match[1] or match[2]


def _learned(expression: Expression) -> tuple[float, ...]:
    """The means, variances and knots that an expression's transforms learned from the rows."""
    states: list[Any] = []
    for step in expression.steps:
        state = expression.states.get(step.index, {})
        if "squares" in state:
            states.append([state.get("mean"), state["squares"] / state["count"]])
        elif step.kind in ("cr", "cc"):
            states += map(state.get, ("lower_bound", "knots", "upper_bound", "constraints"))
        else:
            states.append(state["knots"] if step.kind == "bs" else sorted(state.items()))
    return _numbers(states)


def _evaluate(expression: Expression, data: Any) -> Any:
    return expression.evaluate(as_frame(data).__getitem__)


def _made_up_rows(name: str) -> pd.DataFrame:
    """Values of a term's variables, within its bounds if it states them: patsy's bs() takes no others."""
    bounds = dict(re.findall(r"(lower|upper)_bound=(-?\d+\.?\d*)[,)]", name))
    values = np.linspace(float(bounds.get("lower", 0)), float(bounds.get("upper", 1)), _TRIAL_ROWS)
    # A later name may be a constant of the caller's, which is better not hidden unless a transform needs it.
    variables = [quoted or bare for quoted, bare in _VARIABLE.findall(name)]
    if not _TRANSFORM.search(name):
        variables = variables[:1]
    return pd.DataFrame({variable: np.roll(values, 100 * at) for at, variable in enumerate(variables)})


def _unrecorded(name: str) -> tuple[float, ...]:
    """NaN, which matches nothing, if the expression summarises the rows and no one kept the result."""
    return (np.nan,) if _SUMMARY.search(name) else ()


def _numbers(value: Any) -> tuple[float, ...]:
    """All the numbers in some nested lists, dicts and arrays, in order."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return tuple(number for item in value for number in _numbers(item))
    array = np.asarray(value)
    return tuple(array.astype(float).ravel().tolist()) if array.dtype.kind in "biufMm" else ()
