"""The model file: a scoring model, and a separate section for its intervals and summary."""
