"""An expression as JSON, and back. Its tree is checked against the allow-list, and nothing is run.

A design as JSON, and back. These keys are part of the saved format, whatever the fields are called.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from mmstats.data.expressions import ROLES, RowCounts
from mmstats.data.response import Response
from mmstats.data.rows import ColumnType, is_zone
from mmstats.design.design import Design
from mmstats.design.groupings import Grouping, KMeansGroups, SearchedGroups, Segments
from mmstats.design.layout import Layout
from mmstats.engine.basis import Span
from mmstats.errors import (
    MAX_COLUMNS,
    MAX_DEGREE,
    MAX_DEPTH,
    MAX_GROUPS,
    MAX_INTERACTION,
    ModelFileError,
    expect,
)
from mmstats.families import Family
from mmstats.formula.contrasts import LevelCoding, Product
from mmstats.formula.expression import Expression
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
from mmstats.saving.serialiser import (
    LabelTuple,
    check_labels,
    read_record,
    read_value,
    write_record,
    write_value,
)
from mmstats.terms import TERM_KINDS
from mmstats.terms.base import Term
from mmstats.terms.bins import RecodedFactor
from mmstats.terms.factor import Factor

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


_COLUMN_KINDS = ("empty", "bool", "integer", "number", "time", "label")


class SavedResponse(TypedDict):
    name: str
    parts: list[SavedExpression]
    levels: LabelTuple | None
    proportion: bool


class SavedPart(TypedDict):
    """One factor of a product. With levels and no ``contrast``, each but the ``reference`` is indicated."""

    factor: int
    reference: int | None
    contrast: list[list[float]] | None


class SavedSpan(TypedDict):
    name: str
    columns: list[str]
    parents: list[int]
    variables: list[str]
    numeric: bool


class SavedLayout(TypedDict):
    factors: list[int]
    products: list[list[SavedPart]]
    terms: list[SavedSpan]


class SavedGroups(TypedDict):
    names: list[str]
    columns: list[str]
    labels: LabelTuple


class SavedSegments(TypedDict):
    layout: SavedLayout
    columns: list[int]
    mean: list[float]
    spread: list[float]
    centres: list[list[float]]


class SavedDesign(TypedDict):
    formula: str
    family_guessed: bool
    rows_used: int
    rows_dropped: list[tuple[str, int]]
    response_means: NotRequired[tuple[float, float]]
    columns: list[dict[str, Any]]
    roles: dict[str, str]
    response: SavedResponse
    offsets: list[SavedExpression]
    factors: list[dict[str, Any]]
    model: SavedLayout
    coded: NotRequired[list[int]]
    gating: SavedLayout | None
    groups: SavedGroups | None
    searched: NotRequired[int | None]
    refitted: NotRequired[Literal["same", "other"]]
    segments: SavedSegments | None


def write_design(design: Design) -> dict[str, Any]:
    """The design as strict JSON values, without the family and the caller's functions."""
    outcome, grouping = design.outcome, design.grouping
    numbers = {code: at for at, code in enumerate(design.terms)}
    saved: SavedDesign = {
        "formula": design.formula,
        "family_guessed": outcome.guessed,
        "rows_used": design.counts.used,
        "rows_dropped": write_value([[reason, count] for reason, count in design.counts.dropped.items()]),
        "columns": [_write_column(name, found) for name, found in design.types.items()],
        "roles": dict(design.role_columns),
        "response": {
            "name": outcome.name,
            "parts": list(map(write_expression, outcome.parts)),
            "levels": write_record(outcome.levels, LabelTuple | None),
            "proportion": outcome.proportion,
        },
        "offsets": list(map(write_expression, design.offsets)),
        "factors": list(map(_write_term, design.terms.values())),
        "model": _write_layout(design.layout, numbers),
        "gating": None if design.gating_layout is None else _write_layout(design.gating_layout, numbers),
        "groups": None,
        "segments": None,
    }
    if design.coded:
        saved["coded"] = [numbers[code] for code in design.coded]
    if design.refitted:
        saved["refitted"] = "same" if design.refitted == "same" else "other"
    if design.response_means:
        saved["response_means"] = design.response_means
    if isinstance(grouping, KMeansGroups):
        saved["segments"] = {"layout": _write_layout(grouping.layout, numbers)} | write_record(
            grouping.segments
        )
    elif isinstance(grouping, SearchedGroups):
        saved["searched"] = numbers.get("<groups>")
    elif grouping:
        labels = write_record(grouping.values, LabelTuple)
        saved["groups"] = {"names": list(grouping.names), "columns": list(grouping.columns), "labels": labels}
    # A file that could not be loaded is better refused now. The trip through text turns np.str_ into str.
    try:
        written = json.loads(json.dumps(saved, allow_nan=False))
        read_design(written, design.family, design.functions)
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelFileError(
            f"The model cannot be saved, as it could not be loaded: {error}. Use plainer values."
        ) from error
    return written


