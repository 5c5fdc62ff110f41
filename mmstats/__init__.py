"""Do my segments need their own models, which can share one, and which features matter?"""

from importlib import import_module
from types import ModuleType

from mmstats import datasets
from mmstats._version import __version__
from mmstats.api import fit
from mmstats.control import Control
from mmstats.design import KMeans
from mmstats.errors import MMStatsError, MMStatsWarning
from mmstats.results.compare import compare, power, rows_needed, s_score
from mmstats.results.loading import load
from mmstats.results.mixture import MixtureResult
from mmstats.results.model import ModelResult
from mmstats.results.multilevel import MultilevelResult
from mmstats.similarity import (
    Gaussian,
    bhattacharyya,
    critical_s_score,
    hellinger,
    jensen_shannon,
    kl_divergence,
    model_count_bounds,
    s_score_null,
)
from mmstats.validation.cross import cross_validate
from mmstats.validation.result import CrossValidation

__all__ = [
    "Control",
    "CrossValidation",
    "Gaussian",
    "KMeans",
    "MMStatsError",
    "MMStatsWarning",
    "MixtureResult",
    "ModelResult",
    "MultilevelResult",
    "__version__",
    "bhattacharyya",
    "compare",
    "critical_s_score",
    "cross_validate",
    "datasets",
    "fit",
    "hellinger",
    "jensen_shannon",
    "kl_divergence",
    "load",
    "model_count_bounds",
    "power",
    "rows_needed",
    "s_score",
    "s_score_null",
]


def __getattr__(name: str) -> ModuleType:
    # scikit-learn is optional and slow to import, so mmstats.sklearn is loaded when it is first used.
    if name == "sklearn":
        return import_module("mmstats.sklearn")
    raise AttributeError(f"module 'mmstats' has no attribute {name!r}")
