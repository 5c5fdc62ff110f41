"""One expression of a formula, with everything that it needs besides the rows, and its evaluation.

Every name was resolved at the fit, so new data can never be mistaken for a variable of the caller's, or the
other way round.

Whether the caller's own code, or one of R's choices, may be shown missing values.

A function's result cannot tell: ``v.fillna(0)`` and ``v > 0`` both give a value for NaN, but the second by
accident. So code is shown them unless it compares values and never speaks of missing ones.
"""

import dis
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import Any

import numpy as np

from mmstats.formula.transforms import LEARNERS, State, Transform, own_transform
from mmstats.formula.tree import (
    Attribute,
    Builtin,
    Call,
    ColumnRef,
    Constant,
    Given,
    Keywords,
    Learned,
    Method,
    Opaque,
    Operator,
    Syntax,
    children,
    columns_in,
    walk,
)
from mmstats.formula.vocabulary import BUILTINS, ELEMENTWISE, FUNCTIONS, OPERATORS, PYTHON, VALUES
from mmstats.runtime.lazy import cached_property

_MISSING_AWARE = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"}


class Unlearned(Exception):
    """Stops an evaluation at the first step that has yet to learn, and carries it and its arguments."""

    def __str__(self) -> str:
        return "it has no values to learn from"


@dataclass(frozen=True, eq=False)
class Expression:
    """A tree, the caller's ``constants`` and ``functions`` in it, and what each of its steps has learned.

    If it ``keeps_gaps``, a row in which it has no value is still used.
    """

    name: str
    tree: Syntax
    constants: Mapping[str, Any] = field(default_factory=dict)
    functions: Mapping[str, Any] = field(default_factory=dict)
    states: Mapping[int, State] = field(default_factory=dict)
    keeps_gaps: bool = False

    def __deepcopy__(self, memo: Any) -> "Expression":
        # Nothing here changes, and the caller's objects may not allow copying.
        return self

    @property
    def column(self) -> str | None:
        """The column, if the expression is just that."""
        return self.tree.name if isinstance(self.tree, ColumnRef) else None

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads."""
        return columns_in(self.tree)

    @cached_property
    def steps(self) -> tuple[Learned, ...]:
        """The transforms that learn from the rows."""
        return tuple(node for node in walk(self.tree) if isinstance(node, Learned))

    @cached_property
    def may_lack(self) -> set[str]:
        """The columns whose missing values it deals with, such as the x of x.fillna(0)."""
        found: set[str] = set()
        for node in walk(self.tree):
            match node:
                case Method(owner, name) | Attribute(owner, name) if name in _MISSING_AWARE:
                    found.update(columns_in(owner))
                case Call(Builtin(name), args) if name.rpartition(".")[2] in _MISSING_AWARE:
                    found.update(columns_in(*args))
        return found

    @cached_property
    def fillers(self) -> tuple[Syntax, ...]:
        """The outermost parts that are shown missing values, and may fill them."""
        return tuple(filter(_is_filler, walk(self.tree, stop=_is_filler)))

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The columns without which a row has no value, whatever the expression would make of it."""
        read = (node.name for node in walk(self.tree, stop=_is_filler) if isinstance(node, ColumnRef))
        return tuple(name for name in read if name not in self.may_lack)

    @property
    def rowwise(self) -> bool:
        """Whether its form alone shows that it treats each row by itself."""
        scalars = all(map(np.isscalar, self.constants.values()))
        return scalars and not self.functions and all(map(_is_rowwise, walk(self.tree)))

    @property
    def fixed_parts(self) -> list[Syntax]:
        """The whole tree if it learns nothing, or else what its innermost steps learn from."""
        inputs = [step.args[0] for step in self.steps] or [self.tree]
        return [part for part in inputs if not any(isinstance(node, Learned) for node in walk(part))]

    def transform(self, step: Learned) -> Transform:
        """How a step learns and is applied."""
        return (
            own_transform(self.functions[step.kind]) if step.kind in self.functions else LEARNERS[step.kind]
        )

    def learn(self, step: Learned, summaries: Sequence[Any]) -> "Expression":
        """The same expression once a step has learned from the summaries of all partitions."""
        return replace(self, states={**self.states, step.index: self.transform(step).learn(summaries)})

    def evaluate(self, read: Callable[[str], Any], part: Syntax | None = None) -> Any:
        """Whatever the tree, or a part of it, gives. ``read`` gives a column by its name."""
        return _Evaluator(self, read).value(part or self.tree)