def _write_layout(layout: Layout, numbers: Mapping[str, int]) -> SavedLayout:
    def part(code: str, coding: LevelCoding | None) -> SavedPart:
        dense = None if coding is None or coding.dense is None else coding.dense.tolist()
        return {"factor": numbers[code], "reference": coding.reference if coding else None, "contrast": dense}

    return {
        "factors": [numbers[code] for code in layout.terms],
        "products": [[part(*item) for item in product.items()] for product in layout.products],
        "terms": [
            {
                "name": term.name,
                "columns": list(layout.columns[term.start : term.stop]),
                "parents": list(term.parents),
                "variables": list(term.variables),
                "numeric": term.numeric,
            }
            for term in layout.spans
        ],
    }


def read_design(saved: Any, family: Family, functions: Mapping[str, Any]) -> Design:
    """The design that `write_design` was given. ``functions`` has the caller's own, by their names.

    A forbidden expression or a missing function raises ModelFileError. Damage may raise anything.
    """
    found = read_record(saved, SavedDesign)
    response, used, dropped = found["response"], found["rows_used"], dict(found["rows_dropped"])
    parts = tuple(read_expression(part, functions) for part in response["parts"])
    levels = response["levels"]
    expect(len(parts) in (1, 2) and (levels is None or len(levels) == 2), "a response")
    expect(found["roles"].keys() <= set(ROLES), "known roles")
    expect(used > 0 and all(count > 0 for count in dropped.values()), "counts of rows")
    factors = {str(at): _read_term(factor, functions) for at, factor in enumerate(found["factors"])}
    design = Design(
        formula=found["formula"],
        counts=RowCounts(used + sum(dropped.values()), used, dropped),
        types=_read_columns(found["columns"]),
        outcome=Response(
            response["name"], parts, family, found["family_guessed"], levels, response["proportion"]
        ),
        layout=_read_layout(found["model"], factors),
        offsets=tuple(read_expression(offset, functions) for offset in found["offsets"]),
        role_columns={role: found["roles"][role] for role in ROLES if role in found["roles"]},
        grouping=_read_searched(found["searched"], factors)
        if "searched" in found
        else _read_grouping(found["groups"], found["segments"], factors),
        gating_layout=None if found["gating"] is None else _read_layout(found["gating"], factors),
        response_means=found.get("response_means"),
        refitted=found.get("refitted"),
        coded={
            str(at): term for at in found.get("coded", ()) if isinstance(term := factors[str(at)], Factor)
        },
    )
    expect(len(design.coded) == len(found.get("coded", ())), "levels of each coded factor")
    for item in (*parts, *design.expressions):
        expect(
            item.columns and all(name in design.types for name in item.columns), f"the types of {item.name}"
        )
    return design


def _write_term(term: Term) -> dict[str, Any]:
    return write_record(term) | {"expression": write_expression(term.expression)}


