"""The plots of a mixture's membership and search."""

from typing import Any, Protocol

import numpy as np
import pandas as pd

from mmstats.display.numbers import count_of
from mmstats.display.plots import mixture
from mmstats.display.plots.canvas import Target
from mmstats.errors import UnavailableError
from mmstats.records.mixture import MixtureRecord
from mmstats.results.plots import Viewed


class SharedOut(Viewed[MixtureRecord], Protocol):
    @property
    def responsibilities(self) -> pd.DataFrame: ...


def responsibility_plot(result: SharedOut, ax: Target) -> Any:
    record, shares = result.record, result.record.scoring.membership
    if shares is None:
        return mixture.responsibilities(result.responsibilities.to_numpy(), record.scoring.labels, None, ax)
    return mixture.responsibilities(shares, record.scoring.labels, record.group_names(range(len(shares))), ax)


def convergence_plot(result: Viewed[MixtureRecord], ax: Target) -> Any:
    starts = [start for start in result.record.starts if len(start.trace) and np.isfinite(start.trace).all()]
    if not starts:
        if not len(result.record.trace):
            raise UnavailableError("This mixture took no steps, so there is no convergence to plot.")
        return mixture.convergence([result.record.trace], "Convergence of the fit", ax)
    size = min({start.components for start in starts}, key=lambda size: abs(size - len(result.record.models)))
    traces = [np.asarray(start.trace) for start in starts if start.components == size]
    return mixture.convergence(
        traces, f"Convergence of {count_of(len(traces), 'start')} with {size:,} components", ax
    )
