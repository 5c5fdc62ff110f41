"""Mixtures of GLMs. `fit.fit_mixture` is the way in."""
