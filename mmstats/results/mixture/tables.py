"""A mixture's history, starts and gate, as frames."""

import numpy as np
import pandas as pd

from mmstats.records.mixture import MixtureRecord
from mmstats.similarity import chi2_logsf


def history_table(record: MixtureRecord) -> pd.DataFrame:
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
