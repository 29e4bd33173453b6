"""The view of a transformer's layer that holds its class token alone."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

from featviz.errors import FeatvizError
from featviz.network.layer import CLASS_TOKEN, Layer
from featviz.network.naming.names import Names
from featviz.network.places import Places


def class_token(names: Names, layer: Layer, places: Callable[[Layer], Places | None]) -> Layer:
    """The first of the layer's special tokens, unless those are all registers."""
    layout = layer.layout
    assert layout is not None
    learned = [name.rpartition(".")[2] for name, _ in names.module.named_parameters()]
    has_registers = any(re.match(r"reg(ister)?_?tokens?", name) for name in learned)
    only_registers = has_registers and not any(re.search("cls|class", name) for name in learned)
    if not layout.special or only_registers:
        raise FeatvizError(
            f"'{layer.name}' has no class token" + (", only registers." if layout.special else "."),
            f"Its layout is {layout}. Choose a layer of tokens, or leave out token=cls.",
        )
    token = 0 if layout.skip[0] else -layout.skip[1]
    if (found := places(layer)) and layer.windows == 1:  # the sequence may since have been turned
        is_at_the_end = found.special[0] == len(found.order)
        token = -len(found.special) if is_at_the_end else found.special[0]
    elif layout.amid:
        raise FeatvizError(
            f"'{layer.name}' has a class token amid its patches, and its place can't be measured.",
            "Read it by its index, with layout=BTC:0 objective=neuron at=INDEX.",
        )
    return replace(layer, name=layer.name + CLASS_TOKEN, layout=replace(layout, token=token))
