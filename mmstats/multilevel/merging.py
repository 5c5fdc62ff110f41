"""Three ways to reach an adequate multimodel: one in which every pair of models differs at level α."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np
from scipy import special

from mmstats.arrays import Bools, Floats
from mmstats.inference.equality import EqualityTests, Groups, each_alone, rough_statistics
from mmstats.inference.outcomes import Outcome
from mmstats.multilevel.cliques import largest_clique
from mmstats.multilevel.tree import Tree

# With more models than this, only each one's nearest neighbour is confirmed.
_MOST_MODELS_CONFIRMED = 7
# When all the pairs together hold more numbers than this, large models that are far apart are not tested.
_MOST_CELLS_TESTED_IN_FULL = 10**7
# With more models than this, nor are small ones, until merging has brought the number down.
_MOST_MODELS_SMALL = 40


@dataclass(frozen=True)
class MergeStep:
    """``action`` is "split" or "keep" for the test of a tree's node, and "merge" for a merge. A clique's
    outcome is that of its least similar pair. "confirm" is the test of all the groups of two final models."""

    action: str
    parts: tuple[Groups, ...]
    outcome: Outcome
    log_p_adjusted: float = np.nan
    node: int | None = None


@dataclass(frozen=True)
class Partition:
    """Each model's groups, and how they were found. ``exact`` is false if a clique search was cut short."""

    parts: list[Groups]
    steps: list[MergeStep] = field(default_factory=list)
    tree: Tree | None = None
    exact: bool = True


def merge_by_tree(tests: EqualityTests, tree: Tree, alpha: float, tick: Callable[[], object]) -> Partition:
    """From the root down, split a node of k groups out of K only if they differ at level α·k/K.

    The test compares all the node's groups, not its two branches: those were built to look different.
    """
    parts: list[Groups] = []
    steps: list[MergeStep] = []
    level = {tree.root: -np.inf}
    while level:
        parts += [(node,) for node in level if node < tree.n_groups]
        nodes = {node: tree.leaves(node) for node in level if node >= tree.n_groups}
        outcomes = tests.run([each_alone(groups) for groups in nodes.values()])
        below = {}
        for (node, groups), outcome in zip(nodes.items(), outcomes, strict=True):
            adjusted = float(np.clip(outcome.log_p + np.log(tree.n_groups / len(groups)), level[node], 0))
            split = adjusted <= np.log(alpha)
            steps.append(
                MergeStep(
                    "split" if split else "keep",
                    tuple(map(tree.leaves, tree.split(node))),
                    outcome,
                    adjusted,
                    node,
                )
            )
            if split:
                below.update(dict.fromkeys(tree.split(node), adjusted))
            else:
                parts.append(groups)
        level = below
        tick()
    # A node may have been cut along its noise. Then two of the pieces, taken together, pass as one model.
    while True:
        closing = merge_pairwise(tests, parts, alpha, tick)
        parts, steps = closing.parts, steps + closing.steps
        checks = _confirmations(tests, parts, alpha)
        weakest = max(
            checks, key=lambda check: (round(check.log_p_adjusted, 9), check.outcome.log_p), default=None
        )
        if weakest is None or weakest.log_p_adjusted <= np.log(alpha):
            return Partition(parts, steps + checks, tree)
        steps.append(replace(weakest, action="merge"))
        parts = _merged(parts, weakest.parts)


def _confirmations(tests: EqualityTests, parts: list[Groups], alpha: float) -> list[MergeStep]:
    """Test each pair of models as if its groups were a node of the tree, unless it is far past any doubt."""
    problem, statistic = tests.problem, _pair_table(tests, parts, alpha)[1]
    sizes, count = np.array(list(map(len, parts))), tests.add(problem.totals.count, parts)
    several = [part for part in parts if len(part) > 1]
    within = np.zeros(len(parts))
    within[sizes > 1] = [outcome.statistic for outcome in tests.run(list(map(each_alone, several)))]
    noise = np.maximum(tests.add(tests.sums.pearson, parts) / count, 1) ** (not problem.family.has_dispersion)
    df = (np.add.outer(sizes, sizes) - 1) * problem.basis.width
    excess = (statistic + np.add.outer(within, within)) / np.maximum.outer(noise, noise) - df
    deviations = (excess - 20) / np.sqrt(2 * df + 1e-9) + np.diag(np.full(len(parts), np.inf))
    sure = (deviations > 15) & (not problem.rows.has_clusters)
    if len(parts) > _MOST_MODELS_CONFIRMED:
        # A model that differs from its nearest neighbour differs from the rest.
        nearest = deviations == deviations.min(axis=0)
        sure |= ~(nearest | nearest.T)
    pairs = [(parts[i], parts[j]) for i, j in zip(*np.nonzero(np.triu(~sure, 1)), strict=True)]
    outcomes = tests.run([each_alone(first + second) for first, second in pairs])
    return [
        MergeStep(
            "confirm",
            pair,
            outcome,
            float(np.fmin(outcome.log_p + np.log(sizes.sum() / sum(map(len, pair))), 0)),
        )
        for pair, outcome in zip(pairs, outcomes, strict=True)
    ]


