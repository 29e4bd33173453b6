"""The stage or block that comes before a layer, and the one after it."""

from __future__ import annotations

from collections import Counter

from featviz.network.layer import Layer
from featviz.network.naming.names import Names

_TRUNK = 0.8  # a module with more than this share of the weighted layers is no stage among others


def stage_before(names: Names, layer: Layer) -> Layer | None:
    """The outermost layer that holds the units from which this one's are made."""
    if layer.mark is None:
        return None
    own = layer.mark.source
    usable, order = _stages(names), list(names.probe.layers)
    before = set(order[: order.index(layer.base)])
    if all(x.name != layer.base for x in usable):  # a trunk stands for its last stage
        last = [x for x in usable if x.name in before and _source(x) == own]
        if last:
            return stage_before(names, last[-1])
    # A norm or a gate is fed its own units, so the layer that made those is asked instead.
    alike = (x for x in (layer, *usable) if _source(x) == own and x.fed not in (None, own))
    maker = next(alike, None)
    if maker is not None and maker.fed == 0:
        return None
    earlier = [x for x in usable if x.name in before]
    inside = f"{(maker or layer).place[0]}."
    earlier = [x for x in earlier if _source(x) not in (own, 0) and not x.name.startswith(inside)]
    holders = [x for x in earlier if maker and _source(x) == maker.fed]
    holders = holders or [x for x in earlier if _source(x) == _source(earlier[-1])]
    parents = {parent for x in usable for parent in _parents(x.name)}
    ranked = sorted(holders, key=lambda x: (x.spatial, x.weighted, x.name in parents))
    return ranked[-1] if ranked else None


def stage_after(names: Names, layer: Layer) -> Layer | None:
    """Of the layers that are made from this one's units, the one at the most similar level."""
    fed = [x for x in _stages(names) if x.fed == _source(layer) != _source(x)]
    depth = layer.name.count(".")
    return min(fed[::-1], key=lambda x: abs(x.name.count(".") - depth), default=None)


def stages_under(names: Names, first: Layer, count: int) -> list[Layer]:
    """This layer and earlier stages, at most `count`, spread evenly down towards the picture."""
    chain = [first]
    while lower := stage_before(names, chain[-1]):
        chain.append(lower)
    if len(chain) <= count:
        return chain
    last = len(chain) - 2  # the stem is much alike in every network
    return [chain[round(level * last / (count - 1))] for level in range(count)]


def _stages(names: Names) -> list[Layer]:
    """The layers that can be read, without containers such as `features` that span the network."""
    layers = [x for x in names.probe.layers.values() if x.mark and x.layout and x.main]
    leaves = {name for name, part in names.module.named_modules() if not any(part.children())}
    weighted = {x.place[0] for x in layers if x.weighted and x.place[0] in leaves}
    held = Counter(parent for name in weighted for parent in _parents(name))

    def is_trunk(layer: Layer) -> bool:
        count = held[layer.place[0]]
        return count > 1 and (layer.fed == 0 or count > _TRUNK * len(weighted))

    return [x for x in layers if x.place[0] and not is_trunk(x)]


def _parents(name: str) -> list[str]:
    return [name[:end] for end, letter in enumerate(name) if letter == "."]


def _source(layer: Layer) -> int | None:
    return layer.mark.source if layer.mark else None
