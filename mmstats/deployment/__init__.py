"""Handing a model over and watching it: points, reasons and monitoring. All of it works on a loaded file."""
