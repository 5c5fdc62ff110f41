"""Adequate multimodels of generalised linear models."""
