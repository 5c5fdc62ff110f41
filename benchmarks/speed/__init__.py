"""Time and memory, as ratios to a peer that runs beside mmstats on the same data."""
