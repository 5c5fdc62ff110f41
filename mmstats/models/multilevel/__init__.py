"""Known groups: partial pooling, tests and merging. `fit.fit_multilevel` is the way in."""
