"""An expression as JSON, and back. Its tree is checked against the allow-list, and nothing is run."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from mmstats.encoding.values import check_labels, expect, read_value, write_value
from mmstats.errors import ModelFileError
from mmstats.formula.expression import Expression
from mmstats.formula.limits import MAX_COLUMNS, MAX_DEGREE, MAX_DEPTH
from mmstats.formula.transforms import State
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
    Operator,
    Syntax,
    children,
    depth,
)
from mmstats.formula.vocabulary import check_allowed

_CUBIC = {"cyclic", "knots", "lower_bound", "upper_bound", "constraints"}
# What each of our transforms stores. A raw poly() has only its degree.
_STATES = {
    **{kind: {"mean"} for kind in ("center", "mean")},
    **{kind: {"count", "mean", "squares"} for kind in ("standardize", "scale")},
    **{kind: {"count", "squares"} for kind in ("var", "std")},
    **{kind: {"value"} for kind in ("min", "median", "max")},
    **{"bs": {"knots", "degree", "intercept"}, "cr": _CUBIC, "cc": _CUBIC, "te": {"constraints"}},
    "poly": {"degree", "centres", "norms"},
}
# Applying a spline takes memory in the square of its knots, of which it has a few more than columns.
_MOST_KNOTS = 2 * MAX_COLUMNS


class SavedExpression(TypedDict):
    """``functions`` names the caller's own, which have to be passed when loading."""

    name: str
    tree: Any
    constants: dict[str, Any]
    functions: list[str]


def write_expression(expression: Expression) -> SavedExpression:
    """The expression, without the caller's functions."""
    check_allowed(expression.tree, expression.name)
    return {
        "name": expression.name,
        "tree": _write_node(expression.tree, expression),
        "constants": {name: write_value(value) for name, value in expression.constants.items()},
        "functions": list(expression.functions),
    }


def _write_node(node: Syntax, expression: Expression) -> dict[str, Any]:
    below = [_write_node(child, expression) for child in children(node)]

    def arguments(nodes: list[Any], keywords: Keywords) -> dict[str, Any]:
        count = len(nodes) - len(keywords)
        pairs = [[name, value] for (name, _), value in zip(keywords, nodes[count:], strict=True)]
        return {"args": nodes[:count], "keywords": pairs}

    match node:
        case ColumnRef(name):
            return {"column": name}
        case Constant(value):
            return {"constant": write_value(value)}
        case Given(name):
            return {"given": name}
        case Builtin(name):
            return {"builtin": name}
        case Operator(symbol):
            return {"operator": symbol, "args": below}
        case Attribute(_, name):
            return {"attribute": name, "of": below[0]}
        case Method(_, name, _, keywords):
            return {"method": name, "of": below[0], **arguments(below[1:], keywords)}
        case Call(_, _, keywords):
            return {"call": below[0], **arguments(below[1:], keywords)}
    assert isinstance(node, Learned)
    own = node.kind in expression.functions
    state = {
        name: write_value(value.tolist() if isinstance(value, np.ndarray) and not own else value)
        for name, value in expression.states.get(node.index, {}).items()
    }
    return {"learned": node.kind, "state": state, **arguments(below, node.keywords)}


def read_expression(saved: SavedExpression, functions: Mapping[str, Any]) -> Expression:
    """The expression that `write_expression` was given, with the caller's ``functions`` back in."""
    for name in saved["functions"]:
        if name not in functions:
            raise ModelFileError(
                f"The formula uses your own function {name!r}, which is not stored in the file. "
                f"Pass it when loading: functions={{{name!r}: ...}}."
            )
    own = {name: functions[name] for name in saved["functions"]}
    constants = {name: read_value(value) for name, value in saved["constants"].items()}
    states: dict[int, State] = {}

    def read(node: Any) -> Syntax:
        expect(isinstance(node, dict), "a node")
        args, keywords = node.get("args", []), node.get("keywords", [])
        expect(isinstance(args, list) and isinstance(keywords, list), "lists of arguments")
        expect(all(isinstance(name, str) for name, _ in keywords), "named keywords")
        args, keywords = tuple(map(read, args)), tuple((name, read(value)) for name, value in keywords)
        # The number beside each pattern refuses keys that it does not name.
        match node, len(node):
            case {"column": str(name)}, 1:
                return ColumnRef(name)
            case {"constant": value}, 1:
                return Constant(read_value(value))
            case {"given": str(name)}, 1 if name in constants or name in own:
                return Given(name)
            case {"builtin": str(name)}, 1:
                return Builtin(name)
            case {"operator": str(symbol), "args": _}, 2:
                return Operator(symbol, args)
            case {"attribute": str(name), "of": owner}, 2:
                return Attribute(read(owner), name)
            case {"method": str(name), "of": owner, "args": _, "keywords": _}, 4:
                return Method(read(owner), name, args, keywords)
            case {"call": function, "args": _, "keywords": _}, 3:
                return Call(read(function), args, keywords)
            case {"learned": str(kind), "state": dict(state), "args": [_, *_], "keywords": _}, 4:
                state = {name: read_value(value) for name, value in state.items()}
                states[len(states)] = state if kind in own else _our_state(kind, state)
                return Learned(kind, args, keywords, len(states) - 1)
        raise ValueError(f"expected a node, not one with the keys {sorted(node)}")

    tree = read(saved["tree"])
    expect(depth(tree) <= MAX_DEPTH, "a shallower expression")
    check_allowed(tree, saved["name"])
    return Expression(saved["name"], tree, constants, own, states)


def _our_state(kind: str, state: State) -> State:
    expect(state.keys() == _STATES[kind] or (kind, *state) == ("poly", "degree"), f"the state of {kind}()")
    for name, value in state.items():
        if name == "value":
            check_labels([value])
        elif name == "degree":
            expect(type(value) is int and 0 <= value <= MAX_DEGREE, f"a degree up to {MAX_DEGREE}")
        elif name in ("cyclic", "intercept"):
            expect(isinstance(value, bool), f"{name} to be true or false")
        elif value is not None or name != "constraints":
            state[name] = _numbers(value, axes=2)
    return state


def _numbers(value: Any, axes: int) -> Any:
    if isinstance(value, list):
        expect(axes and len(value) <= _MOST_KNOTS, "a smaller state")
        return np.array([_numbers(item, axes - 1) for item in value], dtype=float)
    expect(type(value) in (int, float), "a number")
    return value
