"""Which terms the models of a multilevel fit differ in."""

import numpy as np
from scipy import linalg

from mmstats.arrays import Floats
from mmstats.inference.equality import each_alone
from mmstats.inference.outcomes import UNTESTED, Comparison, Outcome
from mmstats.multilevel.comparisons import all_pairs, selection_log_p
from mmstats.multilevel.fit import MultilevelFit
from mmstats.multilevel.questions import GroupTests
from mmstats.progress import progress_bar
from mmstats.similarity import holm


def compare_columns(
    fit: MultilevelFit, tests: GroupTests, terms: list[list[int]], intercept: int | None, merged: bool
) -> list[Comparison]:
    """Test each pair of models on each list of the user's columns, one of which may be the ``intercept``.

    Groups that really differ in one term are also sorted by their noise in the others, which makes those look
    different too. So no adjusted p-value is below that of the same term in the groups that the pair was made
    from, one by one.
    """
    pairs, parts, size = all_pairs(fit), fit.structure.parts, len(tests.sums.at)
    sources = [
        tuple(range(size))
        if fit.tree is None
        else fit.tree.leaves(fit.tree.ancestor(np.array(parts[i] + parts[j])))
        for i, j in pairs
    ]
    outcomes: list[list[Outcome]] = []
    unmerged = np.full((len(pairs), len(terms)), -np.inf)
    with progress_bar(tests.problem.control, "Comparing terms") as bar:
        for t, columns in enumerate(terms):
            if not len(contrasts := _contrasts(tests, columns, intercept)):
                outcomes.append([UNTESTED] * len(pairs))
                continue
            test = tests.of(contrasts)
            outcomes.append(test.run([(parts[i], parts[j]) for i, j in pairs]))
            if len(parts) < size:
                log_p = {groups: test.run([each_alone(groups)])[0].log_p for groups in set(sources)}
                unmerged[:, t] = [
                    log_p[groups] + np.log(len(terms) * size / len(groups)) for groups in sources
                ]
            bar.update()
    by_pair = [outcome for row in zip(*outcomes, strict=True) for outcome in row]
    adjusted = np.maximum(holm([outcome.log_p for outcome in by_pair]), np.minimum(unmerged.ravel(), 0))
    if merged:
        adjusted = np.maximum(adjusted, np.repeat(selection_log_p(fit), len(terms)))
    return list(map(Comparison, *np.repeat(pairs, len(terms), axis=0).T.tolist(), by_pair, adjusted))


def _contrasts(tests: GroupTests, columns: list[int], intercept: int | None) -> Floats:
    """The user's columns as orthonormal contrasts of the working columns that may differ. The intercept
    stands for the linear predictor of the average row."""
    basis = tests.problem.basis
    rows = basis.to_user[[j for j in columns if j != intercept and j not in basis.aliased]]
    rows = np.vstack(
        [rows / np.linalg.norm(rows, axis=1, keepdims=True), np.eye(int(intercept in columns), basis.width)]
    )
    rows = rows * np.isin(np.arange(basis.width), tests.own)
    used = rows.any(axis=0)
    return linalg.orth(rows[:, used].T).T @ np.eye(basis.width)[used] if used.any() else rows[:0]
