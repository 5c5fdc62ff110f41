"""Whether the caller's own code, or one of R's choices, may be shown missing values.

A function's result cannot tell: ``v.fillna(0)`` and ``v > 0`` both give a value for NaN, but the second by
accident. So code is shown them unless it compares values and never speaks of missing ones.
"""

import dis
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any

from mmstats.formula.r_functions import FUNCTIONS
from mmstats.formula.tree import (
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
    children,
    columns_in,
    walk,
)
from mmstats.formula.vocabulary import ELEMENTWISE, PYTHON, VALUES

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
