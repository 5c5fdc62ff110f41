"""The command line, and the data files that it reads and writes."""

from mmstats.cli.parser import main

__all__ = ["main"]
