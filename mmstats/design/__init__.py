"""From a frame and a formula to arrays, and back to names."""

from mmstats.design.design import Design
from mmstats.design.encoding import Encoded
from mmstats.design.frames import as_frame, caller_namespace, is_dask_frame
from mmstats.design.kmeans import KMeans
from mmstats.design.learning import Partitions, learn, learn_partitions
from mmstats.design.limits import MAX_COLUMNS, MAX_FORMULA_LENGTH, MAX_GROUPS, MAX_INTERACTION, MAX_LEVELS
from mmstats.design.rows import RowCounts
from mmstats.design.sample import Sample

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
