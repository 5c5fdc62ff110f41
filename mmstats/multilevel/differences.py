"""Which terms the models of a multilevel fit differ in."""

from functools import cache, partial

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats
from mmstats.engine.basis import Basis
from mmstats.inference.equality import EqualityTests
from mmstats.inference.outcomes import Comparison
from mmstats.inference.termwise import (
    Measured,
    compare_terms,
    design_effects,
    group_evidence,
    measure,
    shared_log_p,
)
from mmstats.multilevel.comparisons import all_pairs, selection_log_p
from mmstats.multilevel.fit import MultilevelFit
from mmstats.progress import progress_bar
from mmstats.similarity import holm


def compare_columns(
    fit: MultilevelFit, tests: EqualityTests, terms: list[list[int]], intercept: int | None, merged: bool
) -> list[Comparison]:
    """Test each pair of models on each list of the user's columns, one of which may be the ``intercept``."""
    pairs, asked = all_pairs(fit), [_contrasts(tests.problem.basis, columns, intercept) for columns in terms]
    models = [
        measure(tests.problem, np.where(fit.assignment == m, 0, -1), estimate)
        for m, estimate in enumerate(fit.estimates)
    ]
    outcomes = []
    with progress_bar(tests.problem.control, "Comparing terms") as bar:
        for i, j in pairs:
            outcomes += [compare_terms(models[i], models[j], *contrasts) for contrasts in asked]
            bar.update()
    adjusted = holm([outcome.log_p for outcome in outcomes]).reshape(len(pairs), len(terms))
    if merged:
        adjusted = np.maximum(adjusted, selection_log_p(fit, pairs)[:, None])
    if len(models) < len(fit.assignment):
        unmerged = np.column_stack([_unmerged_log_p(fit, tests, models, *contrasts) for contrasts in asked])
        adjusted = np.maximum(adjusted, np.minimum(unmerged + np.log(len(terms)), 0))
    return list(map(Comparison, *np.repeat(pairs, len(terms), axis=0).T.tolist(), outcomes, adjusted.ravel()))


def _contrasts(basis: Basis, columns: list[int], intercept: int | None) -> tuple[Floats, bool]:
    """The columns other than the intercept as orthonormal working contrasts, and whether it is among them."""
    slopes = [j for j in columns if j != intercept and j not in basis.aliased]
    return np.linalg.qr(basis.to_user[slopes].T)[0].T, intercept in columns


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
