"""Pixels in and out, with no knowledge of models."""
