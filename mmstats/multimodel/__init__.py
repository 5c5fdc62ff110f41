"""Many models, on arrays: partial pooling, tests, merging and mixtures."""
