"""Plain tables and arrays in, matplotlib axes out. matplotlib is imported only when a plot is drawn."""
