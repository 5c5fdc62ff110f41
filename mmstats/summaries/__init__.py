"""A record in words and printed tables."""
