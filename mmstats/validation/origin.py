"""Which fit a validation is of."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mmstats.arrays import Floats

# The same rows in another order, or on Dask, give the same fit to about this share of its largest number.
_AGREEMENT = 1e-6


@dataclass(frozen=True, eq=False)
class Origin:
    """What a fit was asked and what it found, both of which outlast saving. Other rows give other numbers."""

    settings: dict[str, Any]
    found: tuple[Floats, ...]

    @classmethod
    def of(cls, result: Any) -> "Origin":
        """The origin of any kind of result."""
        design, options = result.design, result.options.changed()
        settings = {"formula": design.formula, "family": design.family.name, "groups": design.group_name}
        # These two matter only if they change what is found.
        settings |= {name: options[name] for name in options if name not in ("control", "random_state")}
        return cls(settings, (np.array([result.nobs]), np.array([result.llf]), result.record.scoring.coefs))

    def difference(self, other: "Origin") -> str | None:
        """In words, or None for the same fit."""
        for name in self.settings | other.settings:
            if self.settings.get(name) != other.settings.get(name):
                return f"they differ in {name}"
        for mine, theirs in zip(self.found, other.found, strict=True):
            if mine.shape != theirs.shape or np.abs(mine - theirs).max() > _AGREEMENT * np.abs(mine).max():
                return "they differ in their rows, weights or seed"
        return None
