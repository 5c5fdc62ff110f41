"""The s-score of two distributions, its null distribution and power, rival measures, and bounds."""

from mmstats.similarity.bounds import model_count_bounds
from mmstats.similarity.detection import detectable_noncentrality, power, rows_needed
from mmstats.similarity.divergences import bhattacharyya, hellinger, jensen_shannon, kl_divergence
from mmstats.similarity.gaussian import Gaussian, Separation, separation
from mmstats.similarity.null import critical_s_score, critical_statistic, s_score_null
from mmstats.similarity.score import log_s_score, s_score
from mmstats.similarity.tails import chi2_logsf, f_logsf, holm

__all__ = [
    "Gaussian",
    "Separation",
    "bhattacharyya",
    "chi2_logsf",
    "critical_s_score",
    "critical_statistic",
    "detectable_noncentrality",
    "f_logsf",
    "hellinger",
    "holm",
    "jensen_shannon",
    "kl_divergence",
    "log_s_score",
    "model_count_bounds",
    "power",
    "rows_needed",
    "s_score",
    "s_score_null",
    "separation",
]
