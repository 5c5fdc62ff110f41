"""A Dask DataFrame as a source of row blocks. Only this package imports Dask, so import it on demand."""
