"""A unit's tuning curves."""