def _is_filler(node: Syntax) -> bool:
    return isinstance(node, Operator) and node.symbol == "fill"


def _is_rowwise(node: Syntax) -> bool:
    match node:
        case Builtin(name) if "." in name:
            return isinstance(BUILTINS[name], np.ufunc) and not BUILTINS[name].signature
        case Builtin(name):
            return name not in ("c", "str")
        case Operator(symbol):
            return symbol in ELEMENTWISE or symbol == "fill"
    return not isinstance(node, Attribute | Method | Opaque)


@lru_cache(maxsize=1024)
def _compiled(code: str) -> CodeType:
    return compile(code, "<formula>", "eval")


@dataclass(frozen=True)
class _Evaluator:
    expression: Expression
    read: Callable[[str], Any]

    def value(self, node: Syntax) -> Any:
        expression = self.expression
        match node:
            case ColumnRef(name):
                return self.read(name)
            case Constant(value):
                return value
            case Builtin(name):
                return BUILTINS[name]
            case Given(name):
                return (expression.constants if name in expression.constants else expression.functions)[name]
            case Attribute(owner, name):
                return getattr(self.value(owner), name)
            case Call(function, args, keywords):
                return self.value(function)(*self.values(args), **self.named(keywords))
            case Method(owner, name, args, keywords):
                return getattr(self.value(owner), name)(*self.values(args), **self.named(keywords))
            case Learned(_, args, keywords, index):
                values, named = self.values(args), self.named(keywords)
                if index not in expression.states:
                    raise Unlearned(node, values, named)
                return expression.transform(node).apply(expression.states[index], *values, **named)
            case Operator("if", [test, chosen, otherwise]):
                return self.value(chosen if self.value(test) else otherwise)
            case Operator("and" | "or" as symbol, [*firsts, last]):
                deciding = (value for value in map(self.value, firsts) if bool(value) == (symbol == "or"))
                return self.value(last) if (value := next(deciding, self)) is self else value
            case Operator(symbol, args) if "," in symbol:
                values = self.values(args)
                return all(OPERATORS[each](*values[at : at + 2]) for at, each in enumerate(symbol.split(",")))
            case Operator(symbol, args):
                return OPERATORS[symbol](*self.values(args))
            case Opaque(code, args):
                return eval(_compiled(code), {"_arg": lambda at: self.value(args[at])})

    def values(self, args: Sequence[Syntax]) -> list[Any]:
        found: list[Any] = []
        for arg in args:
            unpacked = isinstance(arg, Operator) and arg.symbol == "unpack"
            found.extend(self.value(*children(arg)) if unpacked else [self.value(arg)])
        return found

    def named(self, keywords: Keywords) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, arg in keywords:
            # Unlike an update, a call refuses a keyword that is given twice.
            found = dict(**found, **(self.value(arg) if name == "**" else {name: self.value(arg)}))
        return found


_SPEAKS_OF_GAPS = re.compile(r"fillna|(is|not)(na|null|nan|finite)|nan_to_num|nan|NA|combine_first|fm(ax|in)")
# Each of these gives NaN the same answer as some ordinary value.
_COMPARES = re.compile(
    r"COMPARE_OP|CONTAINS_OP|[<>]=?|[=!]=|[gl][te]|eq|ne|(not_)?equal|(greater|less)(_equal)?|isin|between"
    r"|digitize|searchsorted|bisect\w*|contains|(starts|ends)with|match|astype|str|bool|get|max|min|codes"
)


