"""Which terms the models of a multilevel fit differ in."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from mmstats.arrays import Floats
from mmstats.encoding.coding import chosen_columns, layout_coding
from mmstats.errors import LimitError
from mmstats.inference.equality import EqualityTests, Outcome
from mmstats.inference.termwise import (
    Measured,
    compare_terms,
    design_effects,
    group_evidence,
    measure,
    shared_log_p,
)
from mmstats.multilevel.fit import MultilevelFit
from mmstats.progress import progress_bar
from mmstats.results.comparisons import all_pairs, outcome_columns, selection_log_p
from mmstats.results.context import Context, needs_rows
from mmstats.similarity import holm

MAX_TERM_TESTS = 50_000


def compare_on(
    context: Context, fit: MultilevelFit, tests: EqualityTests | None, labels: Sequence[str], terms: Any
) -> pd.DataFrame:
    """A row a pair, testing the named terms or columns together."""
    coding = layout_coding(context.design.layout)
    chosen = chosen_columns([coding], terms)
    columns = [j for j, key in enumerate(coding.keys) if key in chosen]
    return _table(context, fit, tests, labels, {"": columns}).drop(columns="term")


def difference_table(
    context: Context, fit: MultilevelFit, tests: EqualityTests | None, labels: Sequence[str]
) -> pd.DataFrame:
    """A row for each pair and term."""
    terms = {term.name: list(range(term.start, term.stop)) for term in context.design.terms}
    return _table(context, fit, tests, labels, terms)


def _table(
    context: Context,
    fit: MultilevelFit,
    tests: EqualityTests | None,
    labels: Sequence[str],
    terms: dict[str, list[int]],
) -> pd.DataFrame:
    size = len(labels) * (len(labels) - 1) // 2 * len(terms)
    if size > MAX_TERM_TESTS:
        raise LimitError(
            f"{len(labels):,} models make {size:,} tests of terms, and the limit is {MAX_TERM_TESTS:,}. See "
            "heterogeneity, or pass the models that matter to mmstats.compare."
        )
    pairs = all_pairs(fit)
    outcomes: list[Outcome] = []
    adjusted = np.zeros(0)
    if pairs:
        if tests is None:
            raise needs_rows("Testing terms")
        outcomes, adjusted = _run(context, fit, tests, list(terms.values()))
    names = {
        "first": [labels[i] for i, _ in pairs for _ in terms],
        "second": [labels[j] for _, j in pairs for _ in terms],
        "term": list(terms) * len(pairs),
    }
    return pd.DataFrame(names | outcome_columns(outcomes, adjusted.tolist()))


def _run(
    context: Context, fit: MultilevelFit, tests: EqualityTests, terms: list[list[int]]
) -> tuple[list[Outcome], Floats]:
    """The outcomes and their adjusted ln p, pair by pair and within a pair term by term."""
    pairs, asked = all_pairs(fit), [_contrasts(context, columns) for columns in terms]
    models = [
        measure(tests.problem, np.where(fit.assignment == m, 0, -1), estimate)
        for m, estimate in enumerate(fit.estimates)
    ]
    outcomes = []
    with progress_bar(context.options.control, "Comparing terms") as bar:
        for i, j in pairs:
            outcomes += [compare_terms(models[i], models[j], *contrasts) for contrasts in asked]
            bar.update()
    adjusted = holm([outcome.log_p for outcome in outcomes]).reshape(len(pairs), len(terms))
    if context.options.merge:
        adjusted = np.maximum(adjusted, selection_log_p(fit, pairs)[:, None])
    if len(models) < len(fit.assignment):
        unmerged = np.column_stack([_unmerged_log_p(fit, tests, models, *contrasts) for contrasts in asked])
        adjusted = np.maximum(adjusted, np.minimum(unmerged + np.log(len(terms)), 0))
    return outcomes, adjusted.ravel()


def _contrasts(context: Context, columns: list[int]) -> tuple[Floats, bool]:
    """The columns other than the intercept as orthonormal working contrasts, and whether it is among them."""
    names, basis = context.design.columns, context.basis
    slopes = [j for j in columns if names[j] != "Intercept" and j not in basis.aliased]
    return np.linalg.qr(basis.to_user[slopes].T)[0].T, any(names[j] == "Intercept" for j in columns)


def _unmerged_log_p(
    fit: MultilevelFit, tests: EqualityTests, models: list[Measured], contrasts: Floats, intercept: bool
) -> Floats:
    """For each pair, ln p of "the groups from which the two were made all share these coefficients".

    Groups that really differ in one term are also sorted by their noise in the others, which makes those
    look different too. A test of the groups one by one owes nothing to that sorting.
    """
    pairs, tree, parts, size = all_pairs(fit), fit.partition.tree, fit.partition.parts, len(fit.assignment)
    if intercept:
        contrasts = linalg.orth(np.vstack([contrasts, np.eye(1, contrasts.shape[1])]).T).T
    if not len(contrasts):
        return np.full(len(pairs), np.nan)
    inflation = fit.intervals.dispersions[:size] * design_effects(models, contrasts)[fit.assignment]
    log_p = cache(partial(shared_log_p, *group_evidence(tests.sums, contrasts, inflation + 1e-100)))
    sets = [
        tuple(range(size)) if tree is None else tree.leaves(tree.ancestor(parts[i] + parts[j]))
        for i, j in pairs
    ]
    return np.array([log_p(groups) + np.log(size / len(groups)) for groups in sets])
