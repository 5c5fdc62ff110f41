"""The command line's data files, in and out. pyarrow and pandas read them, and the rest is judged here."""
