"""The tables that papers and tariffs need: tests of terms, marginal effects, models side by side,
relativities."""
