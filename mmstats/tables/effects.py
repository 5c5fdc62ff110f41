"""The shape of each term, and the table of bins.

The rating table: a base rate, and the factor by which each level multiplies it.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.design.design import Design
from mmstats.design.layout import Layout, subsets
from mmstats.display.numbers import list_names
from mmstats.engine.linalg import inverse_root
from mmstats.errors import LimitError, OptionError, UnavailableError, require_probability
from mmstats.inference.wald import Wald, quantile
from mmstats.records.record import Record, ShapeRecord
from mmstats.tables.anova import Inferred
from mmstats.terms.base import Factor

_COLUMNS = ["term", "value", "rows", "effect", "conf_low", "conf_high"]
# A plain number is shown at these many standard deviations from its mean.
_STEPS = np.array([-2.0, 0, 2])


class _Points(NamedTuple):
    """Where a term is shown: its ``values``, their ``rows``, and the centred ``contrasts`` of its columns."""

    name: str
    span: slice
    values: Sequence[Any]
    rows: Floats
    contrasts: Floats


def effects_table(record: Record, wald: Wald | None, alpha: float) -> pd.DataFrame:
    """Of a record's one model. A band is stretched, if need be, to hold the effect."""
    shapes, found = {shape.name: shape for shape in record.shapes}, []
    for points in _points(record):
        effect = points.contrasts @ record.scoring.coefs[0, points.span]
        band = _band(points, effect, wald, shapes.get(points.name), alpha)
        found.append((points.name, points.values, points.rows, effect, *band))
    for factor, effect in zip(record.design.coded.values(), record.scoring.effects, strict=True):
        shape = shapes[factor.expression.name]
        assert shape.errors is not None and shape.rows is not None
        reach = quantile(alpha, np.inf) * shape.errors[:-1]
        found.append((shape.name, factor.levels or (), shape.rows, effect, effect - reach, effect + reach))
    tables = [
        pd.DataFrame(
            dict(
                zip(
                    _COLUMNS,
                    (
                        name,
                        pd.Series(values, dtype=object),
                        rows,
                        effect,
                        np.minimum(low, effect),
                        np.maximum(high, effect),
                    ),
                    strict=True,
                )
            )
        )
        for name, values, rows, effect, low, high in found
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=_COLUMNS)


def average_sizes(record: Record, coefs: Floats) -> dict[str, Floats]:
    """By term, the mean absolute effect over the rows under each of ``coefs`` (models × columns). It is
    negative where the effects run against those of the model in which they are largest.

    A range would be set by the last knot of a long tail, which a handful of rows decide.
    """
    found = {}
    for points in _points(record):
        effects, shares = coefs[:, points.span] @ points.contrasts.T, points.rows / points.rows.sum()
        sizes = np.abs(effects) @ shares
        against = effects @ (shares * np.sign(effects[sizes.argmax()])) < 0
        found[points.name] = np.where(against, -sizes, sizes)
    return found


def chosen_effects(table: pd.DataFrame, design: Design, terms: str | Sequence[str] | None) -> pd.DataFrame:
    """The rows of these terms, which may be named by their columns of the data."""
    if terms is None:
        return table
    names, chosen = list(dict.fromkeys(table["term"])), set()
    columns = {factor.expression.name: factor.expression.columns for factor in design.factors.values()}
    for wanted in terms if isinstance(terms, list | tuple) else [terms]:
        found = [name for name in names if name == wanted] or [
            name for name in names if columns[name] == (wanted,)
        ]
        if not found:
            raise OptionError(
                f"There is no effect of {wanted!r} to show. Choose from {list_names(names)}: the main "
                "effects that are a factor, one number, s() or bins()."
            )
        chosen.update(found)
    return table[table["term"].isin(chosen)].reset_index(drop=True)


def bins_table(record: Record) -> pd.DataFrame:
    """The totals are those of all the rows. Of several models, each has its own column of effects."""
    shapes, family = {shape.name: shape for shape in record.shapes}, record.family
    titles = (
        ["effect"] if record.scoring.is_single else [f"effect_{label}" for label in record.scoring.labels]
    )
    has_exposure, tables = not np.isnan(record.totals.exposure).all(), []
    for points in _points(record):
        if (shape := shapes.get(points.name)) is None or shape.cases is None:
            continue
        assert shape.response is not None and shape.at_risk is not None
        size = shape.at_risk if has_exposure else shape.cases
        columns: dict[str, Any] = {"term": points.name, "bin": list(points.values), "rows": points.rows}
        columns |= {"events": shape.response} if family.counts_events else {}
        columns |= {"exposure": size} if has_exposure else {}
        columns["rate"] = shape.response / np.where(size > 0, size, np.nan)
        columns |= zip(titles, record.scoring.coefs[:, points.span] @ points.contrasts.T, strict=True)
        columns["woe"], columns["iv"] = _evidence(
            shape.response, size - shape.response * family.has_trials, family.is_unbounded
        )
        tables.append(pd.DataFrame(columns))
    if not tables:
        return pd.DataFrame(columns=["term", "bin", "rows", "rate", *titles, "woe", "iv"])
    return pd.concat(tables, ignore_index=True)


