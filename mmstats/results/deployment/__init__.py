"""Handing a model over, and watching it: points, reasons and evaluation. All of it works on a loaded file."""
