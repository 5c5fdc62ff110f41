"""Which terms matter: the evidence, its search, the sparse prior and collinear sets."""
