"""A class, a unit or a layer as a few concepts."""
