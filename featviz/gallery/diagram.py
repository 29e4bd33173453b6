"""The stages that a model's page shows of a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from featviz.store.run_info import StoredLayer

_FEWEST_STAGES = 4
_LARGEST_SHARE = 0.6  # a stage with more of all layers than this is shown as its parts


@dataclass(frozen=True)
class Stage:
    layer: StoredLayer
    anchor: int | None  # its place among the layers that have results, or that of one inside it
    picture: str | None


def stages_of(layers: Sequence[StoredLayer], pictures: Mapping[str, str | None]) -> list[Stage]:
    """The outermost layers, in call order. `pictures` has one for each layer with results."""
    names = [
        x.name for x in layers if (":" not in x.name and x.name != "output") or x.name in pictures
    ]
    inside = {name: [x for x in names if x.startswith(f"{name}.")] for name in names}
    chosen = _outermost(names, inside)
    while chosen:
        largest = max(chosen, key=lambda name: len(inside[name]))
        crowded = len(inside[largest]) > _LARGEST_SHARE * len(names)
        if not inside[largest] or not (crowded or len(chosen) < _FEWEST_STAGES):
            break
        chosen = (chosen - {largest}) | _outermost(inside[largest], inside)
    anchors, stages = {name: index for index, name in enumerate(pictures)}, []
    for layer in (layer for layer in layers if layer.name in chosen):
        filled = next((x for x in (layer.name, *inside[layer.name]) if x in pictures), "")
        stages.append(Stage(layer, anchors.get(filled), pictures.get(filled)))
    return stages


def _outermost(names: Sequence[str], inside: Mapping[str, list[str]]) -> set[str]:
    return set(names).difference(*(inside[name] for name in names))
