"""Which factors are held as codes and which as columns, before and after the bins are chosen."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from mmstats.encoding.design import Design
from mmstats.encoding.factors import Factor
from mmstats.encoding.layout import Layout, lay_out
from mmstats.encoding.planning import Plan
from mmstats.formula.shaping import Shaping

# Up to this many levels, a factor has a coefficient and a test for each.
MOST_LEVELS_IN_COLUMNS = 100

# Given a draft in which the fine bins are coded factors, and their arguments: those factors with their bins.
BinChooser = Callable[[Design, Mapping[str, Shaping]], Mapping[str, Factor]]


def left_to_evidence(plan: Plan) -> list[str]:
    """The features that are a term of the model by themselves, and that no option concerns."""
    terms = plan.terms["model"]
    if plan.in_columns is None:
        return []
    uses, named = Counter(code for term in terms for code in term), set(map(_stem, plan.in_columns))
    return [
        code
        for code, feature in plan.features.items()
        if uses[code] == 1
        and (code,) in terms
        and named.isdisjoint([_stem(feature.expression.name), _stem(feature.expression.column or "")])
    ]


def large_factors(plan: Plan, factors: Mapping[str, Factor]) -> dict[str, Factor]:
    """The factors to hold as codes: those with many levels that stand alone in the model."""
    return {
        code: factors[code]
        for code in (left_to_evidence(plan) if () in plan.terms["model"] else ())
        if len(factors[code].levels or ()) > MOST_LEVELS_IN_COLUMNS
        and plan.features[code].contrast is None
        and not factors[code].has_bins
    }


def model_layout(plan: Plan, factors: Mapping[str, Factor], coded: Mapping[str, Factor]) -> Layout:
    terms = [term for term in plan.terms["model"] if coded.keys().isdisjoint(term)]
    return lay_out(list(dict.fromkeys([()] * bool(coded) + terms)), plan.features, factors)


def with_bins(
    plan: Plan, factors: Mapping[str, Factor], outline: Callable[[Layout], Design], choose: BinChooser
) -> dict[str, Factor]:
    """The factors, once the response has chosen their bins. ``outline`` makes a design of a layout."""
    shapings = {code: plan.features[code].shaping for code, factor in factors.items() if factor.has_bins}
    if not shapings:
        return dict(factors)
    coded = {code: factors[code] for code in shapings} | large_factors(plan, factors)
    draft = replace(outline(model_layout(plan, factors, coded)), coded=coded)
    return {**factors, **choose(draft, {code: own for code, own in shapings.items() if own})}


def _stem(name: str) -> str:
    """A term's name, given its own or one of its columns'."""
    return "".join(name.split()).partition("[")[0]
