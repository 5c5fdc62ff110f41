"""Known groups: partial pooling, the tree, and merging. `fit.fit_multilevel` is the way in."""
