"""One model, on arrays: families, row blocks, Newton, evidence and collinear sets."""
