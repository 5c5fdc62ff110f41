"""One expression of a formula, with everything that it needs besides the rows.

``bs(np.log(age / k), df=4)`` is held as the code ``_step(0, np.log(Q('age') / _given('k')), df=4)``, the
constant k, and one step, which has the knots once they are learned. Every name was resolved at the fit, so
new data can never be mistaken for a variable of the caller's, or the other way round.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.encoding.labels import Labels, refuse_spoilt_numbers
from mmstats.encoding.table import FrameRows, all_finite, infinite, kind_of, to_numbers
from mmstats.errors import FormulaError, MMStatsError
from mmstats.formula.transforms import STATISTICS, TRANSFORMS, State, Transform, own_transform
from mmstats.formula.vocabulary import COLUMN, FUNCTIONS, GIVEN, MODULES, STEP, VALUES

# NumPy's C code imports through the builtins of whoever calls it. A saved expression cannot name __import__.
_ENVIRONMENT = {"__builtins__": {"__import__": __import__}, **FUNCTIONS, **VALUES, **MODULES}
_ARITHMETIC = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.unaryop, ast.cmpop),
    *(ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow, ast.BitAnd, ast.BitOr),
)
NOT_FINITE = "Correct those rows or change the expression; np.log1p(x), for one, allows zeros."


@dataclass(frozen=True, eq=False)
class Learned:
    """A call of a transform that learns from the rows. ``state`` is None until it has."""

    kind: str
    state: State | None = None


class _Unlearned(Exception):
    """Stops an evaluation at the first step that has yet to learn, and carries that step's arguments."""

    def __str__(self) -> str:
        return "it has no values to learn from"


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<formula>", "eval")


def _is_step(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == STEP


@lru_cache(maxsize=1024)
def _fixed_parts(code: str) -> tuple[str, ...]:
    """The code itself if it learns nothing, or else what its innermost steps learn from."""
    steps = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call) and _is_step(node)]
    inputs = [step.args[1] for step in steps]
    return tuple(ast.unparse(node) for node in inputs if not any(map(_is_step, ast.walk(node)))) or (code,)


@lru_cache(maxsize=1024)
def _rowwise(code: str) -> bool:
    for node in ast.walk(ast.parse(code, mode="eval")):
        if isinstance(node, ast.Attribute):
            function = getattr(np, node.attr, None) if ast.unparse(node.value) == "np" else None
            if not isinstance(function, np.ufunc) or function.signature:
                return False
        elif not isinstance(node, _ARITHMETIC) or getattr(node, "id", "") in ("c", "str"):
            return False
    return True


