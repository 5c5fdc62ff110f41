"""A fit with components."""
