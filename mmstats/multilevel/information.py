"""How much each group's rows can show of a difference between it and other groups."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by, inverse_root


@dataclass(frozen=True)
class GroupInformation:
    """A row a group: its information, at unit dispersion, on the intercept and on a typical standardised
    slope.

    ``among_all`` and ``in_model`` are what is left of ``own`` for a difference, once coefficients common to
    all groups, or to those of its model, are fitted. Little is left if its features are unlike theirs.
    """

    own: Floats
    among_all: Floats
    in_model: Floats

    @classmethod
    def of(cls, information: Floats, assignment: Ints, has_constant: bool) -> "GroupInformation":
        own, first = np.einsum("gjj->gj", information), int(has_constant)
        diagonals = [own]
        for owner in (np.zeros_like(assignment), assignment):
            root = inverse_root(add_by(owner, information, int(owner.max()) + 1)).inverse
            left = own - ((information @ root[owner]) ** 2).sum(axis=2)
            diagonals.append(np.where(left > 1e-9 * own, left, 0))
        slopes = max(own.shape[1] - first, 1)
        return cls(
            *(
                np.column_stack([d[:, :first].sum(axis=1), d[:, first:].sum(axis=1) / slopes])
                for d in diagonals
            )
        )