@dataclass(frozen=True, eq=False)
class Expression:
    """``column`` is set if it is just that column. ``may_lack`` has the x of x.fillna(0) and the like."""

    name: str
    code: str
    columns: tuple[str, ...]
    column: str | None = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, Any] = field(default_factory=dict)
    steps: tuple[Learned, ...] = ()
    may_lack: tuple[str, ...] = ()

    def __deepcopy__(self, memo: Any) -> "Expression":
        # Nothing here changes, and the caller's objects may not allow copying.
        return self

    @property
    def rowwise(self) -> bool:
        """Whether its form alone shows that it treats each row by itself."""
        return not self.functions and all(map(np.isscalar, self.constants.values())) and _rowwise(self.code)

    def values(self, table: FrameRows, as_labels: bool | None = None) -> Floats | Labels:
        """Numbers (a vector or a matrix) or labels: whichever is asked for, or else whichever they are."""
        if self.column is not None:
            as_labels = not table.types[self.column].numeric if as_labels is None else as_labels
            return table.labels(self.column) if as_labels else table.numbers(self.column)
        with self._explained(table):
            result = self._rows(self.run(table), len(table))
            if isinstance(result, np.ndarray):
                if as_labels:
                    raise ValueError("a factor must be a single column")
                return result
            if as_labels is None:
                as_labels = kind_of(result) not in ("integer", "number")
            return Labels.read(result, self.name) if as_labels else to_numbers(result, self.name)

    def numbers(self, table: FrameRows) -> Floats:
        """The values as numbers, some of which may be NaN."""
        values = self.values(table, as_labels=False) if len(table) else np.empty(0)
        assert isinstance(values, np.ndarray)
        if self.column is None and not all_finite(values):
            table.refuse(infinite(values), f"{self.name} is infinite or huge", NOT_FINITE)
        return values

    def vector(self, table: FrameRows) -> Floats:
        """The values as one number a row."""
        values = self.numbers(table)
        if values.ndim > 1:
            raise FormulaError(
                f"{self.name} must be one column. Write two counts as successes + failures ~ x."
            )
        return values

    def labels(self, table: FrameRows) -> Labels:
        """The values as labels."""
        values = (
            self.values(table, as_labels=True) if len(table) else Labels(np.empty(0, np.intp), pd.Index([]))
        )
        assert isinstance(values, Labels)
        return values

    def undefined(self, table: FrameRows) -> Bools:
        """The rows where it has no value, such as the log of a negative, whatever its steps may learn."""
        found = np.zeros(len(table), dtype=bool)
        if not len(table) or (self.may_lack and self.steps):
            return found
        with self._explained(table):
            for code in _fixed_parts(self.code):
                result = self._rows(self.run(table, code), len(table))
                found |= np.asarray(pd.isna(result)).reshape(len(table), -1).any(axis=1)
        return found

    def summarise(self, table: FrameRows, weights: Floats) -> tuple[int, Any] | None:
        """The next step that has to learn, and its summary of these rows. None if there is none."""
        with self._explained(table):
            try:
                self.run(table)
            except _Unlearned as stop:
                at, args, options = stop.args
                kind, values = self.steps[at].kind, np.asarray(args[0])
                if values.dtype.kind == "f":
                    # In x.fillna(x.median()), the median is that of the values that are there.
                    skipped = np.isnan(values) & bool(self.may_lack and values.ndim == 1)
                    problem = f"The input of {kind}() in {self.name} is not finite"
                    table.refuse(~np.isfinite(values) & ~skipped, problem, NOT_FINITE)
                    if skipped.all():
                        return None
                    if skipped.any():
                        args, weights = (values[~skipped], *args[1:]), weights[~skipped]
                elif values.dtype.kind not in "iub" and kind not in ("min", "max", *self.functions):
                    raise TypeError(f"{kind}() takes numbers") from None
                return at, self._transform(at).summarise(weights, *args, **options)
        return None

    def learned(self, at: int, summaries: Sequence[Any]) -> "Expression":
        """The same expression once a step has learned from all partitions."""
        with self._explained(None):
            step = Learned(self.steps[at].kind, self._transform(at).learn(summaries))
        return replace(self, steps=(*self.steps[:at], step, *self.steps[at + 1 :]))

    def run(self, table: FrameRows, code: str | None = None) -> Any:
        """Whatever the code, or a part of it, gives."""
        given = {**self.constants, **self.functions}
        hooks = {COLUMN: table.series, GIVEN: given.__getitem__, STEP: self._step}
        return eval(_compiled(code or self.code), _ENVIRONMENT | hooks)

    def _transform(self, at: int) -> Transform:
        kind = self.steps[at].kind
        return (
            own_transform(self.functions[kind]) if kind in self.functions else (TRANSFORMS | STATISTICS)[kind]
        )

    def _step(self, at: int, /, *args: Any, **options: Any) -> Any:
        if self.steps[at].state is None:
            raise _Unlearned(at, args, options)
        return self._transform(at).apply(self.steps[at].state, *args, **options)

    def _rows(self, result: Any, count: int) -> pd.Series | Floats:
        """A result as a Series, or as a matrix of two or more columns."""
        if not isinstance(result, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            result = np.atleast_1d(result)
            result = result[:, 0] if result.shape[1:] == (1,) else result
        if len(result) != count or result.ndim > 2 or not result.size:
            raise ValueError(f"it must give one value for each of the {count:,} rows")
        if result.dtype.kind == "c":
            raise ValueError("it gives complex numbers")
        return np.asarray(result, dtype=float) if result.ndim == 2 else pd.Series(result, copy=False)

    @contextmanager
    def _explained(self, table: FrameRows | None) -> Iterator[None]:
        """Turn whatever the user's code raises into an error that names the expression."""
        try:
            with np.errstate(all="ignore"):
                yield
        except MMStatsError:
            raise
        except Exception as error:
            text = [name for name in self.columns if table and table.types[name].kind == "label"]
            if table and text:
                refuse_spoilt_numbers(table.labels(text[0]).seen(), text[0])
            advice = f" Note that column {text[0]!r} holds labels, not numbers." if text else ""
            for name, value in self.constants.items():
                if (
                    table
                    and isinstance(value, np.ndarray | pd.Series | list)
                    and len(value) == len(table.frame)
                ):
                    advice = f" If {name!r} has a value for each row, make it a column of the data."
            raise FormulaError(
                f"{self.name} cannot be evaluated: {str(error).rstrip('.')}.{advice}"
            ) from error
