"""An expression as JSON, and back. Its tree is checked against the allow-list, and nothing is run.

A design as JSON, and back. These keys are part of the saved format, whatever the fields are called.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NotRequired, TypedDict, get_args, get_origin

import cattrs
import numpy as np

from mmstats.data.expressions import ROLES, RowCounts
from mmstats.data.response import Response
from mmstats.data.rows import ColumnType, is_zone
from mmstats.design.design import Design
from mmstats.design.groupings import Grouping, Segments
from mmstats.design.layout import Layout
from mmstats.engine.basis import Span
from mmstats.errors import (
    MAX_COLUMNS,
    MAX_DEGREE,
    MAX_DEPTH,
    MAX_GROUPS,
    MAX_INTERACTION,
    MAX_LEVELS,
    ModelFileError,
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
from mmstats.saving.values import check_labels, expect, read_value, write_value
from mmstats.terms.base import Factor
from mmstats.terms.bins import Binning
from mmstats.terms.curve import Curve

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


class SavedColumn(TypedDict):
    name: str
    kind: Literal["empty", "bool", "integer", "number", "time", "label"]
    categories: list[Any] | None
    ordered: bool
    zone: NotRequired[str]


class SavedResponse(TypedDict):
    name: str
    parts: list[SavedExpression]
    levels: list[Any] | None
    proportion: bool


class SavedCurve(TypedDict):
    knots: list[float]
    shares: list[float]
    heavy: list[int]
    spikes: list[float]


class SavedBinning(TypedDict):
    cuts: list[float] | None
    values: list[Any]
    bins: list[int]
    free: int
    ordered: bool
    chosen: bool
    direction: Literal[-1, 0, 1]


class SavedFactor(TypedDict):
    expression: SavedExpression
    width: int
    levels: list[Any] | None
    curve: NotRequired[SavedCurve]
    binning: NotRequired[SavedBinning]


class SavedPart(TypedDict):
    """One factor of a product. With levels and no ``contrast``, each but the ``reference`` is indicated."""

    factor: int
    reference: int | None
    contrast: list[list[float]] | None


class SavedTerm(TypedDict):
    name: str
    columns: list[str]
    parents: list[int]
    variables: list[str]
    numeric: bool


class SavedLayout(TypedDict):
    factors: list[int]
    products: list[list[SavedPart]]
    terms: list[SavedTerm]


class SavedGroups(TypedDict):
    names: list[str]
    columns: list[str]
    labels: list[Any]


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
    columns: list[SavedColumn]
    roles: dict[str, str]
    response: SavedResponse
    offsets: list[SavedExpression]
    factors: list[SavedFactor]
    model: SavedLayout
    coded: NotRequired[list[int]]
    gating: SavedLayout | None
    groups: SavedGroups | None
    searched: NotRequired[int | None]
    refitted: NotRequired[Literal["same", "other"]]
    segments: SavedSegments | None


def _exactly(value: Any, kind: type) -> Any:
    expect(type(value) is kind or (kind, type(value)) == (float, int), f"{kind.__name__}, not {type(value)}")
    return kind(value)


def _strict_converter() -> cattrs.Converter:
    """By default, cattrs takes 1.5 for an integer and any text for a list."""
    converter = cattrs.Converter(forbid_extra_keys=True, detailed_validation=False)

    def list_reader(kind: Any) -> Callable[[Any, Any], Any]:
        item_type = get_args(kind)[0]
        read = converter.get_structure_hook(item_type)
        return lambda items, _: [read(item, item_type) for item in _exactly(items, list)]

    for kind in (str, int, float, bool):
        converter.register_structure_hook(kind, _exactly)
    converter.register_structure_hook_factory(lambda kind: get_origin(kind) is list, list_reader)
    return converter


STRICT = _strict_converter()


def write_design(design: Design) -> dict[str, Any]:
    """The design as strict JSON values, without the family and the caller's functions."""
    outcome, grouping = design.outcome, design.grouping
    numbers = {code: at for at, code in enumerate(design.factors)}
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
            "levels": _write_labels(outcome.levels),
            "proportion": outcome.proportion,
        },
        "offsets": list(map(write_expression, design.offsets)),
        "factors": list(map(_write_factor, design.factors.values())),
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
    if grouping and grouping.segments and grouping.layout:
        saved["segments"] = {
            "layout": _write_layout(grouping.layout, numbers),
            "columns": grouping.segments.columns.tolist(),
            "mean": grouping.segments.mean.tolist(),
            "spread": grouping.segments.spread.tolist(),
            "centres": grouping.segments.centres.tolist(),
        }
    elif grouping and grouping.searched:
        saved["searched"] = numbers.get("<groups>")
    elif grouping:
        labels = _write_labels(grouping.values)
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


def _write_labels(labels: tuple[Any, ...] | None) -> Any:
    return None if labels is None else write_value(list(labels))


def _write_column(name: str, found: ColumnType) -> SavedColumn:
    kind: Any = found.kind
    saved: SavedColumn = {
        "name": name,
        "kind": kind,
        "categories": _write_labels(found.categories),
        "ordered": found.ordered,
    }
    if found.zone:
        saved["zone"] = found.zone
    return saved


