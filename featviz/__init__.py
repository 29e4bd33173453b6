"""See what a unit of a PyTorch vision network looks for.

Names load on first use, so `import featviz` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from featviz.analyses.circuits import circuit as circuit
    from featviz.analyses.comparison import compare as compare
    from featviz.analyses.gradients import gradient as gradient
    from featviz.analyses.gradients import jacobian as jacobian
    from featviz.analyses.words import describe as describe
    from featviz.errors import FeatvizError as FeatvizError
    from featviz.errors import FeatvizWarning as FeatvizWarning
    from featviz.models import load as load
    from featviz.network import Network as Network
    from featviz.objectives import channel as channel
    from featviz.objectives import custom as custom
    from featviz.objectives import direction as direction
    from featviz.objectives import diverse as diverse
    from featviz.objectives import feature as feature
    from featviz.objectives import head as head
    from featviz.objectives import interpolate as interpolate
    from featviz.objectives import layer as layer
    from featviz.objectives import neuron as neuron
    from featviz.objectives import text as text
    from featviz.optimize.render import render as render
    from featviz.result import Result as Result
    from featviz.result import grid as grid
    from featviz.store.results import read_results as read_results
    from featviz.tasks.exemplars import exemplars as exemplars
    from featviz.tasks.render import survey as survey

_EXPORTS = {
    "FeatvizError": "errors",
    "FeatvizWarning": "errors",
    "Network": "network",
    "Result": "result",
    "channel": "objectives",
    "circuit": "analyses.circuits",
    "compare": "analyses.comparison",
    "custom": "objectives",
    "describe": "analyses.words",
    "direction": "objectives",
    "diverse": "objectives",
    "exemplars": "tasks.exemplars",
    "feature": "objectives",
    "gradient": "analyses.gradients",
    "grid": "result",
    "head": "objectives",
    "interpolate": "objectives",
    "jacobian": "analyses.gradients",
    "layer": "objectives",
    "load": "models",
    "neuron": "objectives",
    "read_results": "store.results",
    "render": "optimize.render",
    "survey": "tasks.render",
    "text": "objectives",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> object:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'featviz' has no attribute {name!r}")
    return getattr(importlib.import_module(f"featviz.{_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
