"""The caller's rows: frames, labels, missing values, the response and the weights."""
