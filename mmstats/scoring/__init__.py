"""The model that predicts: an encoding, coefficients in the user's units, a map of groups, and a link."""
