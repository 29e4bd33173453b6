"""The layer in which parts of photos are told apart, as concepts or as regions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from featviz import limits
from featviz.errors import FeatvizError
from featviz.network import Layer, Network
from featviz.network.naming.blocks import blocks_before, levels_under

_DEPTH = 0.7  # of a network whose blocks all have the same positions


def splittable(net: Network, name: str) -> Layer:
    layer = net.catalog.layer(name)
    if not layer.spatial:
        raise FeatvizError(
            f"'{layer.name}' has no positions, so it can't be split into things in a picture.",
            f"Split a layer of maps or tokens, such as {default_source(net).name}.",
        )
    if (layer.channels or 0) > limits.MAX_SAMPLED_CHANNELS:
        raise limits.too_wide(layer.name, layer.channels or 0)
    return layer


def default_source(net: Network, target: Layer | None = None, is_class: bool = True) -> Layer:
    """For a class or the whole model, the last stage but one, whose pictures are the clearest.

    For any other unit it is the block before, which tells the unit's facets apart best.
    """
    readable = [x for x in net.probe.layers.values() if x.mark and x.layout]
    last = target or net.catalog.only_logits() or readable[-1]
    levels = levels_under(net.names, [last], len(readable))[target is not None :]
    blocks = [net.catalog.layer(x[0].name) for x in levels if x[0].spatial]
    if not blocks:
        raise FeatvizError(
            f"no layer before '{last.name}' has positions, so there is none to split.",
            "Concepts need a layer of maps or tokens. Choose a later unit, or try task=exemplars.",
        )
    if blocks[1:] and not blocks_before(net.names, blocks[-1]):
        del blocks[-1]  # the first layer of all sees only edges and colours
    stages = [next(alike) for _, alike in itertools.groupby(blocks, _positions)]
    # A head that reads the class token never sees the last block's patches.
    latest = int(bool(blocks[0].layout and blocks[0].layout.special and not last.spatial))
    if is_class and stages[1:]:
        chosen = stages[1]
    else:
        back = int((1 - _DEPTH) * len(blocks)) if is_class else 0
        chosen = blocks[min(max(back, latest), len(blocks) - 1)]
    if not any(net.names.module.get_submodule(chosen.place[0]).children()):
        # A convolution is taken after its norm and its ReLU, where those are modules of their own.
        later = readable[_place_of(chosen, readable) : _place_of(last, readable)]
        chosen = [chosen, *itertools.takewhile(lambda x: _units(x) == _units(chosen), later)][-1]
    return splittable(net, chosen.name)


def _units(layer: Layer) -> object:
    return layer.mark and layer.mark.source, layer.shape


def _place_of(layer: Layer, layers: Sequence[Layer]) -> int:
    return next((place for place, x in enumerate(layers) if x.name == layer.name), len(layers))


def _positions(layer: Layer) -> int:
    assert layer.layout is not None
    count = math.prod(layer.shape[axis] for axis in layer.layout.positions)
    return (count - layer.layout.special) * layer.windows
