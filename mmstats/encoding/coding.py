"""What each coefficient means, so that the coefficients of two fits are matched only if they mean the same.

In ``y ~ center(x) * g`` the intercept is the response at the mean of x and the reference level of g, and the
slope of x is the slope at that level. So a coefficient depends on how its own factors are coded, and on the
origins of the factors in the terms that it is marginal to.
"""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.factors import Factor
from mmstats.encoding.layout import Layout
from mmstats.errors import OptionError

_FIRST_VARIABLE = re.compile(r"""Q\(['"](.+?)['"]\)|(?<![\w.])(?!np\.|pd\.)([^\W\d]\w*)(?!\w|\(|=[^=])""")
_COLON = re.compile(r":(?![^\[(]*[\])])")
_SUMMARY = re.compile(r"\b(mean|std|var|min|max|median|quantile|percentile|rank|qcut|zscore)\(")


@dataclass(frozen=True)
class FactorCoding:
    """A factor's ``reference`` level or other ``contrast`` (a row a level), and the numbers that it
    ``learned`` from the rows."""

    reference: str | None = None
    contrast: Mapping[str, tuple[float, ...]] | None = None
    learned: tuple[float, ...] = ()

    def matches(self, other: "FactorCoding") -> bool:
        return (
            (self.reference, self.contrast) == (other.reference, other.contrast)
            and len(self.learned) == len(other.learned)
            and np.allclose(self.learned, other.learned, rtol=1e-9, atol=1e-12)
        )

    @property
    def has_levels(self) -> bool:
        return self.reference is not None or self.contrast is not None


@dataclass(frozen=True)
class CodedColumn:
    """``coded`` holds those of the column's ``factors`` that do not have a column for every level."""

    name: str
    term: str
    factors: frozenset[str] = frozenset()
    coded: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Coding:
    """The columns of a fit, the factors that they are made of, and the caller's ``constants`` in each
    factor, where the fit kept them."""

    columns: tuple[CodedColumn, ...]
    factors: Mapping[str, FactorCoding] = field(default_factory=dict)
    constants: Mapping[str, FactorCoding] = field(default_factory=dict)

    @cached_property
    def keys(self) -> list[str]:
        """The columns' names, spelt so that two fits agree on them."""
        return [spelling(column.name) for column in self.columns]

    def origins(self, column: CodedColumn) -> set[str]:
        """The factors at whose zero or reference level the column's coefficient is measured."""
        above = {other.coded for other in self.columns if column.coded <= other.factors}
        return {factor for coded in above for factor in coded - column.factors}


def spelling(name: str) -> str:
    """One spelling for a:b and b:a, for g and C(g), and for the constant.

    >>> spelling("x:C(g)[T.b]"), spelling("const")
    ('g[T.b]:x', 'Intercept')
    """
    parts = (re.sub(r"^C\((\w+)\)", r"\1", part) for part in _COLON.split(name))
    return "Intercept" if name == "const" else ":".join(sorted(parts))


def plain_coding(names: Iterable[object]) -> Coding:
    """Columns of which only the names are known."""
    return Coding(tuple(CodedColumn(str(name), re.sub(r"\[[^\]]*\]", "", str(name))) for name in names))


def layout_coding(layout: Layout) -> Coding:
    """The coding of one of our designs."""
    builder = _Builder(layout.columns, [t.name for t in layout.terms for _ in range(t.start, t.stop)])
    for block in layout.blocks:
        factors = [layout.factors[code] for code in block.factors]
        builder.add(
            int(np.prod(layout.widths(block))),
            [
                (f.expression.name, f.levels, c, _learned(f))
                for f, c in zip(factors, block.contrasts, strict=True)
            ],
        )
    constants = {spelling(e.name): FactorCoding(learned=_numbers(e.constants)) for e in layout.expressions}
    return replace(builder.coding(), constants=constants)


