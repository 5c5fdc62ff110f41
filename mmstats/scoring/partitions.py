"""Predictions for a Dask frame, through its own methods, so that Dask need not be imported."""

from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from typing import Any

import pandas as pd

from mmstats.errors import OptionError
from mmstats.scoring.model import ScoringModel


def predict_partitions(model: ScoringModel, frame: Any, given: Mapping[str, Any], **options: Any) -> Any:
    """A lazy Series of predictions. ``given`` has the offset, exposure and groups."""
    design = model.design
    needed = {
        *design.types,
        *design.role_columns.values(),
        *(design.grouping.columns if design.grouping else ()),
    }
    for argument, value in given.items():
        names = value if argument == "groups" and isinstance(value, list | tuple) else [value]
        if not all(name is None or isinstance(name, str | Real) for name in names):
            raise OptionError(f"With a Dask frame, {argument} must be the name of a column.")
        needed.update(map(str, names))
    each: Callable[[pd.DataFrame], pd.Series] = partial(model.predict, **given, **options)
    # A frame with no rows shows a missing column or a bad option now, and not at compute().
    meta = each(frame._meta)
    columns = dict.fromkeys(name for name in frame.columns if str(name) in needed)
    return frame[list(columns)].map_partitions(each, meta=meta)
