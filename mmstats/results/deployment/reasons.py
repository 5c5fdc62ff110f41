"""The terms that raise each row's prediction most."""

import numpy as np
import pandas as pd
from scipy.sparse import csgraph

from mmstats.arrays import Floats
from mmstats.encoding import Encoded
from mmstats.errors import UnavailableError
from mmstats.records.record import Record

SEGMENT = "segment"


def reasons_table(record: Record, encoded: Encoded, n: int) -> pd.DataFrame:
    costs = _costs(record, encoded)
    rows = np.arange(len(encoded.x))
    # The first column stands for no reason, so only a cost above 0 beats it.
    values = np.ascontiguousarray(np.array([np.zeros(len(rows)), *costs.values()]).T)
    # What rounding leaves of a term that is at its average is no reason.
    least, names = 1e-12 * values.max(initial=0), np.array([None, *costs], dtype=object)
    reasons, amounts = {}, {}
    for place in range(1, n + 1):
        largest = values.argmax(axis=1)
        cost, values[rows, largest] = values[rows, largest], 0
        counts = (cost > least) & encoded.complete
        reasons[f"reason_{place}"] = pd.Series(names[largest * counts], dtype=object, copy=False)
        amounts[f"cost_{place}"] = np.where(counts, cost, np.nan)
    return pd.DataFrame(reasons | amounts, copy=False).set_axis(encoded.index)


def _costs(record: Record, encoded: Encoded) -> dict[str, Floats]:
    """Each term's part of each row's η, from that of the fit's average row, signed so that more raises the
    mean."""
    scoring, design, mean = record.scoring, record.design, record.columns.mean
    if scoring.gate is not None:
        raise UnavailableError(
            "A mixture's prediction is no sum of terms, so it has no reasons. Use groups or a Search."
        )
    # A term is read together with those that it contains, or its cost would depend on their coding.
    linked = np.array(
        [
            [
                t in own.parents or set(own.variables) == set(other.variables)
                for t, other in enumerate(design.terms)
            ]
            for own in design.terms
        ]
    )
    sets, found = csgraph.connected_components(linked)[1], {}
    for number in np.unique(sets):
        terms = [design.terms[t] for t in np.flatnonzero(sets == number)]
        columns = np.flatnonzero(record.per_column(sets == number))
        if terms[0].variables and scoring.all_coefs[:, columns].any():
            name = (
                terms[0].name
                if len(terms) == 1
                else " and ".join(dict.fromkeys(name for term in terms for name in term.variables))
            )
            found[name] = scoring.weighted_sum(encoded, (encoded.x[:, j] - mean[j] for j in columns), columns)
    for place, (factor, effects) in enumerate(zip(design.coded.values(), scoring.effects, strict=True)):
        assert encoded.codes is not None
        found[factor.expression.name] = np.append(effects, 0)[encoded.codes[:, place]]
    if scoring.pooled is not None:
        own = np.append(scoring.group_coefs @ mean, scoring.pooled @ mean)
        found[f"{SEGMENT} ({design.group_name})"] = own[encoded.groups] - np.average(
            own[:-1], weights=record.totals.count
        )
    rises = np.sign(record.family.link.slope(np.ones(1)))
    return {name: rises * cost for name, cost in found.items()}
