"""Tables that several kinds of result share.

The tables of a fit with groups.

A mixture's history, starts and gate, as frames.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mmstats.arrays import Bools, Floats
from mmstats.errors import UnavailableError
from mmstats.inference.outcomes import UNTESTED, Adjusted, Comparison, Comparisons, Outcome, as_table
from mmstats.inference.wald import Wald
from mmstats.models.multilevel.merging import MergeStep
from mmstats.records.record import Record, SeveralRecord
from mmstats.records.several import MixtureRecord, MultilevelRecord
from mmstats.similarity import chi2_logsf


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
    rows = dict(zip((term.name for term in record.design.spans), found, strict=True))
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
    starts = [term.start for term in record.design.spans]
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


ROOTS = ("intercepts", "slopes")


def tests_table(record: MultilevelRecord) -> pd.DataFrame:
    return _table(record.roots, pd.Index(ROOTS, name="test"))


def search_table(record: MultilevelRecord) -> pd.DataFrame:
    found = record.search
    table = _table(
        [Adjusted(each.outcome, each.log_p_adjusted) for each in found],
        pd.Index([each.name for each in found], name="candidate"),
    )
    return table.assign(n_groups=[each.n_groups for each in found], gain=[each.gain for each in found])


def terms_table(record: MultilevelRecord) -> pd.DataFrame:
    """A row a term, with the test of whether it varies."""
    tests = _table(record.terms, record.term_names)[["pvalue", "pvalue_adjusted"]]
    kept = relevance_table(record)["kept"]
    table = heterogeneity_table(record, term_statuses(record)).join(tests).reindex(kept.index)
    return table.fillna({"status": kept.map({True: "shared", False: "dropped"}), "sd": 0.0})


def term_statuses(record: MultilevelRecord) -> list[str]:
    log_p, scoring = np.array([test.log_p_adjusted for test in record.terms] or np.nan), record.scoring
    coefs = scoring.coefs if scoring.shifts is None else scoring.group_coefs
    return statuses(record, log_p <= np.log(record.options.alpha), coefs)


def common_inference(record: MultilevelRecord) -> Wald:
    if record.common is None:
        raise UnavailableError("This model was saved before common effects were estimated. Fit it again.")
    return record.wald(record.common)


def common_table(record: MultilevelRecord) -> pd.DataFrame:
    wald = common_inference(record)
    low, high = wald.conf_int(record.options.alpha).T
    columns = {
        "estimate": wald.params,
        "std_error": wald.bse,
        "df": wald.df,
        "conf_low": low,
        "conf_high": high,
    }
    return pd.DataFrame(columns | {"pvalue": np.exp(wald.log_pvalues)}, record.design.columns, copy=True)


def history_table(record: MultilevelRecord, labels: pd.Index) -> pd.DataFrame:
    steps, values = list(record.steps), labels.tolist()
    if (tree := record.tree) is not None:
        joins = zip(tree.children.tolist(), tree.heights, strict=True)
        steps = [
            MergeStep("join", tuple(map(tree.leaves, pair)), Outcome(q, 0, np.nan), tested="")
            for pair, q in joins
        ] + steps
    columns = {
        "action": [step.action for step in steps],
        "parts": [tuple(tuple(values[group] for group in part) for part in step.parts) for step in steps],
        "n_groups": [sum(map(len, step.parts)) for step in steps],
    }
    tests = outcome_columns([step.outcome for step in steps], [step.log_p_adjusted for step in steps])
    tested = {"tested": [step.tested for step in steps]}
    return pd.DataFrame(columns | tests | tested, pd.RangeIndex(1, len(steps) + 1, name="step"))


def _table(tests: Sequence[Adjusted], index: pd.Index) -> pd.DataFrame:
    tests = tests or [Adjusted(UNTESTED, np.nan)] * len(index)
    columns = outcome_columns([test.outcome for test in tests], [test.log_p_adjusted for test in tests])
    table = pd.DataFrame(columns, index)
    table.loc[table["log_pvalue"].isna(), ["s_score", "statistic"]] = np.nan
    return table


def mixture_history_table(record: MixtureRecord) -> pd.DataFrame:
    """A row for the components that emptied, for each merge, and for each test."""
    alpha = record.options.alpha
    size = max([len(record.models), *(merge.size for merge in record.merges)])
    steps: list[dict] = [{"action": "empty", "before": size + record.emptied, "after": size}] * bool(
        record.emptied
    )
    steps += [
        {
            "action": "merge",
            "before": merge.size,
            "after": merge.kept,
            "s_score": np.exp(-merge.statistic / 2),
            "statistic": merge.statistic,
        }
        for merge in record.merges
    ]
    steps += [
        {
            "action": "split" if test.rejects(alpha) else "keep",
            "before": test.size - 1,
            "after": test.size - (not test.rejects(alpha)),
            "statistic": test.statistic,
            "pvalue": np.exp(test.log_p),
            "pvalue_adjusted": np.exp(test.log_p_adjusted),
            "log_pvalue": test.log_p,
            "null": "bootstrap" if test.replicates else "bound",
            "replicates": test.replicates,
        }
        for test in record.tests
    ]
    names = ["action", "before", "after", "s_score", "statistic", "pvalue", "pvalue_adjusted", "log_pvalue"]
    return pd.DataFrame(steps, pd.RangeIndex(1, len(steps) + 1, name="step"), [*names, "null", "replicates"])


def start_table(record: MixtureRecord) -> pd.DataFrame:
    """A row a start."""
    names = ["components", "kept", "objective", "llf", "steps", "converged", "trace"]
    rows = [[getattr(start, name) for name in names] for start in record.starts]
    return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="start"), names)


def gate_table(record: MixtureRecord) -> pd.DataFrame:
    """The log odds of each later model against the first."""
    gate, unpruned, rows = record.scoring.gate, record.unpruned.gate, []
    assert gate is not None
    assert unpruned is not None
    # A constant column has no coefficient of its own.
    shown = [0, *(j for j in range(1, gate.shape[1]) if gate[:, j].any() or unpruned[:, j].any())]
    terms = np.array(["Intercept", *(record.design.gating_columns or ())])[shown].tolist()
    for k, label in enumerate(record.scoring.labels[1:], 1):
        estimate, alone = ((table[k] - table[0])[shown] for table in (gate, unpruned))
        errors = record.gate_errors(k)[shown]
        log_p = chi2_logsf((alone / errors) ** 2, 1)
        rows += [
            (label, *row) for row in zip(terms, estimate, alone, errors, np.exp(log_p), log_p, strict=True)
        ]
    return pd.DataFrame(
        rows, columns=["model", "term", "estimate", "unpruned", "std_error", "pvalue", "log_pvalue"]
    )
