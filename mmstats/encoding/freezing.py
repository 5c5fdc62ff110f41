"""The design of a fit's final model: its kept terms as they were learned, and its segments as a factor."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from mmstats.arrays import Ints
from mmstats.encoding.arguments import is_array
from mmstats.encoding.binning import Binning
from mmstats.encoding.design import Design
from mmstats.encoding.factors import Factor
from mmstats.encoding.frame_rows import ColumnType
from mmstats.encoding.grouping import Grouping
from mmstats.encoding.layout import Layout
from mmstats.engine.terms import Term
from mmstats.errors import UnavailableError
from mmstats.formula.contrasts import LevelCoding
from mmstats.formula.lexer import Source
from mmstats.formula.limits import MAX_DUMMIES, check_columns
from mmstats.formula.names import Scope


def frozen_design(
    design: Design, kept: Collection[str], models: Ints, sets: Ints, varying: Collection[str]
) -> Design:
    """One model of the terms ``kept``. If the groups have several ``models``, each has its intercept; and
    each of their slope ``sets`` has its own coefficients of the ``varying`` terms."""
    chosen = {t for t, term in enumerate(design.terms) if term.name in kept or term.name == "Intercept"}
    layout = design.layout.subset(sorted(chosen.union(*(design.terms[t].parents for t in chosen))))
    types = dict(design.types)
    if design.grouping is not None and models.any():
        segment = _segments(design.grouping, models, "segment")
        slopes = segment if len(set(sets)) == len(set(models)) else _segments(design.grouping, sets, "slopes")
        own = [t for t, term in enumerate(layout.terms) if term.name in varying and term.name != "Intercept"]
        for term, factor in [(0, segment)] * ("Intercept" in layout.columns) + [(t, slopes) for t in own]:
            layout = _crossed(layout, term, factor)
        types.setdefault(segment.expression.columns[0], ColumnType("label"))
    coded = {code: factor for code, factor in design.coded.items() if factor.expression.name in kept}
    names = [term.name for term in layout.terms if term.name != "Intercept"] + [
        each.expression.name for each in coded.values()
    ]
    names = (
        ["0"] * ("Intercept" not in layout.columns)
        + names
        + [f"offset({each.name})" for each in design.offsets]
    )
    found = replace(
        design,
        formula=f"{design.response} ~ {' + '.join(names or '1')}",
        layout=layout,
        coded=coded,
        grouping=None,
        response_means=None,
    )
    read = {name for each in (*design.outcome.parts, *found.expressions) for name in each.columns}
    return replace(found, types={name: kind for name, kind in types.items() if name in read})


def _segments(grouping: Grouping, members: Ints, title: str) -> Factor:
    if (rule := grouping.rule) is not None and rule.binning is not None:
        expression, binning = rule.expression, rule.binning.merged(members[list(rule.binning.members)], 0)
    elif len(grouping.columns) == 1 and not is_array(grouping.columns[0], "groups"):
        expression = Scope(grouping.columns, {}).expression(Source.of_column(grouping.columns[0]))
        binning = Binning(
            None, grouping.values, tuple(members.tolist()), len(members), grouping.ordered, False
        )
    else:
        raise UnavailableError(
            "refit() makes the segments a factor, so they must be one column of the data. Add such a "
            "column, and pass it as groups=."
        )
    if members.max() >= MAX_DUMMIES:
        raise UnavailableError(
            f"refit() takes at most {MAX_DUMMIES:,} intercepts, not {members.max() + 1:,}. Merge the groups."
        )
    name = f"{title}({grouping.names[0]})"
    if binning.cuts is None and len(binning.members) == binning.missing_cell:
        return Factor(replace(expression, name=name)).binned(binning)
    # Levels or intervals may have joined the missing values, which the labels of bins cannot say.
    labels = tuple(binning.condition(grouping.names[0], {each}) for each in range(members.max() + 1))
    return Factor(replace(expression, name=name), levels=labels, binning=binning)


def _crossed(layout: Layout, t: int, factor: Factor) -> Layout:
    """With one more term: how term ``t`` differs at each later level of the factor from that at its first."""
    term, name, levels = layout.terms[t], factor.expression.name, factor.points
    stem = "" if term.name == "Intercept" else f"{term.name}:"
    columns = list(layout.columns)
    start = term.start
    products = [{**product, name: LevelCoding(len(levels), 0)} for product in layout.term_products[t]]
    for product in layout.term_products[t]:
        own = layout.columns[start : (start := start + math.prod(layout.widths(product)))]
        columns += [
            f"{column}:" * bool(stem) + f"{name}[T.{level}]" for level in levels[1:] for column in own
        ]
    check_columns(len(columns), "The refit")
    parents = (
        _marginal(layout, [term.name, *(layout.terms[p].name for p in term.parents)], name) if stem else ()
    )
    variables = tuple(dict.fromkeys(term.variables + factor.expression.columns))
    added = Term(stem + name, len(layout.columns), len(columns), parents, variables, False)
    return Layout(
        tuple(columns),
        (*layout.terms, added),
        {**layout.factors, name: factor},
        (*layout.products, *products),
    )


def _marginal(layout: Layout, names: Sequence[str], factor: str) -> tuple[int, ...]:
    wanted = {*names, factor, *(f"{name}:{factor}" for name in names)}
    return tuple(t for t, term in enumerate(layout.terms) if term.name in wanted)
