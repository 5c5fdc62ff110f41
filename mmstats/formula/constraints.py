"""Linear hypotheses about named coefficients."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import patsy

from mmstats.arrays import Floats
from mmstats.errors import OptionError


def read_constraints(hypothesis: Any, names: Sequence[str]) -> tuple[Floats, Floats]:
    """The matrix and the values of a hypothesis such as "x1 = 0, x2 = x3", in any form that statsmodels
    takes."""
    try:
        parsed = patsy.DesignInfo(list(names)).linear_constraint(hypothesis)
    except Exception as error:
        raise OptionError(f"The hypothesis cannot be read: {error}") from error
    return np.asarray(parsed.coefs), np.ravel(parsed.constants)
