"""Concepts: a layer's responses to photos, split into a few things that a person can see."""
