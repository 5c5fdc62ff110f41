"""The checks that the arrays of a loaded record fit each other, and its design."""

from dataclasses import fields
from typing import Any

import numpy as np

from mmstats.encoding.records import expect
from mmstats.inference.unpruned import UnprunedFit
from mmstats.mixture.fit import MixtureFit
from mmstats.multilevel.fit import MultilevelFit
from mmstats.results.context import Context
from mmstats.results.model_record import ModelRecord
from mmstats.single import ModelFit


class ShapeChecker:
    """Call it on each record as it is completed. The context comes first, and gives the sizes."""

    def __call__(self, record: Any) -> Any:
        if isinstance(record, Context):
            self.columns, self.width = len(record.design.columns), record.basis.width
            self.terms, self.groups = len(record.basis.terms), len(record.totals.count)
            self._context(record)
        elif isinstance(record, ModelFit):
            _shaped(record, (self.width,), "coefs")
            _shaped(record, (self.terms,), "variances", "edf", "log_bayes_factors")
            expect(np.isfinite(record.coefs).all(), "finite coefficients")
        elif isinstance(record, UnprunedFit):
            _shaped(record, (self.width,), "coefs", "escape")
            _shaped(record, (self.width, self.width), "cov")
            _shaped(record, (self.width, record.null.shape[-1]), "null")
        elif isinstance(record, ModelRecord):
            _within(record.groups or (), self.groups, "groups")
        elif isinstance(record, MultilevelFit):
            self._multilevel(record)
        elif isinstance(record, MixtureFit):
            self._mixture(record)
        return record

    def _context(self, context: Context) -> None:
        basis, labels = context.basis, context.design.group_labels
        _shaped(basis, (self.columns,), "centre", "origin")
        _shaped(basis, (self.columns, self.width), "matrix", "to_user")
        _shaped(context.moments, (self.columns,), "mean", "two_valued")
        _shaped(context.moments, (self.columns, self.columns), "cov")
        # A mixture's component has one total, whatever the groups.
        expect(self.groups == 1 or (labels is not None and self.groups == len(labels)), "totals by group")
        _shaped(context.totals, (self.groups,), *(field.name for field in fields(context.totals)))
        edges = [0, *(term.stop for term in basis.terms)]
        expect([term.start for term in basis.terms] + [self.width] == edges, "working terms in order")
        expect(len(basis.sources) == self.terms, "a source for each working term")
        _within([term for terms in basis.sources for term in terms], len(context.design.terms), "terms")
        _within(
            [*basis.aliased, *(j for found in basis.sets for j in found.columns)], self.columns, "columns"
        )

    def _multilevel(self, fit: MultilevelFit) -> None:
        parts = fit.partition.parts
        expect(len(fit.models) == len(fit.estimates) == len(parts), "an estimate and groups for each model")
        _shaped(fit, (self.groups,), "assignment", "separated")
        _shaped(fit, (self.terms,), "spread")
        _shaped(fit, (self.width,), "unseen")
        _shaped(fit, (self.groups, self.columns), "not_estimable")
        _shaped(fit.information, (self.groups, 2), "own", "among_all", "in_model")
        _shaped(fit.intervals, (self.groups + 1,), "dispersions")
        _shaped(fit.intervals, (self.groups + 1, self.width), "means")
        _shaped(fit.intervals, (self.groups + 1, self.width, self.width), "covs")
        members = sorted((group, model) for model, part in enumerate(parts) for group in part)
        expect(members == list(enumerate(fit.assignment.tolist())), "each group in one model")
        if (tree := fit.partition.tree) is not None:
            _shaped(tree, (self.groups - 1,), "heights")
            _shaped(tree, (self.groups - 1, 2), "children")
            earlier = tree.children.max(axis=1, initial=0) < np.arange(self.groups, tree.root + 1)
            expect(earlier.all() and sorted(tree.children.flat) == list(range(tree.root)), "a tree")

    def _mixture(self, fit: MixtureFit) -> None:
        size = len(fit.components)
        _shaped(fit.gating, (len(fit.gating.centre), fit.gating.width - 1), "matrix")
        for mixture in (fit.mixture, fit.unpruned):
            _shaped(mixture, (size, self.width), "coefs")
            _shaped(mixture, (size, fit.gating.width), "gate")
            expect(mixture.log_dispersion.shape in ((size, 0), (size, 1)), "a dispersion for each component")
        _shaped(fit, (fit.unpruned.table.size,) * 2, "cov")
        if fit.of_groups is not None:
            _shaped(fit, (size, self.groups), "of_groups")


def _shaped(record: Any, shape: tuple[int, ...], *names: str) -> None:
    for name in names:
        expect(getattr(record, name).shape == shape, f"{type(record).__name__}.{name} of the shape {shape}")


def _within(positions: Any, size: int, what: str) -> None:
    expect(all(0 <= position < size for position in positions), f"known {what}")
