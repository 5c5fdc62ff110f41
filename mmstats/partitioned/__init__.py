"""A Dask DataFrame as a source of row blocks. Only this package imports Dask, and only on demand."""

from mmstats.partitioned.rows import encode_partitions

__all__ = ["encode_partitions"]
