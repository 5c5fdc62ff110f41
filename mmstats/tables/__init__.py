"""The data frames that a result shows, made from its record."""
