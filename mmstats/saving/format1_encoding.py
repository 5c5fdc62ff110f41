"""Bring the design of a format-1 file to the present schema, from JSON to JSON.

The result is not yet checked: reading it does that. In format 1, expressions saw integers as floats,
operators were Python's, and R's names stood for NumPy's functions. The trees spell that out.
"""

import ast
import base64
import math
import zlib
from typing import Any

import numpy as np

from mmstats.errors import ModelFileError
from mmstats.formula.vocabulary import OPERATORS, PYTHON

_DTYPES = {"f": "<f8", "i": "<i8", "b": "?"}
# Format 1 used zlib's fastest level, which shrinks even zeros only 230 times.
_MOST_COMPRESSION = 300
# Resolving the names of an expression, of at most 5,000 characters, made it a few times longer.
_LONGEST_CODE = 100_000
# Our operator for each class of node in Python's syntax tree.
_SYMBOLS = {
    **{"Add": "+", "Sub": "-", "Mult": "*", "Div": "/", "Pow": "**", "FloorDiv": "//", "Mod": "%"},
    **{"MatMult": "@", "BitAnd": "&", "BitOr": "|", "LShift": "<<", "RShift": ">>", "And": "and", "Or": "or"},
    **{"Lt": "<", "LtE": "<=", "Gt": ">", "GtE": ">=", "Eq": "==", "NotEq": "!="},
    **{"In": "in", "NotIn": "not in", "Is": "is", "IsNot": "is not"},
    **{"USub": "negate", "UAdd": "plus", "Invert": "invert", "Not": "not"},
    **{"List": "list", "Tuple": "tuple", "Set": "set", "Subscript": "index", "IfExp": "if"},
}
_NAMES = {
    **{name: f"np.{name}" for name in ("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs")},
    **{name: f"np.{name}" for name in ("sin", "cos", "tan", "tanh", "floor", "sign", "round")},
    **{"ceiling": "np.ceil", "pmin": "np.minimum", "pmax": "np.maximum", "ifelse": "np.where"},
}
# Format 1 stored moments that these transforms do not use.
_UNUSED = {"center": ("count", "squares"), "mean": ("count", "squares"), "var": ("mean",), "std": ("mean",)}


def decode(saved: Any) -> Any:
    """A format-1 value outside the design: numbers, text, lists, tuples and numeric arrays."""
    match saved:
        case list(items):
            return [decode(item) for item in items]
        case {"float": str(text)}:
            return float(text)
        case {"tuple": list(items)}:
            return tuple(decode(items))
        case {"array": [str(kind), list(shape), order, items]}:
            return _array(kind, shape, items).reshape(shape, order=order)
        case dict():
            raise ValueError(f"expected a number, a tuple or an array, not {list(saved)[:3]}")
    return saved


def _array(kind: str, shape: list[Any], items: Any) -> np.ndarray:
    dtype = np.dtype(_DTYPES[kind])
    most = _MOST_COMPRESSION * max(len(items), _MOST_COMPRESSION)
    if len(shape) > 4 or not all(type(size) is int and 0 <= size <= most for size in shape):
        raise ValueError("expected a shape that fits an array's items")
    if not isinstance(items, str):
        return np.array(decode(items), dtype)
    packed, size = base64.b64decode(items, validate=True), math.prod(shape) * dtype.itemsize
    if not 0 < size <= _MOST_COMPRESSION * len(packed):
        raise ValueError("expected an array that is less compressed")
    return np.frombuffer(zlib.decompressobj().decompress(packed, size), dtype).copy()


