"""The s-score of two distributions, its null distribution and power, rival measures, and bounds."""

from mmstats.similarity.gaussian import (
    Gaussian,
    Separation,
    bhattacharyya,
    hellinger,
    jensen_shannon,
    kl_divergence,
    separation,
)
from mmstats.similarity.null import (
    critical_s_score,
    critical_statistic,
    detectable_noncentrality,
    model_count_bounds,
    power,
    rows_needed,
    s_score_null,
)
from mmstats.similarity.score import log_s_score, s_score
from mmstats.similarity.tails import chi2_logsf, f_logsf, holm
