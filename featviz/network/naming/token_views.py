"""Other views of a transformer's layer: its class token, and the outputs of its heads."""

from __future__ import annotations

import re
from dataclasses import replace

from torch import nn

from featviz.errors import FeatvizError
from featviz.network.layer import CLASS_TOKEN, HEADS, Layer
from featviz.network.naming.names import Names
from featviz.network.outputs import INPUT, UNPROJECTED

_COUNTS = ("num_heads", "num_attention_heads", "heads", "n_heads", "n_head")


def class_token(names: Names, layer: Layer) -> Layer:
    """The first of the layer's special tokens, unless those are all registers."""
    assert layer.layout is not None
    lead, trail = layer.layout.skip
    learned = [name.rpartition(".")[2] for name, _ in names.module.named_parameters()]
    has_registers = any(re.match(r"reg(ister)?_?tokens?", name) for name in learned)
    only_registers = has_registers and not any(re.search("cls|class", name) for name in learned)
    if not (lead or trail) or only_registers:
        raise FeatvizError(
            f"'{layer.name}' has no class token" + (", only registers." if lead or trail else "."),
            f"Its layout is {layer.layout}. Choose a layer of tokens, or leave out token=cls.",
        )
    layout = replace(layer.layout, token=0 if lead else -trail)
    return replace(layer, name=layer.name + CLASS_TOKEN, layout=layout)


def count_heads(names: Names, layer: Layer) -> int | None:
    """How many heads this layer's module has, if it is an attention module and not a block."""
    part = names.module.get_submodule(layer.place[0])
    owners = [inner for inner in part.modules() if _declared(inner)]
    first = next(part.children(), None)
    # transformers wraps the heads and their projection in one module, as its two parts.
    wraps = (
        owners == [first] and len(list(part.children())) == 2 and _inner_linears(names, layer)[3:]
    )
    if owners[:1] == [part] and len(owners) == 1:
        return _declared(part)
    has_norm = any("norm" in type(inner).__name__.lower() for inner in part.modules())
    return _declared(owners[0]) if wraps and not has_norm else None


def heads(names: Names, layer: Layer) -> Layer:
    """All heads' outputs side by side, as they enter the projection, fused or not."""
    part, (name, call, _) = names.module.get_submodule(layer.place[0]), layer.place
    if isinstance(part, nn.MultiheadAttention):
        return replace(layer, name=layer.name + HEADS, place=(name, call, UNPROJECTED))
    linears = _inner_linears(names, layer)
    if not linears or linears[-1].fed == linears[0].fed:  # it has no projection of its own
        return replace(layer, name=layer.name + HEADS)
    last = linears[-1]
    if last.layout is None or last.layout.channel != len(last.shape) - 1:
        raise FeatvizError(f"can't tell the axes of '{last.name}', which takes the heads' outputs.")
    width = names.module.get_submodule(last.place[0]).get_parameter("weight").shape[1]
    place = last.place[0], last.place[1], INPUT
    return replace(last, name=layer.name + HEADS, place=place, shape=(*last.shape[:-1], width))


def _declared(part: nn.Module) -> int | None:
    found = [vars(part).get(name) for name in _COUNTS]
    if "head_dim" in vars(part):  # transformers may keep the number in its config alone
        found.append(getattr(vars(part).get("config"), "num_attention_heads", None))
    return next((count for count in found if type(count) is int), None)


def _inner_linears(names: Names, layer: Layer) -> list[Layer]:
    """In the call of the module that made this layer."""
    return [
        other
        for other in names.probe.layers.values()
        if other.place[0].startswith(f"{layer.place[0]}.") and other.place[1] == layer.place[1]
        if other.mark and isinstance(names.module.get_submodule(other.place[0]), nn.Linear)
    ]
