"""All that touches statsmodels: one model as a ``GLMResults``, and statsmodels' own fits for `compare`."""
