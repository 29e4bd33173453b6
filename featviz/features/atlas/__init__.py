"""A map of a layer's responses."""
