"""Whether the rows that a fit dropped differ in their response from the rest, and how to keep them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mmstats.arrays import Floats
from mmstats.encoding.design import Design
from mmstats.encoding.encoded import defined_rows
from mmstats.encoding.frame_rows import FrameRows
from mmstats.encoding.mask import read_role
from mmstats.encoding.response import Response
from mmstats.errors import DataError
from mmstats.formula.lexer import spelt

# A smaller share can move a fit little, and the saved mean of fewer rows could give one away.
_LEAST_SHARE, _FEWEST_ROWS = 0.05, 10
# The means must differ by this many standard errors (p < 0.001), and by this many of the response's SDs.
_CLEAR, _SIZEABLE = 3.3, 0.1


def with_response_means(design: Design, over: Callable[[Callable[[FrameRows], Any]], list[Any]]) -> Design:
    """The design, with its ``response_means`` if they call for a warning.

    ``over`` runs a function on the rows used of every partition, even if there are none.
    """
    counts = design.counts
    lost = sum(count for reason, count in counts.dropped.items() if not reason.startswith("zero"))
    if lost < max(_FEWEST_ROWS, _LEAST_SHARE * counts.total):
        return design
    parts = over(partial(_sums, design.outcome, design.role_columns))
    lines, rows, weight, total, square = np.sum(parts, axis=0).T
    if lines[1] < max(_FEWEST_ROWS, _LEAST_SHARE * counts.total) or not weight.all():
        return design
    means = total / weight
    scatter = max(square.sum() - total.sum() ** 2 / weight.sum(), 1e-12 * square.sum())
    least = max(_CLEAR**2 * scatter / rows.sum() * (1 / weight).sum(), _SIZEABLE**2 * scatter / weight.sum())
    return replace(design, response_means=tuple(means.tolist())) if np.ptp(means) ** 2 > least else design


def _sums(outcome: Response, roles: Mapping[str, str], used: FrameRows) -> Floats:
    """A row of sums for the rows used, and one for the others."""
    others = replace(used, chosen=np.delete(np.arange(len(used.frame)), used.positions))
    try:
        dropped = _sums_of(outcome, roles, defined_rows(outcome.parts, others).remaining())
    except DataError:
        # A row that the fit does not use may hold anything.
        dropped = np.zeros(5)
    return np.array([_sums_of(outcome, roles, used), dropped])


def _sums_of(outcome: Response, roles: Mapping[str, str], rows: FrameRows) -> Floats:
    """Of the rows whose response counts: lines, rows, and the weighted sums of 1, y and y²."""
    y, trials = outcome.read(rows)
    frequency, precision, exposure, trials = (
        np.ones(len(y)) if values is None else values
        for values in (
            *(
                read_role(rows, roles, role) if role in roles else None
                for role in ("freq_weights", "var_weights", "exposure")
            ),
            trials,
        )
    )
    exposure = np.ones(len(y)) if outcome.family.has_trials else exposure
    weight = frequency * trials * precision * exposure
    good = (weight > 0) & ~np.isnan(y)
    weight, y = weight[good], y[good] / exposure[good]
    return np.array([len(y), (frequency * trials)[good].sum(), weight.sum(), weight @ y, weight @ y**2])


def how_to_keep(design: Design) -> str:
    """Advice for the number and the label that are missing most often."""
    worst = sorted(design.counts.dropped, key=design.counts.dropped.__getitem__, reverse=True)
    names = [name for reason in worst if (name := reason.removeprefix("missing ")) in design.variables]
    examples: dict[bool, str] = {}
    for name in (name for name in names if design.types[name].kind != "time"):
        x, numeric = spelt(name), design.types[name].numeric
        filled = f"{x}.fillna({x}.median()) + {x}.isna()" if numeric else f"{x}.astype(str).fillna('missing')"
        examples.setdefault(numeric, f"{filled} in place of {x}")
    if not examples:
        return f"To keep them, fill in or correct the data; the commonest reason is {worst[0]!r}."
    more = ", and so on for each column with gaps" * (len(names) > len(examples))
    return f"To keep them, write {', and '.join(examples.values())}{more}."
