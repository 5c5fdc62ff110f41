"""Build an expression's tree, deciding once what each name means: a column, the caller's own, or ours."""

import ast
import builtins
import copy
import datetime
import difflib
import math
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import patsy

from mmstats.errors import MAX_DEPTH, LimitError
from mmstats.formula.contrasts import CONTRASTS, picklable
from mmstats.formula.expansion import TERM_FUNCTIONS, TermCall
from mmstats.formula.expression import Expression, mark_gap_tolerant, may_fill
from mmstats.formula.lexer import MARKER, Source, spelt
from mmstats.formula.transforms import STATISTICS, TRANSFORMS, is_stateful
from mmstats.formula.tree import (
    Attribute,
    Builtin,
    Call,
    ColumnRef,
    Constant,
    Given,
    Learned,
    Method,
    Opaque,
    Operator,
    Syntax,
    as_power,
    columns_in,
    depth,
    walk,
)
from mmstats.formula.vocabulary import BUILTINS, COMPARISONS, FUNCTIONS, MODULES, PYTHON, VALUES

_PLAIN = (
    *(Number, str, bytes, type(None), list, tuple, set, frozenset, dict, range, np.ndarray, np.generic),
    *(pd.Series, pd.Index, pd.Interval, pd.Period, datetime.date, datetime.timedelta),
)
_SYMBOLS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.FloorDiv: "//"},
    **{ast.Mod: "%", ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not", ast.And: "and", ast.Or: "or"},
    **{ast.USub: "negate", ast.UAdd: "plus", ast.Invert: "invert", ast.Not: "not", ast.Starred: "unpack"},
    **{ast.List: "list", ast.Tuple: "tuple", ast.Set: "set", ast.Subscript: "index", ast.IfExp: "if"},
}
_FACTOR_ARGUMENTS = {"C": ("data", "contrast", "levels"), "factor": ("data", "levels")}
_INSTEAD = {
    "ns": "cr(x, df=4, constraints='center')",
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
    """An expression on the right of a formula, with what C(), s() or bins() says about it.

    It is ``base`` to the power ``power``, which tells that x is marginal to I(x**2). Advice quotes it as
    it was ``typed``.
    """

    expression: Expression
    base: Hashable
    power: int = 1
    categorical: bool = False
    contrast: Any = None
    levels: tuple[Any, ...] | None = None
    typed: str = ""
    call: TermCall | None = None


def no_such_column(name: str, columns: Collection[str]) -> str:
    """The message for a column that is not there, with the nearest name that is."""
    folded = {column.casefold(): column for column in columns}
    nearest = difflib.get_close_matches(name.casefold()[:200], folded, n=1)
    if nearest:
        return f"The data have no column {name!r}. Did you mean {folded[nearest[0]]!r}?"
    shown = ", ".join(repr(column) for column in list(columns)[:8]) or "none"
    return f"The data have no column {name!r}. Their columns are {shown}{', ...' * (len(columns) > 8)}."


@dataclass(frozen=True)
class Scope:
    """The names that a formula can see."""

    columns: Collection[str]
    namespace: Mapping[str, Any]

    @property
    def shapers(self) -> list[str]:
        """Those of s and bins that the caller has not defined."""
        return [name for name in TERM_FUNCTIONS if not callable(self.namespace.get(name))]

    def expression(self, source: Source) -> Expression:
        """Compile a response or an offset."""
        feature = self.feature(source)
        if feature.call:
            raise source.error(f"{feature.call.function}() is for features, not for a response or an offset.")
        return feature.expression

    def feature(self, source: Source) -> Feature:
        """Compile an expression, keeping apart the arguments of an outermost C(), s() or bins()."""
        if source.column is not None:
            if source.column not in self.columns:
                raise source.error(no_such_column(source.column, self.columns))
            tree = ColumnRef(source.column)
            return Feature(Expression(source.name, tree), tree, typed=source.typed)
        try:
            python = ast.parse(source.code, mode="eval").body
            python = _Elementwise().visit(python) if MARKER in source.code else python
            feature = self._feature(python, source)
            column = feature.expression.column if feature.call else None
            return replace(feature, typed=source.typed if column is None else spelt(column))
        except (SyntaxError, UnicodeError):
            message = (
                "This is not a valid expression. Join terms with +, and put a column name that has spaces or "
                "symbols in backticks, as in `unit price`."
            )
            if re.search(r"%(in|/)?%|&&|\|\|", source.typed):
                message = (
                    "Write R's %%, %/%, && and || as %, //, & and |, and x %in% c(1, 2) as x.isin(c(1, 2))."
                )
            raise source.error(message) from None
        except (RecursionError, MemoryError):
            raise LimitError(f"{source.name[:30]}... is too deeply nested. Compute it as a column.") from None

    def _feature(self, tree: ast.expr, source: Source) -> Feature:
        function = (_dotted(tree.func) if isinstance(tree, ast.Call) else None) or ""
        names = _FACTOR_ARGUMENTS.get(function) or (
            TERM_FUNCTIONS[function].arguments() if function in self.shapers else None
        )
        if not isinstance(tree, ast.Call) or names is None:
            expression = self._reading_rows(tree, source)
            return Feature(expression, *as_power(expression.tree))
        given = dict(zip(names, tree.args, strict=False))
        given |= {str(item.arg): item.value for item in tree.keywords}
        if "data" not in given or len(given) != len(tree.args + tree.keywords) or set(given) - set(names):
            raise source.error(f"Write {function}({', '.join(names)}); all but the first may be left out.")
        data, is_shaped = given.pop("data"), function in TERM_FUNCTIONS
        as_factor = is_shaped and isinstance(data, ast.Call) and _dotted(data.func) in _FACTOR_ARGUMENTS
        inner = self._feature(data, source) if as_factor else Feature(self._reading_rows(data, source), None)
        options = {name: self._option(node, source) for name, node in given.items()}
        if is_shaped:
            try:
                call = TERM_FUNCTIONS[function].read(
                    {name: value for name, value in options.items() if value is not None}
                )
            except (ValueError, TypeError) as error:
                raise source.error(str(error)) from None
            expression = replace(inner.expression, keeps_gaps=True)
            return replace(inner, expression=expression, base=source.code, contrast=None, call=call)
        levels = options.get("levels")
        if levels is not None and (not np.iterable(levels) or pd.Index(list(levels)).has_duplicates):
            raise source.error("levels must be a list without repeats.")
        levels = None if levels is None else tuple(levels)
        return Feature(inner.expression, source.code, 1, True, picklable(options.get("contrast")), levels)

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
            raise source.error("Levels, contrasts and cuts cannot be computed from the data. Write them out.")
        try:
            return expression.evaluate(lambda column: None)
        except Exception as error:
            raise source.error(f"An argument cannot be evaluated: {error}.") from error


def _dotted(node: ast.AST) -> str | None:
    """The text of a name such as np.log, or None for anything else."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


class _Elementwise(ast.NodeTransformer):
    """Makes & and | again of the marked ``and`` and ``or`` that gave them R's precedence."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        symbol = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        joined: list[ast.expr] = []
        for value in (values := map(self.visit, node.values)):
            joined.append(
                ast.BinOp(joined.pop(), symbol, next(values)) if _dotted(value) == MARKER else value
            )
        return ast.BoolOp(node.op, joined) if joined[1:] else joined[0]


class _Resolver:
    """Turns Python's syntax tree into ours."""

    def __init__(self, scope: Scope, source: Source) -> None:
        self.scope, self.source = scope, source
        self.constants: dict[str, Any] = {}
        self.functions: dict[str, Any] = {}
        self.steps = 0
        self.for_python = False

    def compile(self, python: ast.expr) -> Expression:
        tree = self.convert(python)
        if depth(tree) > MAX_DEPTH:
            raise RecursionError
        # The np.mean of np.mean(x) has become a step of ours, and need not be passed when loading.
        used = {node.name for node in walk(tree) if isinstance(node, Given)}
        functions = {
            name: value for name, value in self.functions.items() if name in used or is_stateful(value)
        }
        return Expression(self.source.name, tree, self.constants, functions)

    def argument(self, node: ast.expr, for_python: bool) -> Syntax:
        """Python's functions and methods cannot take an unknown truth, so they get Python's comparisons."""
        outer, self.for_python = self.for_python, for_python
        tree = self.convert(node)
        self.for_python = outer
        return tree

    def convert(self, node: ast.expr | None) -> Syntax:
        match node:
            case None:
                return Constant(None)
            case ast.Constant(value):
                return Builtin("...") if value is Ellipsis else Constant(value)
            case ast.Name() | ast.Attribute() if dotted := _dotted(node):
                return self.resolve(dotted, called=False)
            case ast.Attribute(owner, name):
                return Attribute(self.argument(owner, for_python=True), name)
            case ast.Call(ast.Name("Q"), args):
                return self.quoted_column(args)
            case ast.Call():
                call = self.call(node)
                return (
                    Operator("fill", (call,)) if may_fill(call, self.functions) else mark_gap_tolerant(call)
                )
            case ast.Compare(left, comparisons, rights):
                symbol = ",".join(_SYMBOLS[type(each)] for each in comparisons)
                symbol = PYTHON * (self.for_python and symbol in COMPARISONS) + symbol
                return Operator(symbol, tuple(map(self.convert, [left, *rights])))
            case ast.Slice(start, stop, step):
                return Operator("slice", tuple(map(self.convert, [start, stop, step])))
            case ast.Dict(keys, values):
                items = (
                    ast.Tuple([key, value]) if key else value for key, value in zip(keys, values, strict=True)
                )
                return Operator("dict", tuple(map(self.convert, items)))
        if operator := _SYMBOLS.get(type(getattr(node, "op", node))):
            operands = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
            return mark_gap_tolerant(Operator(operator, tuple(map(self.convert, operands))))
        hollow = _Hollower(self, node)
        return Opaque(ast.unparse(hollow.generic_visit(node)), tuple(hollow.args))

    def call(self, node: ast.Call) -> Syntax:
        name = _dotted(node.func)
        function = self.resolve(name, called=True) if name else self.convert(node.func)
        ours = isinstance(function, Builtin) and (function.name in FUNCTIONS or function.name in TRANSFORMS)
        args = tuple(self.argument(arg, not ours) for arg in node.args)
        keywords = tuple((item.arg or "**", self.argument(item.value, not ours)) for item in node.keywords)
        match function:
            case Attribute(owner, kind):
                only_ddof = not args and all(key == "ddof" for key, _ in keywords)
                if not (kind in STATISTICS and only_ddof and columns_in(owner)):
                    return Method(owner, kind, args, keywords)
                # pandas divides by n - 1, where NumPy divides by n.
                args, keywords = (owner,), keywords or (("ddof", Constant(1)),) * (kind in ("std", "var"))
            case Given(kind) if is_stateful(self.functions.get(kind)):
                pass
            case Given(kind) if self.summarises(kind, node) and columns_in(*args):
                kind = kind.rpartition(".")[2]
            case Builtin(kind) if kind in TRANSFORMS:
                pass
            case Builtin(kind) | Given(kind) if self.overwrites(kind, node):
                raise self.source.error(
                    f"{name}() has an argument too many, which NumPy would overwrite with the result. "
                    "For several columns write pmax(a, b, c) or pmin(a, b, c), and for a base log(x, 2)."
                )
            case Builtin("np.power" | "np.square" | "np.multiply" as kind) if (
                columns_in(*args) and not keywords
            ):
                # These wrap round with integers, as np.polyval does. Our operators do not.
                operands = (*args, Constant(2)) if kind == "np.square" else args
                return Operator("*" if kind == "np.multiply" else "**", operands)
            case Builtin("np.polyval") if args[1:]:
                return Call(function, (args[0], Operator("*", (args[1], Constant(1.0))), *args[2:]), keywords)
            case _:
                return Call(function, args, keywords)
        if not args:
            raise self.source.error(f"{kind}() needs a column as its first argument.")
        self.steps += 1
        return Learned(kind, args, keywords, self.steps - 1)

    def overwrites(self, name: str, call: ast.Call) -> bool:
        """Whether an argument would become a ufunc's ``out``."""
        function = self.functions.get(name, BUILTINS.get(name))
        return isinstance(function, np.ufunc) and len(call.args) > function.nin

    def summarises(self, name: str, call: ast.Call) -> bool:
        """Whether this is a call such as np.mean(x) or max(x)."""
        ours = (np.mean, np.var, np.std, np.min, np.median, np.max, min, max)
        known = name.rpartition(".")[2] in STATISTICS and self.functions.get(name) in ours
        single = len(call.args) == 1 and not isinstance(call.args[0], ast.List | ast.Tuple)
        return known and single and not call.keywords

    def quoted_column(self, args: list[ast.expr]) -> Syntax:
        match args:
            case [ast.Constant(name)]:
                return self.column(str(name))
            case [ast.Name(variable)] if isinstance(self.scope.namespace.get(variable), str):
                return self.column(self.scope.namespace[variable])
        raise self.source.error("Q() takes the name of one column, as in Q('unit price').")

    def column(self, name: str) -> Syntax:
        if name not in self.scope.columns:
            raise self.source.error(no_such_column(name, self.scope.columns))
        return ColumnRef(name)

    def resolve(self, dotted: str, called: bool) -> Syntax:
        """A column wins unless the name is being called; then the caller's names; then ours."""
        root, *rest = dotted.split(".")
        is_function = called and not rest
        if root in self.scope.columns and not is_function and not (root in MODULES and rest):
            node = self.column(root)
        elif self.callers_own(root, is_function):
            node, rest = self.given(root, self.scope.namespace[root], rest)
        elif root in MODULES:
            node, rest = self.given(root, MODULES[root], rest)
        elif root in VALUES or (is_function and (root in FUNCTIONS or root in TRANSFORMS)):
            node = Builtin(root)
        elif root in CONTRASTS or (is_function and hasattr(builtins, root)):
            node, rest = self.given(root, CONTRASTS.get(root) or getattr(builtins, root), rest)
        elif is_function:
            instead = _INSTEAD | {name: f"it outermost, as in {name}(log(x))" for name in TERM_FUNCTIONS}
            advice = f"Write {instead[root]}." if root in instead else "Define it before the fit, or use np."
            raise self.source.error(f"There is no function {root}() here. {advice}")
        else:
            name = dotted.rpartition(".")[0] if called else dotted
            raise self.source.error(no_such_column(name, self.scope.columns))
        return reduce(Attribute, rest, node)

    def callers_own(self, name: str, called: bool) -> bool:
        if name not in self.scope.namespace or name in MODULES:
            return False
        value = self.scope.namespace[name]
        # math.log cannot take a column, nor np.log a base, so ours stands in for them.
        namesake = name in FUNCTIONS and any(value is getattr(module, name, None) for module in (math, np))
        return not called or (callable(value) and name != "I" and not (namesake and value is not np.round))

    def given(self, name: str, value: Any, rest: list[str]) -> tuple[Syntax, list[str]]:
        """Follow a dotted name as far as a constant or a function, so that no module has to be kept."""
        while rest and not isinstance(value, _PLAIN):
            for short, module in MODULES.items():
                if value is module and f"{short}.{rest[0]}" in BUILTINS:
                    return Builtin(f"{short}.{rest[0]}"), rest[1:]
            if not hasattr(value, rest[0]):
                raise self.source.error(f"{name} has no attribute {rest[0]!r}.")
            name, value, rest = f"{name}.{rest[0]}", getattr(value, rest[0]), rest[1:]
        if isinstance(value, _PLAIN):
            self.constants[name] = copy.deepcopy(value)
            return Given(name), rest
        if BUILTINS.get(known := f"np.{getattr(value, '__name__', '')}") is value:
            return Builtin(known), rest
        for short in TRANSFORMS:
            if value is getattr(patsy, short, None):
                return Builtin(short), rest
        self.functions[name] = value
        return Given(name), rest


class _Hollower(ast.NodeTransformer):
    """Takes out of a lambda, a comprehension or an f-string whatever does not need its own variables."""

    def __init__(self, resolver: _Resolver, root: ast.expr) -> None:
        self.resolver = resolver
        self.args: list[Syntax] = []
        nodes = list(ast.walk(root))
        self.local = {node.arg for node in nodes if isinstance(node, ast.arg)}
        self.local |= {
            node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        }

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Attribute | ast.Call) and self.is_outer(node):
            return self.taken(self.resolver.convert(node))
        if isinstance(node, ast.Call) and (name := _dotted(node.func)) and self.is_outer(node.func):
            node.func = self.taken(self.resolver.resolve(name, called=True))
            node.args, node.keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
            return node
        return self.generic_visit(node)

    def is_outer(self, root: ast.expr) -> bool:
        return not any(isinstance(node, ast.Name) and node.id in self.local for node in ast.walk(root))

    def taken(self, arg: Syntax) -> ast.expr:
        self.args.append(arg)
        return ast.parse(f"_arg({len(self.args) - 1})", mode="eval").body
