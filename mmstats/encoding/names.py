"""Decide, once, what each name in an expression means: a column, the caller's own, or one of ours."""

import ast
import builtins
import copy
import datetime
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import patsy

from mmstats.encoding.expressions import Expression, Learned
from mmstats.encoding.frames import no_such_column
from mmstats.encoding.table import FrameRows
from mmstats.errors import LimitError
from mmstats.formula.lexer import Source
from mmstats.formula.transforms import STATISTICS, TRANSFORMS
from mmstats.formula.vocabulary import COLUMN, CONTRASTS, FUNCTIONS, GIVEN, MEMBERS, MODULES, STEP, VALUES

_PLAIN = (
    *(Number, str, bytes, type(None), list, tuple, set, frozenset, dict, range, np.ndarray, np.generic),
    *(pd.Series, pd.Index, pd.Interval, pd.Period, datetime.date, datetime.timedelta),
)
_MISSING_AWARE = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"}
_FACTOR_ARGUMENTS = {"C": ("data", "contrast", "levels"), "factor": ("data", "levels")}
_INSTEAD = {
    "ns": "cr(x, df=4, constraints='center')",
    "s": "bs(x, df=5)",
    "rcs": "cr(x, df=4, constraints='center')",
    "relevel": "C(x, Treatment('reference level'))",
    "cut": "pd.cut(x, [0, 10, 20])",
    "interaction": "a:b",
    "cbind": "it on the left, as in cbind(successes, failures) ~ x",
    "offset": "it as a term of its own, as in y ~ x + offset(z)",
    **dict.fromkeys(_FACTOR_ARGUMENTS, "it outermost, as in C(x > 0)"),
}


@dataclass(frozen=True, eq=False)
class Feature:
    """An expression on the right of a formula, with what C() says about it.

    It is ``base`` to the power ``power``, which tells that x is marginal to I(x**2).
    """

    expression: Expression
    base: str
    power: int = 1
    categorical: bool = False
    contrast: Any = None
    levels: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # patsy's contrasts refuse to be pickled, though they hold only plain values.
        kind = type(self.contrast)
        if not kind.__module__.startswith("patsy"):
            return Feature, tuple(vars(self).values())
        return _with_contrast, (replace(self, contrast=None), kind, vars(self.contrast))


def _with_contrast(feature: Feature, kind: type, state: Mapping[str, Any]) -> Feature:
    contrast: Any = object.__new__(kind)
    vars(contrast).update(state)
    return replace(feature, contrast=contrast)


@dataclass(frozen=True)
class Scope:
    """The names that a formula can see."""

    columns: Collection[str]
    namespace: Mapping[str, Any]

    def expression(self, source: Source) -> Expression:
        """Compile a response or an offset."""
        return self.feature(source).expression

    def feature(self, source: Source) -> Feature:
        """Compile an expression, keeping apart the arguments of an outermost C()."""
        if source.column is not None:
            if source.column not in self.columns:
                raise source.error(no_such_column(source.column, self.columns))
            return Feature(
                Expression(source.name, source.code, (source.column,), source.column), source.column
            )
        try:
            return self._feature(ast.parse(source.code, mode="eval").body, source)
        except (SyntaxError, UnicodeError):
            message = (
                "This is not a valid expression. Join terms with +, and put a column name that has spaces or "
                "symbols in backticks, as in `unit price`."
            )
            raise source.error(message) from None
        except (RecursionError, MemoryError):
            raise LimitError(f"{source.name[:30]}... is too deeply nested. Compute it as a column.") from None

    def _feature(self, tree: ast.expr, source: Source) -> Feature:
        function = _dotted(tree.func) if isinstance(tree, ast.Call) else None
        if not isinstance(tree, ast.Call) or function not in _FACTOR_ARGUMENTS:
            base, power = _as_power(tree)
            return Feature(self._reading_rows(tree, source), base, power)
        names = _FACTOR_ARGUMENTS[function]
        given = dict(zip(names, tree.args, strict=False)) | {
            str(item.arg): item.value for item in tree.keywords
        }
        if (
            "data" not in given
            or len(given) != len(tree.args) + len(tree.keywords)
            or set(given) - set(names)
        ):
            raise source.error(f"Write {function}({', '.join(names)}); all but the first may be left out.")
        expression = self._reading_rows(given.pop("data"), source)
        options = {name: self._option(node, source) for name, node in given.items()}
        levels = options.get("levels")
        if levels is not None and (not np.iterable(levels) or pd.Index(list(levels)).has_duplicates):
            raise source.error("levels must be a list without repeats.")
        levels = None if levels is None else tuple(levels)
        return Feature(expression, source.code, 1, True, options.get("contrast"), levels)

    def _reading_rows(self, tree: ast.expr, source: Source) -> Expression:
        expression = _Resolver(self, source).compile(tree)
        if not expression.columns:
            name = next(iter(expression.constants), source.name)
            advice = " A variable outside the data cannot be a term: add it as a column."
            raise source.error(no_such_column(name, self.columns) + advice * bool(expression.constants))
        return expression

    def _option(self, tree: ast.expr, source: Source) -> Any:
        expression = _Resolver(self, source).compile(tree)
        if expression.columns:
            raise source.error(
                "The levels and the contrast cannot be computed from the data. Write them out."
            )
        try:
            return expression.run(FrameRows(pd.DataFrame()))
        except Exception as error:
            raise source.error(f"The levels or the contrast cannot be evaluated: {error}.") from error


