"""The tables of a fit with groups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mmstats.errors import UnavailableError
from mmstats.inference.outcomes import UNTESTED, Adjusted, Outcome
from mmstats.inference.wald import Wald
from mmstats.multilevel.merging import MergeStep
from mmstats.records.multilevel import MultilevelRecord
from mmstats.results.tables import heterogeneity_table, outcome_columns, relevance_table, statuses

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
