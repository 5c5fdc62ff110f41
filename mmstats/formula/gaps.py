"""Whether the caller's own code may be shown missing values.

Its result cannot tell: ``v.fillna(0)`` and ``v > 0`` both give a value for NaN, but the second by accident.
So code is shown them unless it compares values and never speaks of missing ones.
"""

import dis
import inspect
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from mmstats.formula.tree import Builtin, Given, Learned, Method, Opaque, Operator, Syntax, children, walk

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
    yield from (step.opname for step in dis.get_instructions(code))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _code_words(inner)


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
