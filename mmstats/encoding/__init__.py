"""From a frame and a formula to arrays, and back to names."""

from mmstats.encoding.design import Design
from mmstats.encoding.encoding import Encoded
from mmstats.encoding.frames import as_frame, caller_namespace, is_dask_frame
from mmstats.encoding.kmeans import KMeans
from mmstats.encoding.learning import Partitions, learn, learn_partitions
from mmstats.encoding.rows import RowCounts
from mmstats.encoding.sample import Sample
from mmstats.formula.limits import MAX_COLUMNS, MAX_FORMULA_LENGTH, MAX_GROUPS, MAX_INTERACTION, MAX_LEVELS

__all__ = [
    "MAX_COLUMNS",
    "MAX_FORMULA_LENGTH",
    "MAX_GROUPS",
    "MAX_INTERACTION",
    "MAX_LEVELS",
    "Design",
    "Encoded",
    "KMeans",
    "Partitions",
    "RowCounts",
    "Sample",
    "as_frame",
    "caller_namespace",
    "is_dask_frame",
    "learn",
    "learn_partitions",
]
