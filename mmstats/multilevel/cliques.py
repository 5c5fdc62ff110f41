"""The largest set of models of which no two can be told apart."""

from itertools import chain, islice

import numpy as np

from mmstats.arrays import Bools, Floats

# The number of cliques grows exponentially when most pairs are alike, so the search has a budget.
MOST_CLIQUES = 5000


def largest_clique(pvalues: Floats, alpha: float) -> tuple[list[int], bool]:
    """The largest set whose pairs all have p > α, with the smallest sum of p-values among its equals, and
    whether the search was complete. If not, it is the best of those seen and of a greedy choice."""
    import networkx as nx  # noqa: PLC0415 (slow to import, and seldom needed)

    alike = (pvalues > alpha) & ~np.eye(len(pvalues), dtype=bool)
    weights = pvalues * alike
    # Ordering the models by their p-values keeps a search that is cut short independent of their names.
    order = np.argsort(-weights.sum(axis=1), kind="stable")
    alike, weights = alike[np.ix_(order, order)], weights[np.ix_(order, order)]
    search = nx.find_cliques(nx.from_numpy_array(alike))
    cliques = list(chain([_greedy(alike)], islice(search, MOST_CLIQUES)))
    size = max(map(len, cliques))
    best = min((c for c in cliques if len(c) == size), key=lambda c: weights[np.ix_(c, c)].sum())
    return sorted(order[best].tolist()), next(search, None) is None


def _greedy(alike: Bools) -> list[int]:
    """Take the model that rules out the fewest others, and repeat."""
    chosen, left = [], np.arange(len(alike))
    while len(left):
        chosen.append(int(left[np.argmax(alike[np.ix_(left, left)].sum(axis=1))]))
        left = left[alike[chosen[-1], left]]
    return chosen
