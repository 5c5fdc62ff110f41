"""Judging a fit by repeating it on other rows."""
