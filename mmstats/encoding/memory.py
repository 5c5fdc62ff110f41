"""Refuse a design matrix that the memory cannot hold."""

from contextlib import suppress

import numpy as np
import psutil

from mmstats.arrays import Floats
from mmstats.errors import LimitError

# A smaller matrix is not worth asking about.
_SMALL_BYTES = 2**24


def empty_matrix(rows: int, columns: int) -> Floats:
    """In Fortran order. The system may grant more than it has, and end the process once that is written."""
    size = 8 * rows * columns
    with suppress(MemoryError):
        if size < _SMALL_BYTES or size < 0.9 * psutil.virtual_memory().available:
            return np.empty((rows, columns), order="F")
    raise LimitError(
        f"{rows:,} rows × {columns:,} columns need {size / 1e9:,.1f} GB, more memory than is free. Use fewer "
        "interactions or knots, take a sample, or pass a Dask frame, which is read a part at a time."
    )
