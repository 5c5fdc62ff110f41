"""Do my segments need their own models, which can share one, and which features matter?"""

from importlib import import_module
from types import ModuleType

from mmstats import datasets
from mmstats._version import __version__
from mmstats.api import fit
from mmstats.comparing import compare, power, rows_needed, s_score
from mmstats.control import Control
from mmstats.encoding import KMeans, Search
from mmstats.errors import MMStatsError, MMStatsWarning
from mmstats.features.combination import FeatureCombination, combine_features
from mmstats.features.full_prior import FullCovariancePrior, full_covariance_prior
from mmstats.report.writing import report
from mmstats.results.adapter.result import ModelResult
from mmstats.results.everyday.journal import table
from mmstats.results.everyday.nesting import anova
from mmstats.results.loading import load
from mmstats.results.mixture.result import MixtureResult
from mmstats.results.multilevel.result import MultilevelResult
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
from mmstats.validation.stability import stability
from mmstats.validation.stability_result import Stability

__all__ = [
    "Control",
    "CrossValidation",
    "FeatureCombination",
    "FullCovariancePrior",
    "Gaussian",
    "KMeans",
    "MMStatsError",
    "MMStatsWarning",
    "MixtureResult",
    "ModelResult",
    "MultilevelResult",
    "Search",
    "Stability",
    "__version__",
    "anova",
    "bhattacharyya",
    "combine_features",
    "compare",
    "critical_s_score",
    "cross_validate",
    "datasets",
    "fit",
    "full_covariance_prior",
    "hellinger",
    "jensen_shannon",
    "kl_divergence",
    "load",
    "model_count_bounds",
    "power",
    "report",
    "rows_needed",
    "s_score",
    "s_score_null",
    "stability",
    "table",
]


def __getattr__(name: str) -> ModuleType:
    # scikit-learn is optional and slow to import, so mmstats.sklearn is loaded when it is first used.
    if name == "sklearn":
        return import_module("mmstats.sklearn")
    raise AttributeError(f"module 'mmstats' has no attribute {name!r}")
