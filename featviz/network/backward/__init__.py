"""Scoped changes to a model's gradient, and why a gradient is missing."""