def may_fill(call: Syntax, functions: Mapping[str, Any]) -> bool:
    """Whether this call runs code of the caller's, and all in it can be trusted with missing values."""

    def is_own(node: Syntax) -> bool:
        return isinstance(node, Opaque) or (isinstance(node, Given) and node.name in functions)

    def is_trusted(node: Syntax) -> bool:
        # What a lambda names outside itself hangs below it.
        words = [
            word for part in (walk(node) if is_own(node) else [node]) for word in _words(part, functions)
        ]
        return any(map(_SPEAKS_OF_GAPS.fullmatch, words)) or not any(map(_COMPARES.fullmatch, words))

    if not any(map(is_own, children(call))) or any(isinstance(node, Learned) for node in walk(call)):
        return False
    return all(map(is_trusted, walk(call, stop=is_own)))


def passing_over(node: Syntax) -> Syntax:
    """The node, marked if it is an ifelse, & or | that can do without a missing value, as in R.

    All in it must be R's, since Python's code may take NaN for false.
    """

    def is_of_r(part: Syntax) -> bool:
        match part:
            case Builtin(name):
                return name in FUNCTIONS or name in VALUES or name == "pd.isna"
            case Operator(symbol):
                return symbol == "fill" or (symbol in ELEMENTWISE and not symbol.startswith(PYTHON))
            case Call(Builtin(name)):
                return name in FUNCTIONS or name == "pd.isna"
        return isinstance(part, ColumnRef | Constant)

    match node:
        case Call(Builtin("ifelse"), args) | Operator("&" | "|", args):
            if len(columns_in(node)) > 1 and all(map(is_of_r, walk(node))):
                # One mark serves a chain, which would otherwise become twice as deep.
                bare = (
                    arg.args[0] if isinstance(arg, Operator) and arg.symbol == "fill" else arg for arg in args
                )
                return Operator("fill", (replace(node, args=tuple(bare)),))
    return node


def _words(node: Syntax, functions: Mapping[str, Any]) -> Iterator[str]:
    match node:
        case Given(name) if name in functions:
            yield from (name.rpartition(".")[2], *_function_words(functions[name], set()))
        case Opaque(code):
            yield from _code_words(compile(code, "<formula>", "eval"))
        case Builtin(name) | Method(_, name) | Operator(name):
            yield re.split("[. ]", name)[-1]


def _code_words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    steps = list(dis.get_instructions(code))
    yield from (step.opname for step in steps)
    if _tests_for_gaps(steps):
        yield "isna"
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_words(inner)


def _tests_for_gaps(steps: Sequence[dis.Instruction]) -> bool:
    """Whether the code has a test for a missing value that names none: v != v, or isinstance(v, str)."""
    trail: list[Any] = []
    for step in steps:
        if step.opname.startswith("STORE_FAST_LOAD"):
            trail += [None, step.argval[1]]
        elif re.match("LOAD_(FAST|DEREF|GLOBAL|NAME)", step.opname):
            # From Python 3.13, one instruction may load two variables.
            trail += step.argval if isinstance(step.argval, tuple) else [step.argval]
        else:
            trail.append(step.argval if step.opname == "COMPARE_OP" else None)
    return any(
        (first and first == second and last in ("==", "!=")) or (first, last) == ("isinstance", "str")
        for first, second, last in zip(trail, trail[1:], trail[2:], strict=False)
    )


def _function_words(function: Any, visited: set[Any]) -> Iterator[str]:
    """The names and instructions in a function, and in those of its module that it calls."""
    for wrapped in ("func", "pyfunc", "__wrapped__", "__func__"):
        function = getattr(function, wrapped, function)
    function = function if inspect.isroutine(function) else type(function).__call__
    if inspect.isfunction(function) and function not in visited:
        visited.add(function)
        yield from _code_words(function.__code__)
        outer = inspect.getclosurevars(function)
        for other in filter(inspect.isfunction, (*outer.nonlocals.values(), *outer.globals.values())):
            if other.__module__ == function.__module__:
                yield from _function_words(other, visited)
