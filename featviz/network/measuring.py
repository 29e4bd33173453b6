"""What is measured of a layer only once it is wanted: its places in the picture, and its heads.

Each is found one way and checked in another. What fails its check is not used.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from featviz.digest import digest
from featviz.errors import FeatvizError, out_of_memory
from featviz.network.edits import suspended
from featviz.network.layer import HEADS, Layer
from featviz.network.layout import at_position
from featviz.network.places import Places
from featviz.network.probing.attention import Attention, AttentionTracer, find_attention
from featviz.network.probing.centres import CentreTracer, as_shares, common_place
from featviz.network.probing.probe import Probe, layout_of, probe_pictures
from featviz.network.reader import Reader

Space = tuple[int, ...]
# Without any of these, a model can't have moved a map's positions about.
_REARRANGING = {"view", "reshape", "unflatten", "permute", "transpose", "unfold", "movedim", "get"}
_TRIED_PLACES = 0.2, 0.8  # how far down and across the grid they are
_MOST_ASTRAY = 0.15  # a share of the picture, beyond the spread of a position's gradient


class Measurable(Protocol):
    """What the measurements need of a `Network`."""

    shape: tuple[int, ...]

    @property
    def probe(self) -> Probe: ...
    @property
    def reader(self) -> Reader: ...
    def borrow(self) -> contextlib.AbstractContextManager[None]: ...


class Measurements:
    """They are taken on the user's own model, and its faster copies share them."""

    def __init__(self, net: Measurable) -> None:
        self._net = net
        self._places: dict[object, Places | None] = {}
        self._refuted: dict[object, bool] = {}
        self._attention: list[Attention] | None = None
        self._heads: dict[str, Layer] = {}

    def places_to_arrange(self, layers: Sequence[Layer], space: Space) -> dict[str, Places | None]:
        """The places of the layers whose positions aren't plain maps, such as tokens."""
        own = self._net.shape[1:]
        may_move = bool(self._net.probe.functions & _REARRANGING)
        doubtful = [
            layer
            for layer in layers
            if layer.layout and (layer.spatial or layer.windows > 1)
            if layer.layout.token is None or layer.layout.amid
            if may_move or layer.layout.special or len(layer.layout.positions) != len(own)
        ]
        usual = self.measure_places(doubtful, own)
        tokens = [x for x in doubtful if (found := usual[x.name]) and not found.is_map]
        return self.measure_places(tokens, space)

    def token_places(self, layer: Layer, space: Space | None = None) -> Places | None:
        """One layer's, by default at the model's own size."""
        return self.places_to_arrange([layer], space or self._net.shape[1:]).get(layer.name)

    def places(self, layer: Layer, space: Space) -> Places | None:
        """None if the positions are no places in the picture, as a detector's queries are not."""
        if not layer.layout or layer.layout.token is not None:
            return None
        found = self.measure_places([layer], space)[layer.name]
        return None if found is None or self.is_refuted(layer, space) else found

    def check_maps(self, layers: Sequence[Layer], space: Space) -> None:
        """For many layers in call order: the last of the maps that lie alike vouches for them."""
        alike = defaultdict(list)
        for layer, found in zip(layers, self.measure_places(layers, space).values(), strict=True):
            if found and found.is_map:
                alike[digest(found.centres, found.order)].append(layer)
        for maps in alike.values():
            if not self.is_refuted(maps[-1], space):
                self._refuted = {(layer.place, space): False for layer in maps} | self._refuted

    def is_refuted(self, layer: Layer, space: Space) -> bool:
        """Whether the pixels that matter to some positions lie far from where those are said to."""
        key, places = (layer.place, space), self.measure_places([layer], space)[layer.name]
        if places is not None and key not in self._refuted:
            with self._reading() as reader, torch.enable_grad():
                self._refuted[key] = _is_refuted(reader, layer, places, space)
        return self._refuted.get(key, False)

    def attention(self) -> list[Attention]:
        if self._attention is None:
            with self._reading() as reader:
                self._attention = find_attention(reader.module, reader.call, reader.probe_inputs())
        return self._attention

    def heads(self, layer: Layer) -> Layer:
        """All heads of the attention in this layer's module, as they enter their projection."""
        if layer.name not in self._heads:
            own = [x for x in self.attention() if layer.place[:2] in x.modules]
            with self._reading() as reader:
                view = _view_of_heads(reader, layer, own[0]) if len(own) == 1 else None
                if view is None or not _is_removed_alone(reader, view, own[0]):
                    raise FeatvizError(
                        f"'{layer.name}' holds {len(own)} attentions, so its heads are in doubt."
                        if own[1:]
                        else f"can't follow the heads of '{layer.name}' to their projection.",
                        "Pass them through an nn.Identity in its code, and read that layer with",
                        "objective=custom(LAYER,file.py:function), or fv.custom in Python.",
                    )
            self._heads[layer.name] = view
        return self._heads[layer.name]

    def measure_places(self, layers: Sequence[Layer], space: Space) -> dict[str, Places | None]:
        """Where the trace puts these layers' positions, before any check."""
        keys = {layer.name: (layer.place, layer.layout, space) for layer in layers}
        if new := [layer for layer in layers if keys[layer.name] not in self._places]:
            with self._reading() as reader:
                tracer = CentreTracer(inputs := reader.probe_inputs(1, space))
                with tracer:
                    shadows = reader.outputs(inputs, new, lambda _, x: tracer.shadows_of(x))
            self._places |= {keys[x.name]: _places(x, shadows[x.name], len(inputs)) for x in new}
        return {name: self._places[key] for name, key in keys.items()}

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Reader]:
        # A model that samples must go on as if nothing had been measured.
        with self._net.borrow(), torch.random.fork_rng([]), suspended(), torch.no_grad():
            yield replace(self._net.reader, taps=[])


