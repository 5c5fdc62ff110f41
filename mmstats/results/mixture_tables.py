"""A mixture's comparisons, history, starts and gate, as frames."""

from itertools import combinations

import numpy as np
import pandas as pd

from mmstats.engine.linalg import solve
from mmstats.inference.equality import Outcome
from mmstats.mixture.adequacy import SizeTest
from mmstats.mixture.fit import MixtureFit
from mmstats.results.comparisons import Comparison
from mmstats.results.context import Context
from mmstats.similarity import chi2_logsf


def deciding_test(fit: MixtureFit) -> SizeTest | None:
    """The test of the fit's number of components against one fewer; None if there is one component."""
    return next((test for test in fit.tests if test.size == len(fit.components)), None)


def pairs(fit: MixtureFit) -> list[Comparison]:
    """If any two components were the same, one fewer would do. So that one test serves every pair."""
    test, found = deciding_test(fit), []
    for (i, first), (j, second) in combinations(enumerate(part.estimate for part in fit.components), 2):
        assert test is not None
        gap, cov = first.coefs - second.coefs, first.cov + second.cov
        statistic = float(gap @ solve(cov, gap)) if np.isfinite(cov).all() else np.nan
        found.append(Comparison(i, j, Outcome(statistic, len(gap), test.log_p), test.log_p_adjusted))
    return found


def history(fit: MixtureFit, alpha: float) -> pd.DataFrame:
    """A row for the components that emptied, for each merge, and for each test."""
    size = max([len(fit.components), *(merge.size for merge in fit.merges)])
    steps: list[dict] = [{"action": "empty", "before": size + fit.emptied, "after": size}] * bool(fit.emptied)
    steps += [
        {
            "action": "merge",
            "before": merge.size,
            "after": merge.kept,
            "s_score": np.exp(-merge.statistic / 2),
            "statistic": merge.statistic,
        }
        for merge in fit.merges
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
        for test in fit.tests
    ]
    names = ["action", "before", "after", "s_score", "statistic", "pvalue", "pvalue_adjusted", "log_pvalue"]
    return pd.DataFrame(steps, pd.RangeIndex(1, len(steps) + 1, name="step"), [*names, "null", "replicates"])


def starts(fit: MixtureFit) -> pd.DataFrame:
    """A row a start."""
    names = ["components", "kept", "objective", "llf", "steps", "converged", "trace"]
    rows = [[getattr(start, name) for name in names] for start in fit.starts]
    return pd.DataFrame(rows, pd.RangeIndex(1, len(rows) + 1, name="start"), names)


def gate(context: Context, fit: MixtureFit, labels: list[str]) -> pd.DataFrame:
    """The log odds of each later component against the first, in the user's units."""
    gating, names = fit.gating, context.design.gating_columns or ()
    to_user = np.zeros((1 + len(names), gating.width))
    to_user[0], to_user[1:, 1:] = np.append(1, -gating.centre @ gating.matrix), gating.matrix
    # A constant column has no coefficient of its own.
    varies = to_user.any(axis=1)
    to_user, terms = to_user[varies], np.array(["Intercept", *names])[varies].tolist()
    size, rows = len(labels), []
    cov = fit.cov.reshape(size, -1, size, len(fit.cov) // size)[:, -gating.width :, :, -gating.width :]
    for k in range(1, size):
        spread = cov[k, :, k] + cov[0, :, 0] - cov[k, :, 0] - cov[0, :, k]
        errors = np.sqrt(np.vecdot(to_user @ spread, to_user))
        estimate, unpruned = (to_user @ (m.gate[k] - m.gate[0]) for m in (fit.mixture, fit.unpruned))
        log_p = chi2_logsf((unpruned / errors) ** 2, 1)
        values = (estimate, unpruned, errors, np.exp(log_p), log_p)
        rows += [(labels[k], *row) for row in zip(terms, *values, strict=True)]
    columns = ["model", "term", "estimate", "unpruned", "std_error", "pvalue", "log_pvalue"]
    return pd.DataFrame(rows, columns=columns)
