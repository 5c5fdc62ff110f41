"""The formula language: parsing, expressions and transforms. Only this package imports patsy."""