def _dotted(node: ast.AST) -> str | None:
    """The text of a name such as np.log, or None for anything else."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _call(function: str, *args: Any) -> ast.Call:
    nodes = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Name(function, ast.Load()), nodes, [])


def _as_power(node: ast.expr) -> tuple[str, int]:
    """Read I(x**2), I(x * x), np.square(x) and np.power(x, 2) as ("x", 2)."""
    match node:
        case ast.Call(ast.Name("Q"), [ast.Constant(str(column))]):
            return column, 1
        case ast.Call(ast.Name("I"), [inner]):
            return _as_power(inner)
        case ast.Call(ast.Attribute(_, "square"), [inner]):
            base, power = _as_power(inner)
            return base, 2 * power
        case ast.BinOp(inner, ast.Pow(), ast.Constant(int(times) | float(times))) | ast.Call(
            ast.Attribute(_, "power"), [inner, ast.Constant(int(times) | float(times))]
        ) if times >= 1 and times % 1 == 0:
            base, power = _as_power(inner)
            return base, int(times) * power
        case ast.BinOp(left, ast.Mult(), right):
            (base, power), (other, more) = _as_power(left), _as_power(right)
            if base == other:
                return base, power + more
    return ast.unparse(node), 1


class _Resolver(ast.NodeTransformer):
    """Rewrites an expression into the form that ``Expression`` describes."""

    def __init__(self, scope: Scope, source: Source) -> None:
        self.scope = scope
        self.source = source
        self.local: set[str] = set()
        self.columns: list[str] = []
        self.may_lack: list[str] = []
        self.constants: dict[str, Any] = {}
        self.functions: dict[str, Any] = {}
        self.steps: list[Learned] = []

    def compile(self, tree: ast.expr) -> Expression:
        nodes = list(ast.walk(tree))
        self.local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.local |= {
            node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }
        code = ast.unparse(self.visit(tree))
        columns = tuple(dict.fromkeys(self.columns))
        column = columns[0] if columns and code == Source.of_column(columns[0]).code else None
        steps = tuple(self.steps)
        return Expression(
            self.source.name,
            code,
            columns,
            column,
            self.constants,
            self.functions,
            steps,
            tuple(dict.fromkeys(self.may_lack)),
        )

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self.resolve(node.id, called=False)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        dotted = _dotted(node)
        return self.resolve(dotted, called=False) if dotted else self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = _dotted(node.func)
        if name == COLUMN:
            return self.quoted_column(node)
        before = len(self.columns)
        function = self.resolve(name, called=True) if name else self.visit(node.func)
        method_of_rows = len(self.columns) > before
        owners = self.columns[before:]
        args = [self.visit(arg) for arg in node.args]
        if isinstance(function, ast.Attribute) and function.attr in _MISSING_AWARE:
            self.may_lack += owners or self.columns[before:]
        keywords = [self.visit(item) for item in node.keywords]
        kind = _dotted(function) or ""
        statistic = (name or "").rpartition(".")[2]
        if hasattr(self.functions.get(name or ""), "__patsy_stateful_transform__"):
            kind = name or ""
        elif isinstance(function, ast.Attribute) and function.attr in STATISTICS and method_of_rows:
            if args or any(item.arg != "ddof" for item in keywords):
                return ast.Call(function, args, keywords)
            kind, args = function.attr, [function.value]
            # pandas divides by n - 1, where NumPy divides by n.
            keywords = keywords or [ast.keyword("ddof", ast.Constant(1))] * (kind in ("std", "var"))
        elif statistic in STATISTICS and self.summarises(name, args, keywords) and len(self.columns) > before:
            del self.functions[name or ""]
            kind = statistic
        elif kind not in TRANSFORMS:
            return ast.Call(function, args, keywords)
        if not args:
            raise self.source.error(f"{kind}() needs a column as its first argument.")
        self.steps.append(Learned(kind))
        return ast.Call(ast.Name(STEP, ast.Load()), [ast.Constant(len(self.steps) - 1), *args], keywords)

    def summarises(self, name: str | None, args: list[ast.expr], keywords: list[ast.keyword]) -> bool:
        """Whether this is a call such as np.mean(x) or max(x)."""
        function = self.functions.get(name or "")
        known = function in (np.mean, np.var, np.std, np.min, np.median, np.max, min, max)
        return known and len(args) == 1 and not isinstance(args[0], ast.List | ast.Tuple) and not keywords

    def quoted_column(self, node: ast.Call) -> ast.expr:
        match node.args:
            case [ast.Constant(name)]:
                return self.column(str(name))
            case [ast.Name(variable)] if isinstance(self.scope.namespace.get(variable), str):
                return self.column(self.scope.namespace[variable])
        raise self.source.error("Q() takes the name of one column, as in Q('unit price').")

    def column(self, name: str) -> ast.expr:
        if name not in self.scope.columns:
            raise self.source.error(no_such_column(name, self.scope.columns))
        self.columns.append(name)
        return _call(COLUMN, name)

    def resolve(self, dotted: str, called: bool) -> ast.expr:
        """A column wins unless the name is being called; then the caller's names; then ours."""
        root, *rest = dotted.split(".")
        node: ast.expr
        if root in self.local:
            node = ast.Name(root, ast.Load())
        elif root in self.scope.columns and (not called or rest) and not (root in MODULES and rest):
            node = self.column(root)
        elif self.callers_own(root, called and not rest):
            node, rest = self.given(root, self.scope.namespace[root], rest)
        elif root in MODULES:
            node, rest = self.given(root, MODULES[root], rest)
        elif root in VALUES or (called and not rest and (root in FUNCTIONS or root in TRANSFORMS)):
            node = ast.Name(root, ast.Load())
        elif root in CONTRASTS or (called and not rest and hasattr(builtins, root)):
            node, rest = self.given(root, CONTRASTS.get(root) or getattr(builtins, root), rest)
        elif called and not rest:
            advice = (
                f"Write {_INSTEAD[root]}." if root in _INSTEAD else "Define it before the fit, or use np."
            )
            raise self.source.error(f"There is no function {root}() here. {advice}")
        else:
            name = dotted.rpartition(".")[0] if called else dotted
            raise self.source.error(no_such_column(name, self.scope.columns))
        for attribute in rest:
            node = ast.Attribute(node, attribute, ast.Load())
        return node

    def callers_own(self, name: str, called: bool) -> bool:
        if name not in self.scope.namespace or name in MODULES:
            return False
        value = self.scope.namespace[name]
        # math.log cannot take a column, so ours stands in for it.
        scalar_only = name in FUNCTIONS and getattr(value, "__module__", None) == "math"
        return not called or (callable(value) and name != "I" and not scalar_only)

    def given(self, name: str, value: Any, rest: list[str]) -> tuple[ast.expr, list[str]]:
        """Follow a dotted name as far as a constant or a function, so that no module has to be kept."""
        while rest and not isinstance(value, _PLAIN):
            for short, module in MODULES.items():
                if value is module and rest[0] in MEMBERS[short]:
                    return ast.Name(short, ast.Load()), rest
            if not hasattr(value, rest[0]):
                raise self.source.error(f"{name} has no attribute {rest[0]!r}.")
            name, value, rest = f"{name}.{rest[0]}", getattr(value, rest[0]), rest[1:]
        if isinstance(value, _PLAIN):
            self.constants[name] = copy.deepcopy(value)
            return _call(GIVEN, name), rest
        known = getattr(value, "__name__", "")
        if isinstance(known, str) and known in MEMBERS["np"] and value is getattr(np, known):
            return ast.Name("np", ast.Load()), [known]
        for short in TRANSFORMS:
            if value is getattr(patsy, short, None):
                return ast.Name(short, ast.Load()), rest
        self.functions[name] = value
        return _call(GIVEN, name), rest