def _places(layer: Layer, shadows: list[Tensor], count: int) -> Places | None:
    layout = layer.layout
    assert layout is not None
    whole, axes = replace(layout, skip=(0, 0), amid=0, token=None), []
    for shadow in shadows:
        arranged = whole.arrange(shadow, count)[:1]
        axes.append(as_shares(common_place(arranged, [1])[0])[0, 0].expand(arranged.shape[2:]))
    centres = torch.stack(axes, -1)
    if centres.isnan().all() or centres[..., 0].numel() < 2:
        return None
    if not layout.special and layer.windows == 1 and (found := Places.of_map(centres)):
        return found
    special = centres.isnan().all(-1)
    if int(special.sum()) != layout.special * special[..., 0].numel():
        if layout.amid:
            return None
        index = torch.arange(special.shape[-1]).expand(special.shape)
        special = (index < layout.skip[0]) | (index >= special.shape[-1] - layout.skip[1])
    return Places.of_tokens(centres.flatten(0, -2), special.flatten())


def _is_refuted(reader: Reader, layer: Layer, places: Places, space: Space) -> bool:
    spots = [tuple(int(share * length) for length in places.shape) for share in _TRIED_PLACES]
    inputs = reader.normalize(probe_pictures((reader.shape[0], *space))).requires_grad_()
    values = places.upright(reader.activations(inputs, [layer])[layer.name])
    mix = torch.randn(values.shape[1], generator=torch.Generator().manual_seed(0)).to(values)
    total = torch.cat(
        [at_position(values[row, None], x) @ mix for row, x in enumerate(spots)]
    ).sum()
    try:
        (gradient,) = torch.autograd.grad(total, inputs)
    except RuntimeError as error:  # a model without a gradient refutes nothing
        if out_of_memory(error):
            raise
        return False
    for energy, spot in zip(gradient.cpu().double().square().sum(1), spots, strict=True):
        for axis, length in enumerate(space):
            shares = energy.movedim(axis, 0).reshape(length, -1).sum(1) / energy.sum()
            along = (torch.arange(length).double() + 0.5) / length
            middle = shares @ along
            spread = (shares @ (along - middle).square()).sqrt()
            if (middle - places.centres[axis][spot[axis]]).abs() > 2 * spread + _MOST_ASTRAY:
                return True
    return False


def _view_of_heads(reader: Reader, layer: Layer, attention: Attention) -> Layer | None:
    count, channels = len(attention.heads), torch.arange(sum(map(len, attention.heads)))
    if attention.place is None or len(channels) % count:
        return None
    is_interleaved = attention.heads != channels.view(count, -1).tolist()
    if is_interleaved and attention.heads != channels.view(-1, count).T.tolist():
        return None
    view = replace(layer, name=layer.name + HEADS, place=attention.place, heads=count)
    one = two = reader.outputs(reader.probe_inputs(), [view])[view.name]
    if any(x.batched for x in reader.probe.layers.values() if x.place[:2] == layer.place[:2]):
        two = reader.outputs(reader.probe_inputs(2), [view])[view.name]
    shape, smallest = list(one.shape), reader.probe.smallest_batch
    doubled = next((axis for axis, n in enumerate(shape) if two.shape[axis] == 2 * n), None)
    batch = doubled
    if batch is None:
        batch = next(
            (x for x, n in enumerate(shape) if n == smallest and x != attention.axis), None
        )
    elif (two.chunk(2, batch)[0] - one).float().norm() > 0.02 * one.float().norm():
        doubled = None  # the images don't lie one after the other, so they must pass alone
    if batch is not None:
        shape[batch] //= smallest
    layout = layout_of(shape, batch, attention.axis, reader.probe.special_tokens)
    return replace(
        view, shape=tuple(shape), layout=layout, batch_axis=doubled, interleaved=is_interleaved
    )


def _is_removed_alone(reader: Reader, view: Layer, attention: Attention) -> bool:
    """With the last head set to zero at its source, its own channels must change the most.

    The others' stay exactly, unless a norm over all heads lies before the projection.
    """
    if not attention.last_head or len(attention.heads) == 1:
        return True
    readings = []
    for removed in ({}, attention.last_head):
        inputs = reader.probe_inputs()
        with torch.random.fork_rng([]), AttentionTracer(inputs, [], removed):
            values = reader.outputs(inputs, [view])[view.name]
        readings.append(values.movedim(attention.axis, 0).flatten(1).float().cpu())
    before, after = (x[torch.tensor(attention.heads)].flatten(1) for x in readings)
    # A norm shifts and scales the others, which leaves them correlated with what they were.
    kept = [
        torch.stack(pair).corrcoef()[0, 1].nan_to_num(0) for pair in zip(before, after, strict=True)
    ]
    changed = (before != after).any(1)
    return not changed[:-1].any() or bool(kept[-1] < min(kept[:-1]))
