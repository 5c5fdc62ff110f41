"""Cut any column into a few bands, to read outcomes by."""

from typing import Any

import numpy as np
import pandas as pd

from mmstats.arrays import Floats, Ints
from mmstats.encoding.binning import MISSING, Binning
from mmstats.encoding.frame_rows import kind_of
from mmstats.encoding.histogram import Histogram
from mmstats.formula.shaping import Shaping

MOST_LEVELS = 40


def bands(values: pd.Series, weight: Floats, count: int) -> tuple[Ints, list[Any], bool]:
    """Each row's band, the bands' names, and whether they have an order.

    Numbers and dates with many values make about ``count`` bands of equal weight. Beyond the largest levels,
    the rest make one.
    """
    kind, distinct = kind_of(values), values.nunique()
    if kind in ("integer", "number") and distinct > 2 * count:
        x = values.to_numpy(float, na_value=np.nan)
        found = Histogram.of(np.where(np.isinf(x), np.nan, x), weight)
        binning = Binning.of_numbers(found, Shaping("bins", cuts=tuple(found.cuts(count))))
        codes, names = binning.cells_of(x), list(binning.labels)
    else:
        codes, levels = pd.factorize(values, sort=True)
        sizes, names = np.bincount(codes + 1, weight)[1:], list(map(str, levels))
        places = np.arange(len(levels))
        if kind == "time" and distinct > MOST_LEVELS:
            _, starts, places = np.unique(
                (np.cumsum(sizes) - sizes / 2) * count // sizes.sum(), return_index=True, return_inverse=True
            )
            names = [f"from {names[start].removesuffix(' 00:00:00')}" for start in starts]
        elif distinct > MOST_LEVELS:
            large = np.sort(np.argsort(-sizes, kind="stable")[: MOST_LEVELS - 1])
            places = np.where(np.isin(places, large), np.searchsorted(large, places), len(large))
            names = [*(names[at] for at in large), "all others"]
        codes, names = np.append(places, len(names))[codes], [*names, MISSING]
    present, codes = np.unique(codes, return_inverse=True)
    return (
        codes,
        [names[at] for at in present],
        kind != "label" or bool(getattr(values.dtype, "ordered", False)),
    )
