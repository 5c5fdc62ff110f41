"""From a frame and a formula to arrays, and back to names."""

from mmstats.encoding.design import Design
from mmstats.encoding.encoded import Encoded
from mmstats.encoding.frames import as_frame, caller_namespace, is_dask_frame
from mmstats.encoding.kmeans import KMeans
from mmstats.encoding.learning import Partitions, learn, learn_partitions
from mmstats.encoding.mask import RowCounts
from mmstats.encoding.sample import Sample
from mmstats.encoding.search import Search
from mmstats.formula.limits import MAX_COLUMNS, MAX_FORMULA_LENGTH, MAX_GROUPS, MAX_INTERACTION, MAX_LEVELS
