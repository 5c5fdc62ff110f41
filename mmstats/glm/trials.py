"""Rows that hold several binomial trials."""

import numpy as np

from mmstats.glm.arrays import Floats
from mmstats.glm.families import Family
from mmstats.glm.kernels import row_terms
from mmstats.glm.rows import Block


def repeats(block: Block) -> Floats:
    """The frequency weights: each row's count without its trials."""
    return block.count if block.trials is None else block.count / block.trials


def outcome_scores(family: Family, eta: Floats) -> list[Floats]:
    """The score of one trial in each row: if it is a success, and if it is a failure."""
    return [row_terms(family, eta, np.full_like(eta, y)).score for y in (1, 0)]
