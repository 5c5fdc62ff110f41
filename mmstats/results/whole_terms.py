"""The summary's rows for terms that are read as a whole: curves, bins, large factors and combinations."""

import numpy as np

from mmstats.arrays import Bools
from mmstats.display.blocks import Table
from mmstats.display.numbers import count_of, format_number, format_probability, list_names, stars
from mmstats.records.record import Record
from mmstats.results.tables import relevance_table


def shaped_columns(record: Record) -> Bools:
    """The columns whose coefficients a summary leaves out."""
    return record.per_column(record.term_names.isin(list(_shapes(record))))


def combined_columns(record: Record) -> Bools:
    """The columns that have no test of their own in a summary, as their set has one."""
    tested = [name for test in record.term_tests if len(test.terms) > 1 for name in test.terms]
    return record.per_column(record.term_names.isin(tested))


def whole_term_blocks(record: Record) -> list[Table]:
    """Their table, if there are any."""
    forms: dict[tuple[str, ...], str] = {(name,): form for name, form in _shapes(record).items()}
    forms |= {test.terms: "combination" for test in record.term_tests if len(test.terms) > 1}
    if not forms:
        return []
    relevance = relevance_table(record)
    tests = {test.terms: test.log_p for test in record.term_tests}
    rows = []
    for names, form in sorted(forms.items(), key=lambda item: relevance.index.get_loc(item[0][0])):
        own = relevance.loc[list(names)]
        edf = format_number(round(own["edf"].sum(), 2), 3) if own["kept"].any() else own["status"].iloc[0]
        test = [format_probability(log_p := tests.get(names, np.nan)), stars(log_p)] if tests else []
        rows.append([list_names(names, 4), form, edf, *test])
    note = (
        "Each test is of no effect at all, given the other terms as they are shaped. It holds although "
        "the response chose the shape. " * bool(tests)
    )
    note += "effects() has the shapes." * bool(_shapes(record))
    titles = ["", "Form", "edf", "p-value", ""][: len(rows[0])]
    return [Table("Whole terms", titles, rows, "llrrl"[: len(titles)], [note.strip()], name="terms")]


def _shapes(record: Record) -> dict[str, str]:
    """What each is, by name. Without selection, or in a refit, a factor is listed level by level, as in R."""
    factors = {factor.expression.name: factor for factor in record.design.factors.values()}
    forms: dict[str, str] = {}
    for shape in record.shapes:
        factor = factors[shape.name]
        if factor.curve:
            # A number with two values has one coefficient, which is listed as any other.
            forms |= {shape.name: "curve"} if factor.width > 1 else {}
        elif shape.errors is not None or (
            not record.design.refitted and (factor.has_bins or record.options.select)
        ):
            forms[shape.name] = count_of(len(factor.levels or ()), "bin" if factor.has_bins else "level")
    return forms
