"""What running a module has shown of it. That holds until the user changes the module."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field

from torch import nn

from featviz.errors import FeatvizError, Notices
from featviz.network.measuring import Measurements
from featviz.network.probing.probe import Probe
from featviz.network.state import Forgetting


@dataclass
class Learned:
    structure: list[object]  # for which the rest holds
    measured: Measurements
    probe: Probe | None = None
    accepted: dict[object, bool] = field(default_factory=dict)  # as in `Reader`
    forgetting: Forgetting = field(default_factory=Forgetting)
    is_movable: bool | None = None  # whether it runs on the chosen device, if it lies on another


def structure_of(module: nn.Module) -> list[object]:
    """What decides the path of a forward pass: its modules, their flags and code, and shapes."""
    found: list[object] = [x.shape for x in module.parameters() if not nn.parameter.is_lazy(x)]
    for part in module.modules():
        own = (x for name, x in vars(part).items() if name != "training" and name[:1] != "_")
        found += [id(part), type(part).forward]
        found += [x for x in own if isinstance(x, bool | str) or inspect.isroutine(x)]
    return found


def check_probe(found: Probe, name: str, shape: tuple[int, ...], say: Notices) -> None:
    """Refuse a model that mixes up the batch, and tell the user what they should know of it."""
    for layer in found.layers.values():
        is_output = layer.place == ("", 0, "") and len(layer.shape) == 2
        if is_output and layer.windows > 1 and not found.selects:
            raise FeatvizError(
                f"one image of the shape {list(shape)} gives {layer.windows} rows of output: "
                "a view(-1, n) has mixed up the batch.",
                "Set input.shape to the size that the model was trained on; size= is for pictures.",
            )
    if found.dropout:
        say(
            f"{name} applies dropout in eval mode: F.dropout is called without "
            "training=self.training. featviz switches it off.",
            warning=True,
        )
    if found.samples:
        say(
            f"{name} gives different outputs for the same input, so it samples or keeps a state. "
            "A unit must rise by more than that noise, and its scores won't repeat exactly.",
            warning=True,
        )