def migrate_design(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1's ``record.context.design`` as `encoding.read_design` takes it."""
    outcome, grouping, counts = saved["outcome"], saved["grouping"], saved["counts"]
    # Only factors were ever shared. {"=": n} counts them in this order of layouts, and n is their new number.
    factors: list[Any] = []
    model = _layout(saved["layout"], factors)
    groups = segments = None
    if grouping and grouping["segments"]:
        segments = {name: _listed(decode(array)) for name, array in grouping["segments"].items()}
        segments["layout"] = _layout(grouping["layout"], factors)
    elif grouping:
        groups = {"names": grouping["names"], "columns": grouping["columns"], "labels": grouping["values"]}
    gating = saved["gating_layout"] and _layout(saved["gating_layout"], factors)
    return {
        "formula": saved["formula"],
        "family_guessed": outcome["guessed"],
        "rows_used": counts["used"],
        "rows_dropped": counts["dropped"],
        "columns": [
            {"name": name, **column} | ({"kind": "number"} if column["kind"] == "integer" else {})
            for name, column in saved["types"]
        ],
        "roles": {str(role): name for role, name in saved["role_columns"]},
        "response": {
            "name": outcome["name"],
            "parts": list(map(_expression, outcome["parts"])),
            "levels": outcome["levels"],
            "proportion": outcome["proportion"],
        },
        "offsets": list(map(_expression, saved["offsets"])),
        "factors": factors,
        "model": model,
        "gating": gating,
        "groups": groups,
        "segments": segments,
    }


def _layout(saved: dict[str, Any], factors: list[Any]) -> dict[str, Any]:
    numbers = {}
    for code, factor in saved["factors"]:
        numbers[str(code)] = factor.get("=", len(factors))
        if "=" not in factor:
            factors.append({**factor, "expression": _expression(factor["expression"])})
    terms, start = [], 0
    for term in saved["terms"]:
        if not term["start"] == start <= term["stop"]:
            raise ValueError("expected terms in order")
        columns, start = saved["columns"][start : term["stop"]], term["stop"]
        terms.append(
            {"columns": columns} | {key: term[key] for key in ("name", "parents", "variables", "numeric")}
        )
    pairs = (zip(block["factors"], block["contrasts"], strict=True) for block in saved["blocks"])
    products = [[{"factor": numbers[code], **_contrast(array)} for code, array in block] for block in pairs]
    return {"factors": list(numbers.values()), "products": products, "terms": terms}


def _contrast(saved: Any) -> dict[str, Any]:
    if saved is None:
        return {"reference": None, "contrast": None}
    matrix = decode(saved)
    size, width = matrix.shape
    reference = None if width == size else int(matrix.any(axis=1).argmin())
    rest = matrix if reference is None else np.delete(matrix, reference, axis=0)
    if len(rest) == width == np.count_nonzero(matrix) and (rest.diagonal() == 1).all():
        return {"reference": reference, "contrast": None}
    return {"reference": None, "contrast": _listed(matrix)}


def _listed(array: np.ndarray) -> Any:
    # An array with no items could ask for any number of empty lists.
    return _literal(array.tolist()) if array.size else []


def _literal(value: Any) -> Any:
    """A literal, or lists of numbers, in JSON's terms."""
    if isinstance(value, list):
        return list(map(_literal, value))
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return {"bytes": value.hex()} if isinstance(value, bytes) else value


def _value(saved: Any) -> Any:
    """A value is written as it was, except that no array is compressed."""
    match saved:
        case {"array": [kind, shape, order, str(packed)]}:
            return {"array": [kind, shape, order, _listed(_array(kind, shape, packed))]}
        case dict():
            return {name: _value(parts) for name, parts in saved.items()}
        case list():
            return list(map(_value, saved))
    return saved


def _state(step: dict[str, Any], is_callers: bool) -> dict[str, Any]:
    """What a transform learned: one of ours, or one that the caller wrote."""
    if is_callers:
        return {str(name): _value(value) for name, value in step["state"]}
    return {
        str(name): _listed(decode(value)) if isinstance(value, dict) and "array" in value else value
        for name, value in step["state"]
        if name not in _UNUSED.get(step["kind"], ())
    }


def _expression(saved: dict[str, Any]) -> dict[str, Any]:
    """An expression's code as a tree. ``bs(age / k)`` was ``_step(0, Q('age') / _given('k'))``."""
    functions, steps = {str(name): None for name, _ in saved["functions"]}, dict(enumerate(saved["steps"]))

    def arguments(args: list[ast.expr], keywords: list[ast.keyword]) -> dict[str, Any]:
        return {"args": list(map(tree, args)), "keywords": [[k.arg or "**", tree(k.value)] for k in keywords]}

    def operator(symbol: str, operands: Any) -> dict[str, Any]:
        symbol = PYTHON + symbol if PYTHON + symbol in OPERATORS else symbol
        return {"operator": symbol, "args": list(map(tree, operands))}

    def tree(node: ast.expr | None) -> dict[str, Any]:
        match node:
            case None:
                return {"constant": None}
            case ast.Constant(value):
                return {"builtin": "..."} if value is Ellipsis else {"constant": _literal(value)}
            case ast.Name() | ast.Attribute(ast.Name()):
                return {"builtin": _NAMES.get(name := ast.unparse(node), name)}
            case ast.Attribute(owner, name):
                return {"attribute": name, "of": tree(owner)}
            case ast.Call(ast.Name("Q" | "_given" as hook), [ast.Constant(str(name))]):
                return {"column" if hook == "Q" else "given": name}
            case ast.Call(ast.Name("_step"), [ast.Constant(int(at)), *args], keywords):
                # Popping keeps a file from using one large state many times.
                step = steps.pop(at)
                state = _state(step, is_callers=step["kind"] in functions)
                kind = "standardize" if step["kind"] == "scale" and "scale" not in functions else step["kind"]
                return {"learned": kind, "state": state, **arguments(args, keywords)}
            case ast.Call(ast.Name("as_numeric"), args, keywords):
                parsed = {
                    "call": {"builtin": "pd.to_numeric"},
                    **arguments([*args, *(k.value for k in keywords)], []),
                }
                return {"method": "astype", "of": parsed, "args": [{"builtin": "float"}], "keywords": []}
            case ast.Call(ast.Attribute(owner, name), args, keywords) if not isinstance(owner, ast.Name):
                return {"method": name, "of": tree(owner), **arguments(args, keywords)}
            case ast.Call(function, args, keywords):
                return {"call": tree(function), **arguments(args, keywords)}
            case ast.Compare(left, comparisons, rights):
                return operator(
                    ",".join(_SYMBOLS[type(each).__name__] for each in comparisons), [left, *rights]
                )
            case ast.Slice(start, stop, stride):
                return operator("slice", [start, stop, stride])
            case ast.Dict(keys, values):
                return operator(
                    "dict", [ast.Tuple([k, v]) if k else v for k, v in zip(keys, values, strict=True)]
                )
        if (syntax := type(getattr(node, "op", node)).__name__) not in _SYMBOLS:
            raise ModelFileError(
                f"The expression {saved['name']} uses {syntax}, which a saved model may not run."
            )
        return operator(
            _SYMBOLS[syntax], [item for item in ast.iter_child_nodes(node) if isinstance(item, ast.expr)]
        )

    if len(saved["code"]) > _LONGEST_CODE:
        raise ValueError("expected a shorter expression")
    return {
        "name": saved["name"],
        "tree": tree(ast.parse(saved["code"], mode="eval").body),
        "constants": {str(name): _value(value) for name, value in saved["constants"]},
        "functions": list(functions),
    }
