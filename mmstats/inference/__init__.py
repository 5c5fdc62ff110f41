"""Unpruned fits, with their covariances, tests and intervals."""
