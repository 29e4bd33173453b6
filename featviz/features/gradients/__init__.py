"""A unit's gradient on a photo."""
