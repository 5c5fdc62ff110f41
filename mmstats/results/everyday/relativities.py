"""The rating table: a base rate, and the factor by which each level multiplies it."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.display.numbers import list_names
from mmstats.encoding.factors import Factor
from mmstats.encoding.layout import Layout, subsets
from mmstats.errors import LimitError, OptionError, UnavailableError
from mmstats.inference.wald import quantile
from mmstats.records.record import Record
from mmstats.results.everyday.source import Inferred

MAX_CELLS = 20_000
BASE_RATE = "(base rate)"


def relativities(
    source: Inferred, totals: Mapping[str, pd.DataFrame], base: Any, alpha: float
) -> pd.DataFrame:
    """Of a record's one model. ``totals`` has the rows, events and exposure of each factor's levels, by its
    name."""
    record = source.record
    design, family = record.design, record.family
    if family.link not in family.ratio_names:
        raise UnavailableError(
            f"Relativities multiply, which takes a log or a logit link, not the {family.link} link. See "
            "effects()."
        )
    factors = {**design.layout.factors, **design.coded}
    bases = _bases(factors, totals, base)
    terms, levels, rows = zip(*_contrasts(design.layout, bases), strict=True)
    table = pd.DataFrame(
        {
            "term": terms,
            "level": pd.Series(levels, dtype=object),
            "estimate": np.array(rows) @ record.scoring.coefs[0],
            **source.of_rows(np.array(rows), alpha),
        }
    )
    table.loc[0, "pvalue"] = np.nan
    parts, shapes = [table], {shape.name: shape for shape in record.shapes}
    for (code, factor), effects in zip(design.coded.items(), record.scoring.effects, strict=True):
        errors, at = shapes[factor.expression.name].errors, bases[code]
        assert errors is not None
        table.loc[0, ["estimate", "unpruned", "conf_low", "conf_high"]] += effects[at]
        errors = np.hypot(errors[:-1], errors[at]) * (np.arange(len(effects)) != at)
        own, reach = effects - effects[at], quantile(alpha, np.inf) * errors
        columns = {"estimate": own, "std_error": errors, "conf_low": own - reach, "conf_high": own + reach}
        parts.append(
            pd.DataFrame(
                {"term": factor.expression.name, "level": pd.Series(factor.points, dtype=object), **columns}
            )
        )
    table = pd.concat(parts, ignore_index=True)
    table.insert(2, "is_base", table["std_error"].eq(0) & table["estimate"].eq(0))
    for place, name in enumerate(("rows", "exposure", "events"), 3):
        if known := {
            term: own[name].to_numpy()
            for term, own in totals.items()
            if name in own and term in set(table["term"])
        }:
            table.insert(min(place, table.columns.get_loc("estimate")), name, np.nan)
            for term, values in known.items():
                table.loc[table["term"] == term, name] = values
    return exponentiated(table)


def with_groups(table: pd.DataFrame, record: Record, model: int) -> pd.DataFrame:
    """A model's table with a row for each of its groups, if they have their own intercepts."""
    scoring, totals = record.scoring, record.totals
    if scoring.shifts is None:
        return table
    groups = np.flatnonzero(scoring.assignment == model)
    own = {
        "term": record.design.group_name,
        "level": record.group_names(groups.tolist()),
        "is_base": False,
        "estimate": np.exp(scoring.shifts[groups]),
        **{name: getattr(totals, name)[groups] for name in ("rows", "exposure", "events") if name in table},
    }
    return pd.concat([table, pd.DataFrame(own)], ignore_index=True)


def exponentiated(table: pd.DataFrame) -> pd.DataFrame:
    """The estimates and their intervals as ratios. The standard error stays that of the logarithm."""
    with np.errstate(over="ignore"):
        return table.assign(
            **{name: np.exp(table[name]) for name in ("estimate", "unpruned", "conf_low", "conf_high")}
        )


def _bases(factors: Mapping[str, Factor], totals: Mapping[str, pd.DataFrame], base: Any) -> dict[str, int]:
    """The position of each factor's base among its points."""
    given, rule = (dict(base), "largest") if isinstance(base, Mapping) else ({}, base)
    if not isinstance(rule, str) or rule not in ("largest", "first"):
        raise OptionError(f"base must be 'largest', 'first', or a dict from factor to level, not {base!r}.")
    found = {}
    for code, factor in factors.items():
        name, labels = factor.expression.name, list(map(str, factor.points))
        sizes = (
            totals[name].get("exposure", totals[name]["rows"])
            if name in totals
            else factor.curve.shares
            if factor.curve
            else [1]
        )
        found[code] = int(np.argmax(np.nan_to_num(sizes))) if rule == "largest" else 0
        for key in {name, *factor.expression.columns} & given.keys():
            if (level := str(given.pop(key))) not in labels:
                raise OptionError(f"{name} has no level {level!r}. It has {list_names(labels)}.")
            found[code] = labels.index(level)
    if given:
        raise OptionError(f"The formula has no factor {next(iter(given))!r} to take a base of.")
    return found


def _contrasts(layout: Layout, bases: Mapping[str, int]) -> Iterator[tuple[str, Any, Floats]]:
    """The base row, and then each term's cells. An interaction's are what it adds to the terms below it."""

    def at(points: Mapping[str, Any], size: int) -> Floats:
        return layout.at_points(
            {code: points.get(code, np.full(size, bases[code])) for code in layout.factors}
        )

    yield BASE_RATE, "", at({}, 1)[0]
    sets = dict.fromkeys(some for t in range(len(layout.terms)) for some in subsets(layout.codes_of(t))[1:])
    for codes in {frozenset(codes): codes for codes in sets}.values():
        factors = [layout.factors[code] for code in codes]
        is_plain = [factor.levels is None and not factor.curve for factor in factors]
        places = [
            [at for at in range(len(each.points)) if at != bases[code] or (len(codes) == 1 and not plain)]
            for code, each, plain in zip(codes, factors, is_plain, strict=True)
        ]
        if np.prod(list(map(len, places))) > MAX_CELLS:
            raise LimitError(f"A rating table takes at most {MAX_CELLS:,} cells of one interaction.")
        cells = np.array(list(product(*places)), dtype=np.intp).reshape(-1, len(codes))
        rows = sum(
            (-1) ** (len(codes) - len(some))
            * at({code: cells[:, codes.index(code)] for code in some}, len(cells))
            for some in subsets(codes)
        )
        name = ":".join(factor.expression.name for factor in factors)
        for cell, row in zip(cells, np.atleast_2d(rows), strict=True):
            labels = [factor.points[place] for factor, place in zip(factors, cell, strict=True)]
            yield name, labels[0] if len(labels) == 1 else ":".join(map(str, labels)), row
