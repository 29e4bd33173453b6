"""Tuning curves: how a unit responds to gratings, to arcs, and to changes of its own picture."""
