"""Mixtures of GLMs, on arrays. `fit.fit_mixture` is the way in."""
