"""One model, known groups and mixtures, fitted on arrays in working coordinates."""
