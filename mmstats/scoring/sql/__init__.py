"""A scoring model as one SELECT. This imports sqlglot, so import it on demand."""
