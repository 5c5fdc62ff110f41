"""The specification of a fit, and the stages that carry it out."""
