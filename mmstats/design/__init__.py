"""From a formula and a frame to a design matrix, in the same way for any later rows."""