def merge_pairwise(
    tests: EqualityTests, parts: list[Groups], alpha: float, tick: Callable[[], object]
) -> Partition:
    """Merge the pair with the largest p-value, refit, and repeat until none exceeds α."""
    steps: list[MergeStep] = []
    while True:
        log_p, statistic = _pair_table(tests, parts, alpha)
        alike = np.triu(~(log_p <= np.log(alpha)), 1)
        if not alike.any():
            return Partition(parts, steps)
        # Once no tested pair is left to merge, a part too small to test joins the one most similar to it.
        first, second = np.nonzero(alike)
        best = np.lexsort((statistic[alike], -np.nan_to_num(log_p[alike], nan=-np.inf).round(9)))[0]
        pair = (parts[first[best]], parts[second[best]])
        steps.append(MergeStep("merge", pair, tests.run([pair])[0]))
        parts = _merged(parts, pair)
        tick()


def merge_cliques(
    tests: EqualityTests, parts: list[Groups], alpha: float, tick: Callable[[], object]
) -> Partition:
    """Merge the largest set of models of which no two differ, refit, and repeat. Among sets of one size,
    the thesis takes the smallest sum of p-values."""
    steps: list[MergeStep] = []
    exact = True
    while True:
        log_p = np.nan_to_num(_pair_table(tests, parts, alpha)[0], neginf=-np.inf)
        members, complete = largest_clique(np.exp(log_p), alpha)
        exact &= complete
        if len(members) < 2:
            return Partition(parts, steps, exact=exact)
        clique = tuple(parts[i] for i in members)
        i, j = min(combinations(members, 2), key=lambda pair: log_p[pair])
        steps.append(MergeStep("merge", clique, tests.run([(parts[i], parts[j])])[0]))
        parts = _merged(parts, clique)
        tick()


def _merged(parts: list[Groups], chosen: tuple[Groups, ...]) -> list[Groups]:
    return [part for part in parts if part not in chosen] + [tuple(sorted(sum(chosen, ())))]


def _pair_table(tests: EqualityTests, parts: list[Groups], alpha: float) -> tuple[Floats, Floats]:
    """ln p and the statistic of every pair. A pair that is spared its test has ln p = −∞, and a rough
    statistic."""
    size, width = len(parts), tests.problem.basis.width
    needed = np.triu(np.ones((size, size), dtype=bool), 1)
    log_p, statistic = np.full((size, size), -np.inf), np.zeros((size, size))
    costly = (size - 1) * tests.problem.totals.count.sum() * width > _MOST_CELLS_TESTED_IN_FULL
    if costly and not tests.problem.rows.has_clusters:
        statistic = rough_statistics(tests, parts)
        large = _large(tests, parts)
        far = statistic > 4 * special.chdtri(width, alpha) + 20
        needed &= ~(far & np.outer(large, large))
    outcomes = tests.run([(parts[i], parts[j]) for i, j in zip(*np.nonzero(needed), strict=True)])
    log_p[needed] = log_p.T[needed] = [outcome.log_p for outcome in outcomes]
    statistic[needed] = statistic.T[needed] = [outcome.statistic for outcome in outcomes]
    return log_p, statistic


def _large(tests: EqualityTests, parts: list[Groups]) -> Bools:
    """The parts in which a few heavy-tailed rows are unlikely to leave the robust test unsure."""
    problem, width = tests.problem, tests.problem.basis.width
    if problem.family.has_trials:
        return tests.add(np.einsum("gjj->g", tests.sums.information), parts) >= 2 * width**2
    return tests.add(problem.totals.count, parts) >= width * (
        1000 if len(parts) <= _MOST_MODELS_SMALL else 15
    )
