"""The stage or block that comes before a layer, and the one after it."""

from __future__ import annotations

from featviz.network.layer import Layer
from featviz.network.names import Names


def stage_before(names: Names, layer: Layer) -> Layer | None:
    """The outermost layer that holds the units from which this one's are made."""
    if layer.mark is None:
        return None
    own = layer.mark.source
    usable = [x for x in names.probe.layers.values() if x.mark and x.layout and x.main]
    # A norm or a gate is fed its own units, so the layer that made those is asked instead.
    alike = (x for x in (layer, *usable) if _source(x) == own and x.fed not in (None, own))
    maker = next(alike, None)
    if maker is not None and maker.fed == 0:
        return None
    earlier = usable[: next((i for i, x in enumerate(usable) if x.name == layer.base), len(usable))]
    inside = f"{(maker or layer).place[0]}."
    earlier = [x for x in earlier if _source(x) not in (own, 0) and not x.name.startswith(inside)]
    holders = [x for x in earlier if maker and _source(x) == maker.fed]
    holders = holders or [x for x in earlier if _source(x) == _source(earlier[-1])]
    parents = {x.name.rpartition(".")[0] for x in usable}
    ranked = sorted(holders, key=lambda x: (x.spatial, x.weighted, x.name in parents))
    return ranked[-1] if ranked else None


def stage_after(names: Names, layer: Layer) -> Layer | None:
    """Of the layers that are made from this one's units, the one at the most similar level."""
    fed = [
        x
        for x in names.probe.layers.values()
        if x.layout and x.main and x.place[0] and x.fed == _source(layer) != _source(x)
    ]
    depth = layer.name.count(".")
    return min(fed[::-1], key=lambda x: abs(x.name.count(".") - depth), default=None)


def _source(layer: Layer) -> int | None:
    return layer.mark.source if layer.mark else None
