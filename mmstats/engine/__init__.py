"""Row blocks, the sums that passes return, the working coordinates, and Newton's method."""
