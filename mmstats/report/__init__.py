"""A result as a document: sections of plain blocks and pictures, and their rendering.

``mmstats.report`` is the function in `writing`, so import this package's modules by their full names.
"""
