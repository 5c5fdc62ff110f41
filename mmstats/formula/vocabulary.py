"""The names and operators that every formula may use, and the check that a saved one uses no others."""

import operator
from typing import Any

import numpy as np
import pandas as pd

from mmstats.errors import ModelFileError
from mmstats.formula.arithmetic import arithmetic, comparison, logical
from mmstats.formula.r_functions import FUNCTIONS
from mmstats.formula.tree import Attribute, Builtin, Method, Opaque, Operator, Syntax, walk

VALUES: dict[str, Any] = {
    **{"TRUE": True, "FALSE": False, "pi": np.pi, "...": Ellipsis},
    **{kind.__name__: kind for kind in (int, float, str, bool)},
}
MODULES = {"np": np, "pd": pd}
_MEMBERS = {
    "np": {name for name, value in vars(np).items() if isinstance(value, np.ufunc) and name[0] != "_"}
    | {"where", "clip", "round", "around", "digitize", "select", "isin", "interp", "nan_to_num", "sinc"}
    | {"array", "asarray", "column_stack", "polyval", "float64", "int64", "pi", "e", "inf", "nan"},
    "pd": {"cut", "isna", "isnull", "notna", "notnull", "to_numeric"}
    | {"to_datetime", "Timestamp", "Timedelta"},
}
BUILTINS = FUNCTIONS | VALUES
BUILTINS |= {
    f"{short}.{name}": getattr(MODULES[short], name) for short in MODULES for name in _MEMBERS[short]
}

_ARITHMETIC: dict[str, Any] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "**": operator.pow},
    **{"//": operator.floordiv, "%": operator.mod, "negate": operator.neg, "plus": operator.pos},
}
COMPARISONS: dict[str, Any] = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    **{"==": operator.eq, "!=": operator.ne},
}
_LOGIC: dict[str, Any] = {"&": operator.and_, "|": operator.or_, "invert": operator.invert}
# An operator means what it does in R. With this before its symbol, it means what it does in Python.
PYTHON = "python "
ELEMENTWISE: dict[str, Any] = {
    **{symbol: arithmetic(each) for symbol, each in _ARITHMETIC.items()},
    **{symbol: comparison(each) for symbol, each in COMPARISONS.items()},
    **{symbol: logical(each, each) for symbol, each in _LOGIC.items()},
    **{PYTHON + symbol: each for symbol, each in (_ARITHMETIC | COMPARISONS | _LOGIC).items()},
    "not": logical(operator.invert, operator.not_),
}
OPERATORS: dict[str, Any] = ELEMENTWISE | {
    **{"@": operator.matmul, "<<": operator.lshift, ">>": operator.rshift},
    # It marks a part that is shown missing values, such as a call of the caller's code.
    "fill": lambda values: values,
    **{"is": operator.is_, "is not": operator.is_not, "index": operator.getitem, "slice": slice},
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    # An item is a pair, or a mapping that was unpacked with **.
    "dict": lambda *items: dict(
        pair for item in items for pair in ([item] if isinstance(item, tuple) else item.items())
    ),
    # These are not functions of their evaluated operands, so the evaluator deals with them.
    **dict.fromkeys(("and", "or", "if", "unpack")),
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


def check_allowed(tree: Syntax, name: str) -> None:
    """Raise ModelFileError unless the tree is arithmetic on columns with the functions listed here."""
    for node in walk(tree):
        match node:
            case Builtin(used) if used in BUILTINS:
                pass
            case Attribute(_, used) | Method(_, used) if used in _METHODS:
                pass
            case Operator(used) if all(symbol in OPERATORS for symbol in used.split(",")):
                pass
            case Builtin(used) | Attribute(_, used) | Method(_, used) | Operator(used) | Opaque(used):
                raise ModelFileError(
                    f"The expression {name} uses {used[:80]!r}, which a saved model may not run. Put that "
                    "step in a function of your own, use it in the formula, and pass it when loading."
                )
