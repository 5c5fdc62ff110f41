"""A module for each kind of term."""
