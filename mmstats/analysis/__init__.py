"""Functions that take whole results: comparisons, validation and the study of collinear features."""
