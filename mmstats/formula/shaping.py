"""The arguments of s() and bins(), whose shapes the fit chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from mmstats.errors import is_between, is_whole

ARGUMENTS = {"s": ("data", "knots"), "bins": ("data", "cuts", "monotone", "special", "min_share")}
MAX_KNOTS, MAX_CUTS = 100, 999


@dataclass(frozen=True)
class Shaping:
    """``kind`` is the function's name, and the rest are its arguments."""

    kind: str
    knots: int | None = None
    cuts: tuple[float, ...] | None = None
    monotone: str | None = None
    special: tuple[Any, ...] = ()
    min_share: float = 0.01

    @classmethod
    def read(cls, kind: str, given: Mapping[str, Any]) -> Self:
        """Raises ValueError with a message for the user."""
        values = {name: value for name, value in given.items() if value is not None}
        for name in {"cuts", "special"} & values.keys():
            values[name] = tuple(dict.fromkeys(np.ravel(np.array(values[name], dtype=object)).tolist()))
        if "cuts" in values:
            cuts = [cut for cut in values["cuts"] if cut not in (-np.inf, np.inf)]
            if not (0 < len(cuts) <= MAX_CUTS and all(is_between(cut, -np.inf, np.inf) for cut in cuts)):
                raise ValueError(f"cuts must be a list of 1 to {MAX_CUTS} numbers, as in cuts=[25, 40].")
            if isinstance(given["cuts"], int):
                raise ValueError(
                    "cuts are the cut points, not their number. Write a list, as in cuts=[25, 40]."
                )
            values["cuts"] = tuple(sorted(map(float, cuts)))
        found = cls(kind, **values)
        if not isinstance(found.monotone, str | None) or found.monotone not in (None, "up", "down", "auto"):
            raise ValueError(f"monotone must be 'up', 'down' or 'auto', not {found.monotone!r}.")
        if not (found.min_share == 0 or is_between(found.min_share, 0, 1)):
            raise ValueError(f"min_share must be a share of the rows, such as 0.05, not {found.min_share!r}.")
        if found.knots is not None and not (is_whole(found.knots) and 2 <= found.knots <= MAX_KNOTS):
            raise ValueError(f"knots must be a whole number from 2 to {MAX_KNOTS}, not {found.knots!r}.")
        return found