def _read_term(saved: Mapping[str, Any], functions: Mapping[str, Any]) -> Term:
    kind = next(kind for kind in TERM_KINDS if kind.is_saved_as(saved))
    expression = read_expression(read_record(saved["expression"], SavedExpression), functions)
    term = read_record({**saved, "expression": replace(expression, keeps_gaps=kind.keeps_gaps)}, kind)
    term.check()
    return term


def _write_column(name: str, column: ColumnType) -> dict[str, Any]:
    return {"name": name, "categories": None, "ordered": False} | write_record(column)


def _read_columns(saved: Iterable[dict[str, Any]]) -> dict[str, ColumnType]:
    types = {}
    for column in map(dict, saved):
        name = read_record(column.pop("name"), str)
        expect({"categories", "ordered"} <= column.keys(), "a column's categories")
        types[name] = found = read_record(column, ColumnType)
        expect(found.kind in _COLUMN_KINDS and (found.zone is None or is_zone(found.zone)), "a column's type")
    return types


def _read_layout(saved: SavedLayout, factors: Mapping[str, Term]) -> Layout:
    """The parts must fit together, or encoding would fail obscurely or leave columns unfilled."""
    used = {str(at): factors[str(at)] for at in saved["factors"]}
    columns: list[str] = []
    terms = []
    for term in saved["terms"]:
        start, parents = len(columns), tuple(term["parents"])
        columns += term["columns"]
        expect(term["columns"] and all(0 <= at < len(saved["terms"]) for at in parents), "a term")
        terms.append(
            Span(term["name"], start, len(columns), parents, tuple(term["variables"]), term["numeric"])
        )
    products = tuple(_read_product(parts, used) for parts in saved["products"])
    layout = Layout(tuple(columns), tuple(terms), used, products)
    width = sum(math.prod(layout.widths(product)) for product in products)
    expect(width == len(columns) > 0, "a name for each column")
    return layout


def _read_product(parts: list[SavedPart], factors: Mapping[str, Term]) -> Product:
    expect(len(parts) <= MAX_INTERACTION, "a lower interaction")
    product: dict[str, LevelCoding | None] = {}
    for part in parts:
        code, reference = str(part["factor"]), part["reference"]
        size = len(factors[code].levels or ())
        dense = None if part["contrast"] is None else np.array(part["contrast"], order="F")
        expect(reference is None or (dense is None and 0 <= reference < size), "a reference level")
        expect(
            dense is None or (len(dense) == size > 0 and np.isfinite(dense).all()), "a contrast of each level"
        )
        product[code] = LevelCoding(size, reference, dense) if size else None
    return product


def _read_searched(rule: int | None, factors: Mapping[str, Term]) -> Grouping:
    if rule is None:
        return SearchedGroups.of(None)
    term = factors[str(rule)]
    if not (isinstance(term, RecodedFactor) and term.expression.column):
        raise ValueError("expected the bins of a column as groups")
    return SearchedGroups.of(term)


def _read_grouping(
    groups: SavedGroups | None, segments: SavedSegments | None, factors: Mapping[str, Term]
) -> Grouping | None:
    if groups is not None:
        names, labels = tuple(groups["names"]), groups["labels"]
        expect(
            segments is None and 0 < len(labels) <= MAX_GROUPS and len(groups["columns"]) == len(names) > 0,
            "columns of groups",
        )
        whole = (isinstance(label, tuple) and len(label) == len(names) for label in labels)
        expect(len(names) == 1 or all(whole), "a label in each column of the groups")
        return Grouping(names, labels, tuple(groups["columns"]))
    if segments is None:
        return None
    layout = _read_layout(segments["layout"], factors)
    columns, mean = np.array(segments["columns"], dtype=np.intp), np.array(segments["mean"])
    spread, centres = np.array(segments["spread"]), np.array(segments["centres"])
    expect(columns.min() >= 0 and columns.max() < len(layout.columns), "the segments' columns")
    expect(columns.shape == mean.shape == spread.shape == centres.shape[1:], "a scale for each column")
    return KMeansGroups.of(Segments(columns, mean, spread, centres), layout)
