"""Tools beside `fit` for collinear features: their combination, and the prior that would correlate them."""
