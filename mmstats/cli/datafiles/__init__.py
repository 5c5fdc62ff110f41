"""The command line's data files, in and out. Libraries read them, and the rest is judged here."""
