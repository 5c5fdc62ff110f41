"""Tables that several kinds of result share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.inference.outcomes import Comparison, Comparisons, Outcome, as_table
from mmstats.records.record import Record, SeveralRecord


@dataclass(frozen=True, repr=False)
class Collinearity:
    """``vif`` is each column's variance inflation factor, infinite if the others determine it.
    ``condition_number`` is that of the standardised columns. ``aliased`` names the columns left out."""

    vif: pd.Series
    condition_number: float
    aliased: list[str]

    def __repr__(self) -> str:
        aliased = f"\nAliased: {', '.join(self.aliased)}" if self.aliased else ""
        return (
            f"Variance inflation:\n{self.vif.to_string()}\nCondition number: "
            f"{self.condition_number:.4g}{aliased}"
        )


class TermRelevance(NamedTuple):
    precision: float
    edf: float
    log_bayes_factor: float
    kept: bool
    status: str


def relevance_table(record: Record) -> pd.DataFrame:
    rows = term_relevance(record)
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="term"), TermRelevance._fields)


def term_relevance(record: Record) -> dict[str, TermRelevance]:
    """The terms without columns, which are coded or have a single bin, come last."""
    found = map(TermRelevance, *(getattr(record.relevance, name) for name in TermRelevance._fields))
    rows = dict(zip((term.name for term in record.design.terms), found, strict=True))
    for shape in record.shapes:
        precision, edf, gain, kept, status = rows.get(shape.name, (np.inf, 0.0, 0.0, False, "dropped"))
        if shape.precision is not None and shape.precision < np.inf:
            precision, kept, status = shape.precision, True, "kept"
        if kept and shape.edf and shape.log_bayes_factor is not None:
            edf, gain = shape.edf, shape.log_bayes_factor
        rows[shape.name] = TermRelevance(precision, edf, gain, kept, status)
    return rows


def combination_table(record: Record) -> pd.DataFrame:
    """A row for each feature of each collinear set."""
    rows = [
        (number, record.design.columns[column], abs(weight), int(np.sign(weight)), found.correlation, enough)
        for number, (found, enough) in enumerate(
            zip(record.columns.sets, record.relevance.enough, strict=True), 1
        )
        for column, weight in zip(found.columns, found.weights, strict=True)
    ]
    return pd.DataFrame(rows, columns=["set", "term", "weight", "sign", "correlation", "enough"])


def heterogeneity_table(record: SeveralRecord, status: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame({"status": status, "sd": record.spread}, record.term_names)


def statuses(record: SeveralRecord, shown: Bools, coefs: Floats) -> list[str]:
    """Of each term. ``shown`` marks those that a test shows to vary, and ``coefs`` are all that predict."""
    starts = [term.start for term in record.design.terms]
    differs = np.logical_or.reduceat((coefs != coefs[0]).any(axis=0), starts)
    return np.select(
        [shown, differs, record.relevance.kept], ["varies", "may vary", "shared"], "dropped"
    ).tolist()


def outcome_columns(
    outcomes: Sequence[Outcome] | Floats, log_p_adjusted: Sequence[float] | Floats, of_groups: bool = True
) -> dict[str, np.ndarray]:
    """The columns that every table of tests has. The logarithms survive where the values underflow. The test
    ``of_groups`` has two degrees of freedom, which need not be whole."""
    statistic, df, log_p, df_resid = outcomes if isinstance(outcomes, np.ndarray) else as_table(outcomes)
    degrees = {"df": df, "df_resid": df_resid} if of_groups else {"df": df.astype(int)}
    return {
        "s_score": np.exp(-statistic / 2),
        "statistic": statistic,
        **degrees,
        "pvalue": np.exp(log_p),
        "pvalue_adjusted": np.exp(log_p_adjusted),
        "log_pvalue": log_p,
        "log_pvalue_adjusted": np.array(log_p_adjusted, dtype=float),
    }


def comparison_table(
    comparisons: Sequence[Comparison] | Comparisons, labels: Sequence[str], of_groups: bool = False
) -> pd.DataFrame:
    """A row a pair."""
    pairs = comparisons if isinstance(comparisons, Comparisons) else Comparisons.of(comparisons)
    names = pd.Index(labels)
    columns = outcome_columns(pairs.table, pairs.log_p_adjusted, of_groups)
    return pd.DataFrame({"first": names[pairs.first], "second": names[pairs.second]} | columns)
