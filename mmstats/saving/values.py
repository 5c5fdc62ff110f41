"""Numbers, arrays and directions as strict JSON values, and back."""

import math
from collections.abc import Mapping
from itertools import chain, pairwise
from numbers import Real
from typing import Any

import numpy as np

from mmstats.encoding.values import expect
from mmstats.inference.estimate import Directions

_NOT_FINITE = ("nan", "inf", "-inf")


def write_number(value: float) -> float | str:
    return float(value) if math.isfinite(value) else str(float(value))


def read_number(saved: Any) -> float:
    expect(isinstance(saved, Real) or saved in _NOT_FINITE, f"a number, not {saved!r:.40}")
    return float(saved)


def write_array(values: np.ndarray) -> list[Any]:
    """Nested lists."""
    cells = values.astype(object)
    odd = ~np.isfinite(values)
    cells[odd] = [write_number(value) for value in values[odd]]
    return cells.tolist()


def read_array(saved: Any, dtype: type = float) -> np.ndarray:
    expect(isinstance(saved, list | np.ndarray), "an array")
    return np.array(saved, dtype, order="C")


def write_directions(directions: Directions) -> dict[str, Any]:
    """The number of columns, and each direction as its pairs of a column and a value other than zero."""
    pairs = list(zip(directions.indices.tolist(), directions.data.tolist(), strict=True))
    return {
        "columns": directions.shape[0],
        "directions": [pairs[a:b] for a, b in pairwise(directions.indptr)],
    }


def read_directions(saved: Mapping[str, Any]) -> Directions:
    listed, width = saved["directions"], saved["columns"]
    columns, values = zip(*chain.from_iterable(listed), strict=True)
    expect(
        len(listed) <= width and all(0 <= column < width for column in columns), "directions of known columns"
    )
    parts = read_array(list(values)), read_array(list(columns), np.intp), np.cumsum([0, *map(len, listed)])
    return Directions(parts, shape=(width, len(listed)))
