"""Saved models: the file's format, and the migration of older ones."""