def patsy_coding(info: Any) -> Coding:
    """The coding of a ``patsy.DesignInfo``."""
    terms = [name for name, span in info.term_name_slices.items() for _ in range(span.start, span.stop)]
    builder = _Builder(info.column_names, terms)
    for subterm in (subterm for subterms in info.term_codings.values() for subterm in subterms):
        parts = []
        for factor in subterm.factors:
            known, contrast = info.factor_infos[factor], subterm.contrast_matrices.get(factor)
            states = [_patsy_state(vars(step)) for step in known.state.get("transforms", {}).values()]
            learned = _numbers([states, _unrecorded(factor.name())])
            parts.append((factor.name(), known.categories, contrast and contrast.matrix, learned))
        builder.add(subterm.num_columns, parts)
    return builder.coding()


def formulaic_coding(spec: Any) -> Coding:
    """The coding of a ``formulaic.ModelSpec``."""
    terms = [str(row.term) for row in spec.structure for _ in row.columns]
    builder = _Builder(spec.column_names, ["Intercept" if term == "1" else term for term in terms])
    for row in spec.structure:
        # formulaic does not say which of a term's columns each of its blocks made, so they count as one.
        parts: list[_Part] = []
        for item in (item for scoped in row.scoped_terms for item in scoped.factors):
            name, state = item.factor.expr, spec.factor_contrasts.get(item.factor.factor)
            states = [value for code, value in spec.transform_state.items() if code in name and not state]
            matrix = state and np.asarray(state.get_coding_matrix(item.reduced), dtype=float)
            parts.append((name, state and state.levels, matrix, _numbers([states, _unrecorded(name)])))
        builder.add(len(row.columns), parts)
    return builder.coding()


