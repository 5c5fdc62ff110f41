"""What each coefficient means, so that the coefficients of two fits are matched only if they mean the same.

In ``y ~ center(x) * g`` the intercept is the response at the mean of x and the reference level of g, and the
slope of x is the slope at that level. So a coefficient depends on how its own factors are coded, and on the
origins of the factors in the terms that it is marginal to.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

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

_VARIABLE = re.compile(r"""Q\(['"](.+?)['"]\)|(?<![\w.])(?!np\.|pd\.)([^\W\d]\w*)(?!\w|\(|=[^=])""")
_COLON = re.compile(r":(?![^\[(]*[\])])")
_SUMMARY = re.compile(r"\b(mean|std|var|min|max|median|quantile|percentile|rank|qcut|zscore)\(")
_TRANSFORM = re.compile(rf"\b({'|'.join(TRANSFORMS)})\(")
# Enough rows to fall between any two knots of a usual spline.
_TRIAL_ROWS = 1_000


@dataclass(frozen=True)
class FactorCoding:
    """A factor's ``reference`` level or other ``contrast`` (a row a level), and the numbers that it
    ``learned`` from the rows.

    patsy keeps what it learned private, so its factors are judged by what ``evaluate`` gives for some
    ``trial`` rows.
    """

    reference: str | None = None
    contrast: Mapping[str, tuple[float, ...]] | None = None
    learned: tuple[float, ...] = ()
    evaluate: Callable[[pd.DataFrame], Any] | None = None
    trial: pd.DataFrame | None = None

    def matches(self, other: "FactorCoding") -> bool:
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
    builder = _CodingBuilder(layout.columns, [t.name for t in layout.spans for _ in range(t.start, t.stop)])
    for product in layout.products:
        parts: list[_Part] = []
        for code, contrast in product.items():
            expression, levels = layout.terms[code].expression, layout.terms[code].levels
            knots = layout.terms[code].learned_numbers
            coding = FactorCoding(
                learned=_learned(expression) + knots, evaluate=partial(_evaluate, expression)
            )
            parts.append((expression.name, levels, contrast, coding))
        builder.add(math.prod(layout.widths(product)), parts)
    constants = {
        spelling(e.name): FactorCoding(learned=_numbers(sorted(e.constants.items())))
        for e in layout.expressions
    }
    return replace(builder.coding(), constants=constants)


def patsy_coding(info: Any, data: Any = None) -> Coding:
    """The coding of a ``patsy.DesignInfo``, which was learned from ``data`` if the fit kept them."""
    terms = [name for name, span in info.term_name_slices.items() for _ in range(span.start, span.stop)]
    builder = _CodingBuilder(info.column_names, terms)
    frame = data.iloc[:: len(data) // _TRIAL_ROWS + 1] if isinstance(data, pd.DataFrame) else data
    for subterm in (subterm for subterms in info.term_codings.values() for subterm in subterms):
        parts: list[_Part] = []
        for factor in subterm.factors:
            name, known = factor.name(), info.factor_infos[factor]
            contrast = subterm.contrast_matrices.get(factor)
            coding = FactorCoding(learned=(np.nan,) if _TRANSFORM.search(name) else _unrecorded(name))
            if "(" in name and not _unrecorded(name):
                trial = _made_up_rows(name) if frame is None else frame
                coding = replace(coding, evaluate=partial(factor.eval, known.state), trial=trial)
            parts.append((name, known.categories, contrast and LevelCoding.of(contrast.matrix), coding))
        builder.add(subterm.num_columns, parts)
    return builder.coding()


def formulaic_coding(spec: Any) -> Coding:
    """The coding of a ``formulaic.ModelSpec``."""
    terms = [str(row.term) for row in spec.structure for _ in row.columns]
    builder = _CodingBuilder(spec.column_names, ["Intercept" if term == "1" else term for term in terms])
    for row in spec.structure:
        # formulaic does not say which of a term's columns each of its products made, so they count as one.
        parts: list[_Part] = []
        for item in (item for scoped in row.scoped_terms for item in scoped.factors):
            name, state = item.factor.expr, spec.factor_contrasts.get(item.factor.factor)
            states = [value for code, value in spec.transform_state.items() if code in name and not state]
            contrast = state and LevelCoding.of(
                np.asarray(state.get_coding_matrix(item.reduced), dtype=float)
            )
            coding = FactorCoding(learned=_numbers([states, _unrecorded(name)]))
            parts.append((name, state and state.levels, contrast, coding))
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
    found = _VARIABLE.search(name)
    return name if found is None else found[1] or found[2]


# A factor's name, levels and contrast, and what it learned.
_Part = tuple[str, Sequence[Any] | None, LevelCoding | None, FactorCoding]


class _CodingBuilder:
    """Collects a design's products of factors, in order."""

    def __init__(self, names: Sequence[str], terms: Sequence[str]) -> None:
        self.names, self.terms = names, terms
        self.columns: list[CodedColumn] = []
        self.factors: dict[str, FactorCoding] = {}

    def add(self, width: int, parts: Sequence[_Part]) -> None:
        start, coded = len(self.columns), set()
        for name, levels, contrast, coding in parts:
            if levels is not None and contrast is not None:
                if not width or (
                    contrast.dense is None and contrast.reference is None and not coding.learned
                ):
                    continue
                if f"{name}[T." in self.names[start]:
                    coding = replace(
                        coding, reference=str(levels[int(contrast.matrix().sum(axis=1).argmin())])
                    )
                else:
                    rows = map(tuple, contrast.matrix().round(9).tolist())
                    coding = replace(coding, contrast=dict(zip(map(str, levels), rows, strict=True)))
            self.factors[spelling(name)] = coding
            coded.add(spelling(name))
        factors = frozenset(spelling(part[0]) for part in parts)
        self.columns += [
            CodedColumn(self.names[j], self.terms[j], factors, frozenset(coded))
            for j in range(start, start + width)
        ]

    def coding(self) -> Coding:
        return Coding(tuple(self.columns), self.factors)


def _learned(expression: Expression) -> tuple[float, ...]:
    states: list[Any] = []
    for step in expression.steps:
        state = expression.states.get(step.index, {})
        if "squares" in state:
            states.append([state.get("mean"), state["squares"] / state["count"]])
        elif step.kind in ("cr", "cc"):
            states.append(
                [state.get(name) for name in ("lower_bound", "knots", "upper_bound", "constraints")]
            )
        else:
            states.append(state["knots"] if step.kind == "bs" else sorted(state.items()))
    return _numbers(states)


def _evaluate(expression: Expression, data: Any) -> Any:
    return expression.evaluate(as_frame(data).__getitem__)


def _made_up_rows(name: str) -> pd.DataFrame:
    """Values of a factor's variables, within its bounds if it states them: patsy's bs() takes no others."""
    bounds = dict(re.findall(r"(lower|upper)_bound=(-?\d+\.?\d*)[,)]", name))
    values = np.linspace(float(bounds.get("lower", 0)), float(bounds.get("upper", 1)), _TRIAL_ROWS)
    # A later name may be a constant of the caller's, which is better not hidden unless a transform needs it.
    found = _VARIABLE.findall(name)[: None if _TRANSFORM.search(name) else 1]
    return pd.DataFrame(
        {quoted or bare: np.roll(values, 100 * at) for at, (quoted, bare) in enumerate(found)}
    )


def _unrecorded(name: str) -> tuple[float, ...]:
    """NaN, which matches nothing, if the expression summarises the rows and no one kept the result."""
    return (np.nan,) if _SUMMARY.search(name) else ()


def _numbers(value: Any) -> tuple[float, ...]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return tuple(number for item in value for number in _numbers(item))
    array = np.asarray(value)
    return tuple(array.astype(float).ravel().tolist()) if array.dtype.kind in "biufMm" else ()
