from . import datasets
from . import errors as errors
from . import sklearn as sklearn
from ._version import __version__
from .analysis.comparing import anova, compare, power, rows_needed, s_score
from .analysis.features import (
    FeatureCombination,
    FullCovariancePrior,
    combine_features,
    full_covariance_prior,
)
from .analysis.validation.cross import CrossValidation, cross_validate
from .analysis.validation.stability import Stability, stability
from .api import fit, load
from .design.groupings import KMeans, Search
from .errors import MMStatsError, MMStatsWarning
from .options import Control
from .reporting.writing import report
from .results.adapter import ModelResult
from .results.mixture import MixtureResult
from .results.several import MultilevelResult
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
from .summaries.journal import table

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