def chosen_columns(codings: Sequence[Coding], terms: Any) -> set[str]:
    """The keys of the columns that ``terms`` names, by their own names or by their terms'."""
    wanted = list(terms) if isinstance(terms, Iterable) and not isinstance(terms, str) else [terms]
    if not wanted:
        raise OptionError("terms is empty. Name a term, or leave terms out to compare them all.")
    known: dict[str, set[str]] = {}
    for coding in codings:
        for column, key in zip(coding.columns, coding.keys, strict=True):
            for name in (column.term, column.name):
                known.setdefault(spelling(name.replace(" ", "")), set()).add(key)
    chosen: set[str] = set()
    for name in map(str, wanted):
        if (squeezed := spelling(name.replace(" ", ""))) not in known:
            names = list(dict.fromkeys(column.term for coding in codings for column in coding.columns))
            close = difflib.get_close_matches(name, names, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The terms are {', '.join(names[:10])}."
            raise OptionError(f"There is no term or column {name!r}. {hint}")
        chosen |= known[squeezed]
    return chosen


def clash(first: Coding, second: Coding, key: str) -> str | None:
    """Why a coefficient that both fits have means different things in them, if it does."""
    for mine, theirs in ((first, second), (second, first)):
        column = mine.columns[mine.keys.index(key)]
        for name in sorted(column.coded | mine.origins(column)):
            coding, other = mine.factors[name], theirs.factors.get(name)
            # Centring moves the origin and leaves the slope as it is.
            if name in column.coded and re.fullmatch(r"center\([^()]*\)", name):
                continue
            given, rival = mine.constants.get(name), theirs.constants.get(name)
            if given and rival and not given.matches(rival):
                return f"{name} was given different constants. Give both the same"
            if other is None:
                name, other = _recoded(name, mine, theirs)
            if other is not None and not coding.matches(other):
                return _reason(name, *((coding, other) if mine is first else (other, coding)))
    return None


def _recoded(name: str, mine: Coding, theirs: Coding) -> tuple[str, FactorCoding | None]:
    """The factor, if any, that the other fit has in place of this one."""
    variable = _variable(name)
    for rival, coding in theirs.factors.items():
        if rival not in mine.factors and _variable(rival) == variable:
            return variable, coding if coding.has_levels else FactorCoding(learned=(np.nan,))
    return name, None


def _reason(name: str, first: FactorCoding, second: FactorCoding) -> str:
    if first.reference is not None and second.reference is not None and first.reference != second.reference:
        return (
            f"{name} has the reference level {first.reference!r} in one and {second.reference!r} in the "
            f"other. Give both the same, as in C({_variable(name)}, Treatment({first.reference!r}))"
        )
    if first.has_levels and second.has_levels and not first.learned + second.learned:
        return f"{name} is coded with different contrasts or levels. Give both the same"
    return (
        f"{name} is transformed differently, or by numbers learned from different rows. Write the same "
        "numbers into both formulas, as in I((x - 40) / 10) or bs(x, knots=..., lower_bound=..., "
        "upper_bound=...), or fit once with groups="
    )


def _variable(name: str) -> str:
    found = _FIRST_VARIABLE.search(name)
    return name if found is None else found[1] or found[2]


# A factor's name, levels and contrast matrix, and the numbers that it learned.
_Part = tuple[str, Sequence[Any] | None, Floats | None, tuple[float, ...]]


class _Builder:
    """Collects a design's blocks of columns, in order."""

    def __init__(self, names: Sequence[str], terms: Sequence[str]) -> None:
        self.names, self.terms = names, terms
        self.columns: list[CodedColumn] = []
        self.factors: dict[str, FactorCoding] = {}

    def add(self, width: int, parts: Sequence[_Part]) -> None:
        start, coded = len(self.columns), set()
        for name, levels, matrix, learned in parts:
            if levels is None or matrix is None:
                coding = FactorCoding(learned=learned)
            elif not width or (np.array_equal(matrix, np.eye(len(levels))) and not learned):
                continue
            elif f"{name}[T." in self.names[start]:
                coding = FactorCoding(str(levels[int(np.argmin(matrix.sum(axis=1)))]), learned=learned)
            else:
                rows = map(tuple, matrix.round(9).tolist())
                coding = FactorCoding(None, dict(zip(map(str, levels), rows, strict=True)), learned)
            self.factors[spelling(name)] = coding
            coded.add(spelling(name))
        factors = frozenset(spelling(part[0]) for part in parts)
        self.columns += [
            CodedColumn(self.names[j], self.terms[j], factors, frozenset(coded))
            for j in range(start, start + width)
        ]

    def coding(self) -> Coding:
        return Coding(tuple(self.columns), self.factors)


def _learned(factor: Factor) -> tuple[float, ...]:
    states: list[Any] = []
    for step in factor.expression.steps:
        state = step.state or {}
        if "squares" in state:
            spread = step.kind not in ("center", "mean")
            states.append([state["mean"], state["squares"] / state["count"] if spread else None])
        elif step.kind in ("cr", "cc"):
            states.append(
                [state.get(name) for name in ("lower_bound", "knots", "upper_bound", "constraints")]
            )
        else:
            states.append(state["knots"] if step.kind == "bs" else state)
    return _numbers(states)


def _patsy_state(state: Mapping[str, Any]) -> Any:
    """The same numbers as `_learned` gives for the same transform."""
    if "_sum" in state:
        return state["_sum"] / state["_count"]
    if "current_M2" in state:
        return [state["current_mean"], state["current_M2"] / state["current_n"]]
    return [state["_all_knots"], state.get("_constraints")] if "_all_knots" in state else state


def _unrecorded(name: str) -> float | None:
    """NaN, which matches nothing, if the expression summarises the rows and no one kept the result."""
    return np.nan if _SUMMARY.search(name) else None


def _numbers(value: Any) -> tuple[float, ...]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return tuple(number for item in value for number in _numbers(item))
    array = np.asarray(value)
    return tuple(array.astype(float).ravel().tolist()) if array.dtype.kind in "biufMm" else ()
