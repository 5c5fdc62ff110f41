"""How much each group's rows can show of a difference between it and other groups."""

from dataclasses import dataclass

import numpy as np

from mmstats.arrays import Floats, Ints
from mmstats.engine.linalg import add_by, inverse_root
from mmstats.inference.unpruned import UnprunedFit


@dataclass(frozen=True, eq=False)
class GroupInformation:
    """Information at unit dispersion, with one column for the intercept and one for a typical standardised
    slope.

    ``among_all`` and ``in_model`` are what is left of each group's ``own`` for a difference, once
    coefficients common to all groups, or to those of its model, are fitted. Little is left if its features
    are unlike theirs. ``precision`` has a row for each model: that of its estimates, or NaN if it is unknown.
    ``dispersions`` has each group's, and then that of all.
    """

    own: Floats
    among_all: Floats
    in_model: Floats
    precision: Floats
    dispersions: Floats


def group_information(
    information: Floats,
    assignment: Ints,
    estimates: list[UnprunedFit],
    dispersions: Floats,
    has_constant: bool,
) -> GroupInformation:
    """From each group's information (groups × width × width), and each model's unpruned fit."""
    own, first = np.einsum("gjj->gj", information), int(has_constant)
    diagonals = [own]
    for owner in (np.zeros_like(assignment), assignment):
        root = inverse_root(add_by(owner, information, int(owner.max()) + 1)).inverse
        left = own - ((information @ root[owner]) ** 2).sum(axis=2)
        diagonals.append(np.where(left > 1e-9 * own, left, 0))
    variances = np.array([np.diag(estimate.cov) for estimate in estimates])
    precisions = 1 / np.where(variances > 0, variances, np.inf)
    diagonals.append(np.where(precisions.any(axis=1, keepdims=True), precisions, np.nan))
    slopes = max(own.shape[1] - first, 1)
    own, among_all, in_model, precision = (
        np.column_stack([d[:, :first].sum(axis=1), d[:, first:].sum(axis=1) / slopes]) for d in diagonals
    )
    return GroupInformation(own, among_all, in_model, precision, dispersions)