def _write_factor(factor: Factor) -> SavedFactor:
    levels = _write_labels(factor.levels)
    saved: SavedFactor = {
        "expression": write_expression(factor.expression),
        "width": factor.width,
        "levels": levels,
    }
    if curve := factor.curve:
        saved["curve"] = {
            "knots": list(curve.knots),
            "shares": list(curve.shares),
            "heavy": list(curve.heavy),
            "spikes": list(curve.spikes),
        }
    if binning := factor.binning:
        direction: Any = binning.direction
        saved["binning"] = {
            "cuts": None if binning.cuts is None else list(binning.cuts),
            "values": _write_labels(binning.values),
            "bins": list(binning.members),
            "free": binning.free,
            "ordered": binning.ordered,
            "chosen": binning.chosen,
            "direction": direction,
        }
    return saved


def _write_layout(layout: Layout, numbers: Mapping[str, int]) -> SavedLayout:
    def part(code: str, coding: LevelCoding | None) -> SavedPart:
        dense = None if coding is None or coding.dense is None else coding.dense.tolist()
        return {"factor": numbers[code], "reference": coding.reference if coding else None, "contrast": dense}

    return {
        "factors": [numbers[code] for code in layout.factors],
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
    found = STRICT.structure(saved, SavedDesign)
    response, used, dropped = found["response"], found["rows_used"], dict(found["rows_dropped"])
    parts = tuple(read_expression(part, functions) for part in response["parts"])
    levels = _read_labels(response["levels"], 2)
    expect(len(parts) in (1, 2) and (levels is None or len(levels) == 2), "a response")
    expect(found["roles"].keys() <= set(ROLES), "known roles")
    expect(used > 0 and all(count > 0 for count in dropped.values()), "counts of rows")
    factors = {str(at): _read_factor(factor, functions) for at, factor in enumerate(found["factors"])}
    design = Design(
        formula=found["formula"],
        counts=RowCounts(used + sum(dropped.values()), used, dropped),
        types={column["name"]: _read_column(column) for column in found["columns"]},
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
        coded={str(at): factors[str(at)] for at in found.get("coded", ())},
    )
    expect(all(factor.levels for factor in design.coded.values()), "levels of each coded factor")
    for item in (*parts, *design.expressions):
        expect(
            item.columns and all(name in design.types for name in item.columns), f"the types of {item.name}"
        )
    return design


def _read_column(saved: SavedColumn) -> ColumnType:
    zone = saved.get("zone")
    expect(zone is None or is_zone(zone), "a time zone")
    return ColumnType(saved["kind"], _read_labels(saved["categories"]), saved["ordered"], zone)


def _read_labels(saved: list[Any] | None, most: float = math.inf) -> Any:
    if saved is None:
        return None
    check_labels(labels := tuple(read_value(saved)))
    expect(len(set(labels)) == len(labels) <= most, "different labels, within the limit")
    return labels


def _read_factor(saved: SavedFactor, functions: Mapping[str, Any]) -> Factor:
    expect(1 <= saved["width"] <= MAX_COLUMNS and saved["levels"] != [], "a factor's width or levels")
    curve = _read_curve(saved["curve"]) if "curve" in saved else None
    binning = _read_binning(saved["binning"]) if "binning" in saved else None
    expression = replace(read_expression(saved["expression"], functions), keeps_gaps=bool(curve or binning))
    levels = _read_labels(saved["levels"], MAX_LEVELS + 1)
    expect(curve is None or (curve.width == saved["width"] and levels is None), "a column for each knot")
    expect(binning is None or set(binning.members) == set(range(len(levels or ()))), "a label for each bin")
    return Factor(expression, saved["width"], levels, curve, binning)


def _read_curve(saved: SavedCurve) -> Curve:
    knots, shares, spikes = tuple(saved["knots"]), tuple(saved["shares"]), tuple(saved["spikes"])
    expect(
        knots and _rise(knots) and _rise(spikes) and len(shares) - len(knots + spikes) in (0, 1),
        "rising knots and spikes, each with a share",
    )
    return Curve(knots, shares, tuple(saved["heavy"]), spikes)


def _read_binning(saved: SavedBinning) -> Binning:
    cuts = None if saved["cuts"] is None else tuple(saved["cuts"])
    found = Binning(
        cuts,
        _read_labels(saved["values"]),
        tuple(saved["bins"]),
        saved["free"],
        saved["ordered"],
        saved["chosen"],
        saved["direction"],
    )
    expect(cuts is None or (_rise(cuts) and found.free == len(cuts) + 1), "rising cuts")
    expect(
        len(found.members) - found.missing_cell in (0, 1) and 0 <= found.free <= found.missing_cell,
        "a bin for each cell",
    )
    return found


def _rise(values: tuple[float, ...]) -> bool:
    return bool(np.isfinite(values).all() and (np.diff(values) > 0).all())


def _read_layout(saved: SavedLayout, factors: Mapping[str, Factor]) -> Layout:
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


def _read_product(parts: list[SavedPart], factors: Mapping[str, Factor]) -> Product:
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


def _read_searched(rule: int | None, factors: Mapping[str, Factor]) -> Grouping:
    factor = None if rule is None else factors[str(rule)]
    expect(factor is None or (factor.binning and factor.expression.column), "the bins of a column as groups")
    return Grouping.of_rule(factor)


def _read_grouping(
    groups: SavedGroups | None, segments: SavedSegments | None, factors: Mapping[str, Factor]
) -> Grouping | None:
    if groups is not None:
        names, labels = tuple(groups["names"]), _read_labels(groups["labels"], MAX_GROUPS)
        expect(segments is None and labels and len(groups["columns"]) == len(names) > 0, "columns of groups")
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
    return Grouping.of_segments(Segments(columns, mean, spread, centres), layout)
