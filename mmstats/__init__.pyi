from . import datasets
from . import errors as errors
from . import sklearn as sklearn
from ._version import __version__
from .api import fit
from .comparing import compare, power, rows_needed, s_score
from .control import Control
from .encoding import KMeans, Search
from .errors import MMStatsError, MMStatsWarning
from .features.combination import FeatureCombination, combine_features
from .features.full_prior import FullCovariancePrior, full_covariance_prior
from .reporting.writing import report
from .results.adapter.result import ModelResult
from .results.everyday.journal import table
from .results.everyday.nesting import anova
from .results.loading import load
from .results.mixture.result import MixtureResult
from .results.multilevel.result import MultilevelResult
from .similarity import (
    Gaussian,
    bhattacharyya,
    critical_s_score,
    hellinger,
    jensen_shannon,
    kl_divergence,
    model_count_bounds,
    s_score_null,
)
from .validation.cross import cross_validate
from .validation.result import CrossValidation
from .validation.stability import stability
from .validation.stability_result import Stability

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
