"""The command line's CSV and Parquet files, in and out."""
