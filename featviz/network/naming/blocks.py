"""The blocks that come before a layer, and the one after it. A block may be a single module."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from featviz.network.layer import Layer
from featviz.network.naming.names import Names

_TRUNK = 0.8  # a module with more than this share of the weighted layers is no block among others


def blocks_before(names: Names, layer: Layer) -> list[Layer]:
    """The outermost layers that hold the units from which this one's are made: one a branch."""
    if layer.mark is None:
        return []
    own = layer.mark.source
    usable, order = _blocks(names), list(names.probe.layers)
    before = set(order[: order.index(layer.base)])
    if all(x.name != layer.base for x in usable):  # a trunk stands for its last block
        last = [x for x in usable if x.name in before and _source(x) == own]
        if last:
            return blocks_before(names, last[-1])
    # A norm or a gate is fed its own units, so the layer that made those is asked instead.
    alike = (x for x in (layer, *usable) if _source(x) == own and x.fed not in (None, own))
    maker = next(alike, None)
    inside = f"{(maker or layer).place[0]}."
    earlier = [x for x in usable if x.name in before and not x.name.startswith(inside)]
    parents = {parent for x in usable for parent in _parents(x.name)}
    ranked = sorted(earlier, key=lambda x: (x.spatial, x.weighted, x.name in parents))
    holders = {_source(x): x for x in ranked if _source(x) not in (own, 0)}
    # No module holds a sum or a join that is written as a function, so its parts stand for it.
    waiting, reached = list(maker.inputs if maker else names.probe.merged.get(own, ())), set()
    while waiting:
        reached.add(source := waiting.pop())
        waiting += () if source in holders else names.probe.merged.get(source, set()) - reached
    found = [x for x in earlier if x in holders.values() and _source(x) in reached]
    if found or 0 in reached:
        return found
    return [holders[_source(x)] for x in earlier if _source(x) in holders][-1:]


def block_after(names: Names, layer: Layer) -> Layer | None:
    """Of the layers that are made from this one's units, the one at the most similar level."""
    fed = [x for x in _blocks(names) if x.fed == _source(layer) != _source(x)]
    depth = layer.name.count(".")
    return min(fed[::-1], key=lambda x: abs(x.name.count(".") - depth), default=None)


def levels_under(names: Names, first: Sequence[Layer], count: int) -> list[list[Layer]]:
    """These layers and earlier blocks, in at most `count` levels spread down to the picture."""
    chain, seen = [list(first)], {layer.name for layer in first}
    while lower := {
        x.name: x for layer in chain[-1] for x in blocks_before(names, layer) if x.name not in seen
    }:
        chain.append(list(lower.values()))
        seen |= lower.keys()
    if len(chain) <= count:
        return chain
    last = len(chain) - 2  # the stem is much alike in every network
    return [chain[round(level * last / (count - 1))] for level in range(count)]


def _blocks(names: Names) -> list[Layer]:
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