def _evidence(events: Floats, others: Floats, undefined: bool) -> tuple[Floats, Floats]:
    """ln(share of the others ÷ share of the events), as scorecards have it, and its part of the
    divergence."""
    if undefined or np.isnan(events + others).any() or not min(events.sum(), others.sum()) > 0:
        return events * np.nan, events * np.nan
    # Half an event keeps a bin that has none finite.
    bad, good = (
        np.where(each > 0, each, min(0.5, each[each > 0].min() / 2)) / each.sum() for each in (events, others)
    )
    woe = np.log(good / bad) * (events + others > 0)
    return woe, (good - bad) * woe


def _points(record: Record) -> Iterator[_Points]:
    design, columns, shapes = record.design, record.columns, {shape.name: shape for shape in record.shapes}
    total = (record.totals.rows if record.totals.sampled else record.totals.count).sum()
    for t, (factor, coding) in design.layout.main_effects().items():
        name, span = design.spans[t].name, slice(design.spans[t].start, design.spans[t].stop)
        if factor.curve or factor.levels:
            values, shares = _distribution(design, factor, coding, columns.mean[span], shapes.get(name))
            tallied = shapes[name].rows if name in shapes else None
            yield _Points(
                name, span, values, shares * total if tallied is None else tallied, coding - shares @ coding
            )
        elif factor.width == 1:
            mean, sd = columns.mean[span], columns.sd[span]
            if columns.is_indicator[span.start]:
                yield _Points(
                    name, span, [0, 1], np.append(1 - mean, mean) * total, np.array([-mean, 1 - mean])
                )
            else:
                yield _Points(
                    name, span, (mean + sd * _STEPS).tolist(), _STEPS * np.nan, (sd * _STEPS)[:, None]
                )
    for factor in design.tallied:
        if factor.levels and len(factor.levels) == 1:
            yield _Points(
                factor.expression.name, slice(0), factor.levels, np.array([total]), np.zeros((1, 0))
            )


def _distribution(
    design: Design, factor: Factor, coding: Floats, means: Floats, shape: ShapeRecord | None
) -> tuple[Sequence[Any], Floats]:
    """A factor's levels or a curve's points, and their shares of the rows."""
    if factor.curve and not design.refitted:
        return factor.points, np.array(factor.curve.shares)
    if shape and (sizes := shape.rows if shape.cases is None else shape.cases) is not None:
        return factor.levels or (), sizes / sizes.sum()
    shares = np.linalg.lstsq(np.vstack([np.ones(len(coding)), coding.T]), np.append(1, means))[0]
    return factor.points, np.maximum(shares, 0)


def _band(
    points: _Points, effect: Floats, wald: Wald | None, shape: ShapeRecord | None, alpha: float
) -> tuple[Floats, Floats]:
    """Its two ends. A curve's is its posterior's, and any other the unpruned fit's."""
    if wald is None or wald.estimate.cov is None:
        return np.full(len(points.rows), np.nan), np.full(len(points.rows), np.nan)
    estimate, rows = wald.estimate, np.zeros((len(points.rows), len(wald.names)))
    rows[:, points.span] = points.contrasts
    if shape is None or shape.prior is None:
        reach = quantile(alpha, np.maximum(estimate.degrees(rows), 1)) * estimate.errors(rows)
        return rows @ estimate.coefs - reach, rows @ estimate.coefs + reach
    known = np.flatnonzero(wald.known[points.span])
    columns, root = known + points.span.start, shape.prior
    # With Σ the unpruned covariance and V the prior's, the posterior's is V − V(V + Σ)⁻¹V.
    inverse = inverse_root(root[known] @ root[known].T + wald.cov[columns[:, None], columns]).inverse
    along = points.contrasts @ root
    gain = along @ root[known].T @ inverse
    errors = np.sqrt(np.maximum(np.vecdot(along, along) - np.vecdot(gain, gain), 0))
    # The errors hold about the posterior's mean given the unpruned fit. Where outcomes are certain, the
    # fitted curve goes far beyond that.
    mean, reach = gain @ (inverse.T @ estimate.coefs[columns]), quantile(alpha, estimate.df) * errors
    return np.minimum(effect, mean) - reach, np.maximum(effect, mean) + reach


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
    sets = dict.fromkeys(some for t in range(len(layout.spans)) for some in subsets(layout.codes_of(t))[1:])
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


def rating_table(record: Record, models: Mapping[str, Inferred], base: Any, alpha: float) -> pd.DataFrame:
    """The relativities of each of a fit's ``models``, one after another."""
    totals = {each.name: each.table for each in record.require_development("relativities()").levels()}
    require_probability("alpha", alpha)
    tables = {label: relativities(model, totals, base, alpha) for label, model in models.items()}
    if record.scoring.is_single:
        return next(iter(tables.values()))
    tables = {label: with_groups(table, record, m) for m, (label, table) in enumerate(tables.items())}
    return pd.concat(tables, names=["model"]).reset_index("model").reset_index(drop=True)
