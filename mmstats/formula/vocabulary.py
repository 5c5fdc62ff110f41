"""The names that every formula may use, and the check that a saved expression uses no others."""

import ast
from typing import Any

import numpy as np
import pandas as pd
import patsy.builtins

from mmstats.errors import ModelFileError

FUNCTIONS: dict[str, Any] = {
    "I": patsy.builtins.I,
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "floor", "sign", "round")},
    "ceiling": np.ceil,
    "pmin": np.minimum,
    "pmax": np.maximum,
    "ifelse": np.where,
    "c": lambda *values: list(values),
    "as_numeric": lambda values: pd.to_numeric(values).astype(float),
}
VALUES: dict[str, Any] = {
    **{"TRUE": True, "FALSE": False, "pi": np.pi},
    **{kind.__name__: kind for kind in (int, float, str, bool)},
}
CONTRASTS = {
    name: getattr(patsy.builtins, name)
    for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly", "ContrastMatrix")
}
MODULES = {"np": np, "pd": pd}
MEMBERS = {
    "np": {name for name, value in vars(np).items() if isinstance(value, np.ufunc) and name[0] != "_"}
    | {"where", "clip", "round", "around", "digitize", "select", "isin", "interp", "nan_to_num", "sinc"}
    | {"array", "asarray", "column_stack", "polyval", "float64", "int64", "pi", "e", "inf", "nan"},
    "pd": {
        "cut",
        "isna",
        "isnull",
        "notna",
        "notnull",
        "to_numeric",
        "to_datetime",
        "Timestamp",
        "Timedelta",
    },
}
# None of these reads a file, or finds a method from a string as Series.apply and Series.agg do.
_METHODS = {
    *("abs", "astype", "between", "clip", "fillna", "isin", "isna", "isnull", "notna", "notnull", "map"),
    *("mask", "where", "replace", "round", "pow", "add", "sub", "mul", "div", "mod", "values", "to_numpy"),
    *("eq", "ne", "lt", "le", "gt", "ge", "cat", "codes", "T"),
    *("str", "lower", "upper", "strip", "len", "startswith", "endswith", "contains", "slice", "split"),
    *("dt", "year", "quarter", "month", "day", "hour", "minute", "second", "days", "total_seconds", "date"),
    *("dayofweek", "day_of_week", "weekday", "dayofyear", "day_of_year", "day_name", "month_name"),
}
# What a compiled expression calls to read a column, a caller's value, and a learned transform.
COLUMN, GIVEN, STEP = "Q", "_given", "_step"
_NAMES = {*FUNCTIONS, *VALUES, COLUMN, GIVEN, STEP}
_SYNTAX = (
    *(
        ast.Expression,
        ast.Constant,
        ast.List,
        ast.Tuple,
        ast.Set,
        ast.Dict,
        ast.Subscript,
        ast.Slice,
        ast.Load,
    ),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call, ast.keyword),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


def check_allowed(code: str, name: str) -> None:
    """Raise ModelFileError unless the code is arithmetic on columns with the functions listed here."""
    pending: list[ast.AST] = [ast.parse(code, mode="eval")]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            allowed = node.attr in MEMBERS.get(node.value.id, ())
        elif isinstance(node, ast.Name):
            allowed = node.id in _NAMES
        else:
            allowed = node.attr in _METHODS if isinstance(node, ast.Attribute) else isinstance(node, _SYNTAX)
            pending.extend(ast.iter_child_nodes(node))
        if not allowed:
            raise ModelFileError(
                f"The expression {name} uses {ast.unparse(node)[:80]!r}, which a saved model may not run. "
                "Put that step in a function of your own, use it in the formula, and pass it when loading."
            )
