"""A fit with groups."""
