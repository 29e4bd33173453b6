"""Objectives: what to draw. Each stands for a list of units, and they combine with + - *."""

from featviz.objectives.features import feature
from featviz.objectives.objective import (
    Objective,
    channel,
    custom,
    direction,
    diverse,
    interpolate,
    layer,
    neuron,
)
from featviz.objectives.transformers import head, text
from featviz.objectives.unit import Unit

__all__ = [
    "Objective",
    "Unit",
    "channel",
    "custom",
    "direction",
    "diverse",
    "feature",
    "head",
    "interpolate",
    "layer",
    "neuron",
    "text",
]
