"""The likelihood's quadratic expansion: the sums on which everything else works."""

from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from mmstats.arrays import Bools, Floats, Ints
from mmstats.engine.blocks import Block, Parts
from mmstats.engine.linalg import add_by
from mmstats.engine.rows import Rows, only
from mmstats.families import Family
from mmstats.families.base import RowTerms


@dataclass(frozen=True)
class Sums:
    """A row for each unit, at unit dispersion: the loss (the log-likelihood's negative, less a constant),
    score, expected information and Pearson's χ², all at the coefficients ``at``."""

    at: Floats
    loss: Floats
    score: Floats
    information: Floats
    pearson: Floats

    @property
    def target(self) -> Floats:
        """h = Hw + s for information H and score s at w, so that the expansion peaks at H⁻¹h."""
        return np.matvec(self.information, self.at) + self.score

    def rise(self, coefs: Floats) -> Floats:
        """How much the expansion says that each unit's loss rises from ``at`` to ``coefs``."""
        step = coefs - self.at
        return np.vecdot(step, np.matvec(self.information, step) / 2 - self.score)

    def pearson_at(self, coefs: Floats) -> Floats:
        """Each unit's Pearson χ² at ``coefs``, by the expansion: exact for a linear model."""
        return self.pearson + 2 * self.rise(coefs)

    def take(self, units: Ints | Bools | slice) -> "Sums":
        """The sums of some units."""
        return Sums(*(getattr(self, field.name)[units] for field in fields(self)))

    def where(self, chosen: Bools, other: "Sums") -> "Sums":
        """These sums, with those of the chosen units replaced by the rows of ``other``."""
        if chosen.all():
            return other
        merged = self.take(np.arange(len(chosen)))
        for field in fields(self):
            getattr(merged, field.name)[chosen] = getattr(other, field.name)
        return merged

    def combine(self, owner: Ints, at: Floats) -> "Sums":
        """Add up units that were expanded at their owner's coefficients, ``at``."""
        parts = (self.loss, self.score, self.information, self.pearson)
        return Sums(at, *(add_by(owner, part, len(at)) for part in parts))


def expand(rows: Rows, family: Family, units: Ints, coefs: Floats, information: Floats | None = None) -> Sums:
    """One pass: each unit's sums at its row of ``coefs``. An ``information`` that is given is reused."""
    block_sums = partial(_expand_block, family, coefs, information is None)
    loss, score, pearson, *computed = rows.total(block_sums, units)
    if rows.on_pass is not None:
        rows.on_pass()
    return Sums(coefs, loss, score, computed[0] if information is None else information, pearson)


def expand_some(rows: Rows, family: Family, units: Ints, coefs: Floats, chosen: Bools, last: Sums) -> Sums:
    """The sums of the chosen units alone, reading only their rows. The information of the ``last`` sums is
    reused if the family's does not depend on the coefficients."""
    information = last.information[chosen] if family.has_fixed_information else None
    return expand(rows, family, only(units, chosen), coefs[chosen], information)


def _expand_block(family: Family, coefs: Floats, with_information: bool, block: Block) -> Parts:
    return sum_terms(block, family.row_terms(block.predictor(coefs), block.y), with_information)


def sum_terms(block: Block, terms: RowTerms, with_information: bool) -> Parts:
    """By unit: the loss, the score, Pearson's χ² and, if it is asked for, the information."""
    loss, score, pearson = map(block.weighted, (terms.loss, terms.score, terms.pearson))
    parts = block.sum(loss), block.moment(score), block.sum(pearson)
    return (*parts, block.gram(block.weighted(terms.weight))) if with_information else parts
