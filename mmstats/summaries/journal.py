"""Models side by side, as a journal prints them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Floats
from mmstats.display.blocks import Table
from mmstats.display.numbers import format_count, format_interval
from mmstats.display.summary import Summary
from mmstats.errors import OptionError, require_probability
from mmstats.records.record import Record
from mmstats.summaries.parts import COVARIANCES, firth_note
from mmstats.tables.anova import Inferred

_COUNTS = ("Events", "Rows", "Groups")
_SHORT = {"Odds ratio": "OR", "Rate ratio": "RR", "Risk ratio": "RR", "Hazard ratio": "HR"}


class ModelTable(pd.DataFrame):
    """What `table` returns: a DataFrame of its cells as text, which prints as the table."""

    _metadata: ClassVar[list[str]] = ["_summary"]
    _summary: Summary

    def as_text(self) -> str:
        """Plain text."""
        return self._summary.as_text()

    def as_html(self) -> str:
        """HTML with inline rules and alignment, which pastes into Word."""
        return self._summary.as_html()

    def as_latex(self) -> str:
        """LaTeX, which needs the booktabs and longtable packages."""
        return self._summary.as_latex()

    def as_markdown(self) -> str:
        """A pipe table."""
        return self._summary.as_markdown()

    __repr__, _repr_html_ = as_text, as_html


class _Line(NamedTuple):
    """A line of one model: a ``contrast`` of its coefficients, or else a ``text``."""

    term: str
    level: str
    contrast: Floats | None = None
    text: str = ""


def table(
    fits: Any,
    exponentiate: bool | None = None,
    alpha: float = 0.05,
    labels: Mapping[str, str] | None = None,
    title: str = "",
) -> ModelTable:
    """Models side by side, as a journal prints them: reference rows, "OR (95% CI)", "<0.001", events and
    rows.

    The numbers are those of the unpruned fits or, with groups, the common effects.

    Parameters
    ----------
    fits
        A result, a list of them, or a dict from heading to result.
    exponentiate
        Whether to show ratios. By default, where the link gives them a meaning.
    labels
        The names to print, by term or by column of the data.

    Examples
    --------
    >>> import mmstats
    >>> credit = mmstats.datasets.load("german_credit")
    >>> print(table(mmstats.fit("bad ~ housing", credit)).iloc[1].tolist())
    ['', 'own', '0.51 (0.34 to 0.78)', '0.002']
    """
    named = (
        fits
        if isinstance(fits, Mapping)
        else {f"Model {number}": each for number, each in enumerate(fits, 1)}
        if isinstance(fits, list | tuple)
        else {"": fits}
    )
    if not named or not all(hasattr(each, "_inferred") for each in named.values()):
        raise OptionError("table takes a result of fit, a list of them, or a dict from heading to result.")
    sources = {str(name): each._inferred("table") for name, each in named.items()}
    block = journal_table(sources, exponentiate, alpha, labels or {})
    block = replace(
        block, rows=[*block.rows, *_counts([each.record for each in sources.values()])], ruled=True
    )
    found = ModelTable(block.rows, columns=["term", "level", *block.header[2:]])
    found._summary = Summary(title, [block])
    return found


def journal_table(
    sources: Mapping[str, Inferred], exponentiate: bool | None, alpha: float, labels: Mapping[str, str]
) -> Table:
    require_probability("alpha", alpha)
    header, cells, notes = ["", ""], list[dict[tuple[str, str], tuple[str, str]]](), list[str]()
    for name, source in sources.items():
        family, estimate = source.record.family, source.wald.estimate
        ratio = family.ratio_names.get(family.link) if exponentiate is not False else None
        short = _SHORT.get(ratio or "", "Ratio" if ratio or exponentiate else "Estimate")
        header += [f"{name} {short} ({100 - 100 * alpha:g}% CI)".strip(), "p"]
        cells.append(_cells(source, short != "Estimate", alpha))
        notes += [f"{short}: {ratio.lower()}."] if ratio else []
        what = "Common effects over the groups" if estimate.is_pooled else "Unpruned estimates"
        notes.append(f"{what}, with {COVARIANCES[estimate.cov_type]} errors.")
        notes += [firth_note(source.record)] * estimate.is_firth
        notes += [
            "Where the data chose the bins, the intervals take them as given, and p is that of the whole "
            "term."
        ] * bool(source.wald.chosen)
    keys = list(dict.fromkeys(key for each in cells for key in each))
    terms = dict.fromkeys(term for term, _ in keys)
    variables = {
        factor.name: factor.expression.columns
        for each in sources.values()
        for factor in each.record.design.terms.values()
    }
    rows = []
    for term in terms:
        label = (
            labels.get(term)
            or (labels.get(variables[term][0]) if len(variables.get(term, ())) == 1 else None)
            or term
        )
        for place, key in enumerate(key for key in keys if key[0] == term):
            rows.append(
                [label * (not place), key[1], *(cell for each in cells for cell in each.get(key, ("", "")))]
            )
    return Table(
        "",
        header,
        rows,
        "ll".ljust(len(header), "r"),
        [" ".join(dict.fromkeys(notes))],
        stub=2,
        name="ratios",
    )


def _cells(source: Inferred, ratios: bool, alpha: float) -> dict[tuple[str, str], tuple[str, str]]:
    lines = [line for line in _lines(source) if line.term != "Intercept" or not ratios]
    width = len(source.wald.names)
    whole = {each.terms[0]: each.test.log_p for each in source.record.term_tests() if len(each.terms) == 1}
    found = source.of_rows(
        np.array([np.zeros(width) if line.contrast is None else line.contrast for line in lines]).reshape(
            -1, width
        ),
        alpha,
    )
    numbers = np.array([found[name] for name in ("unpruned", "conf_low", "conf_high")]).T
    cells: dict[tuple[str, str], tuple[str, str]] = {}
    for line, values, p in zip(lines, numbers, found["pvalue"], strict=True):
        if line.contrast is None:
            shown = line.text, _pvalue(np.exp(whole.get(line.term, np.nan)))
        elif not line.contrast.any():
            shown = f"{int(ratios)} (reference)", _pvalue(np.exp(whole.get(line.term, np.nan)))
        else:
            shown = format_interval(values, ratios), _pvalue(p)
        cells[line.term, line.level] = shown
    return cells


def _lines(source: Inferred) -> Iterator[_Line]:
    design = source.record.design
    effects, identity = design.layout.main_effects, np.eye(len(design.columns))
    for t, term in enumerate(design.spans):
        own, (factor, coding) = identity[term.start : term.stop], effects.get(t, (None, identity))
        if factor and factor.levels is None and factor.form:
            yield _Line(term.name, "", text=factor.form)
        elif factor and factor.levels and term.width < len(coding):
            base = coding[coding.any(axis=1).argmin()]
            yield from (
                _Line(term.name, str(level), (row - base) @ own)
                for level, row in zip(factor.levels, coding, strict=True)
            )
        else:
            names = "|".join(
                re.escape(design.layout.terms[code].expression.name) for code in design.layout.codes_of(t)
            )
            level = re.compile(rf"(?:^|:)(?:{names})\[(?:T\.)?(.*?)\](?=$|:(?:{names}))")
            for column, row in zip(design.columns[term.start : term.stop], own, strict=True):
                yield _Line(term.name, ", ".join(level.findall(column)), row)
    for factor in design.coded.values():
        yield _Line(factor.name, "", text=f"{len(factor.levels or ()):,} levels")


def _pvalue(p: float) -> str:
    return "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def _counts(records: Sequence[Record]) -> list[list[str]]:
    def of(record: Record) -> dict[str, float]:
        sampled, models, grouping = record.totals.sampled, record.models, record.design.grouping
        found = (
            {"Events": sum(each.events for each in models)}
            if record.family.counts_events and not sampled
            else {}
        )
        found["Rows"] = sum(each.rows if sampled else each.count for each in models)
        return found | ({"Groups": len(grouping.values)} if grouping and not record.scoring.is_single else {})

    counts = list(map(of, records))
    names = [name for name in _COUNTS if any(name in each for each in counts)]
    return [
        [
            name,
            "",
            *(
                cell
                for each in counts
                for cell in (format_count(round(each[name], 1)) if name in each else "", "")
            ),
        ]
        for name in names
    ]


def with_ratios(summary: Summary, source: Inferred, alpha: float | None) -> Summary:
    """A summary with a table of odds or rate ratios after that of its coefficients."""
    family, blocks = source.record.family, list(summary.blocks)
    title = family.ratio_names.get(family.link, "Exponentiated coefficient") + "s"
    table = replace(journal_table({"": source}, True, alpha or 0.05, {}), title=title)
    places = [
        place
        for place, block in enumerate(blocks)
        if getattr(block, "name", "") in ("models", "coefficients")
    ]
    blocks.insert(places[-1] + 1, table)
    return replace(summary, blocks=blocks)
