"""Checks of the numbers that users pass to this package."""

import math
from numbers import Real

from mmstats.errors import OptionError


def require_probability(name: str, value: float) -> None:
    """Refuse anything but a number strictly between 0 and 1."""
    if not (isinstance(value, Real) and 0 < value < 1):
        raise OptionError(f"{name}={value!r} is out of range. Give a number strictly between 0 and 1.")


def require_positive(name: str, value: float) -> None:
    """Refuse anything but a finite number above 0."""
    if not (isinstance(value, Real) and 0 < value < math.inf):
        raise OptionError(f"{name}={value!r} is out of range. Give a finite number above 0.")
