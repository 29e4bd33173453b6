"""Several models as one, whose layers put out the mean of the members' layers of that name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.images.photo_set import PhotoSet
from featviz.network.layer import Layer
from featviz.network.measuring import Measurements
from featviz.network.naming.names import Names
from featviz.network.network import Network, check_network
from featviz.network.probing.probe import Probe
from featviz.network.reader import Reader
from featviz.records import facts


def ensemble(members: Sequence[Network]) -> Network:
    """Several models as one. Each unit is the mean of the members' units of that name.

    It can be drawn, scored, tuned and scanned like any `Network`, and a `Result` then has each
    member's own score in `members`. Circuits, concepts and removal work on the members alone.

    Args:
        members: Networks that take the same input, such as one model trained under several seeds.
    """
    if not isinstance(members, Sequence) or isinstance(members, str) or not members:
        raise FeatvizError("ensemble() takes a list of one or more networks.")
    first = check_network(members[0])
    for number, other in enumerate(map(check_network, members), 1):
        if other.members:
            raise FeatvizError("an ensemble can't be a member.", "List its members instead.")
        for topic, (own, theirs) in _traits(first, other).items():
            if own != theirs:
                raise FeatvizError(
                    f"the members' {topic} differ: number 1 has {own}, and {number} {theirs}.",
                    "One picture goes to all of them, so they must take it alike.",
                )
    return _Ensemble(list(members))


def _traits(first: Network, other: Network) -> dict[str, tuple[object, object]]:
    scales = first.normalize.summary(), other.normalize.summary()
    if scales[0] == scales[1] and digest(first.normalize) != digest(other.normalize):
        scales = scales[0], "another mean or deviation in some places"
    return {
        "input shapes": (list(first.shape), list(other.shape)),
        "input scales": scales,
        "ways to resize photos": (first.preparation, other.preparation),
        "devices": (first.device, other.device),
        "labels": (first.labels or other.labels, other.labels or first.labels),
    }


def _mean(*values: Any) -> Any:
    is_number = isinstance(values[0], Tensor) and values[0].is_floating_point()
    return torch.stack(values).mean(0) if is_number else values[0]


class _MeanOutput(nn.ModuleList):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return tree_map(_mean, *(member(*args, **kwargs) for member in self))


def refuse_ensemble() -> NoReturn:
    raise FeatvizError(
        "this follows or changes the path through one model, and an ensemble has several.",
        "Do it on each member.",
    )


class _Ensemble(Network):
    """It has its first member's layers, and their names."""

    def __init__(self, members: list[Network]) -> None:
        first, self.members = members[0], members
        super().__init__(
            _MeanOutput(x.module for x in members).eval(),
            first.shape,
            device=first.device,
            precision=first.precision,
            labels=first.labels,
            layouts=first.layouts,
        )
        self.normalize, self.preparation = first.normalize, first.preparation
        self.label_numbers, self.say = first.label_numbers, first.say
        weights = f"the mean of {', '.join(x.variant or x.name for x in members)}"
        self.pedigree = replace(first.pedigree, weights_name=weights)
        self.facts = {topic: x for topic, x in first.facts.items() if topic != facts.REMOVED}
        self.facts[facts.WEIGHTS] = facts.Fact(weights, facts.GIVEN)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.borrow())
            yield

    def check_input(self, photos: PhotoSet | None = None) -> None:
        for member in self.members:
            member.check_input(photos)

    @property
    def probe(self) -> Probe:
        """Each member has gates and norms of its own, so none stands for the mean's."""
        return replace(self.members[0].probe, gate_after={}, norm_after={})

    @property
    def has_own_forward(self) -> bool:
        return self.members[0].has_own_forward

    @property
    def measured(self) -> Measurements:
        return self.members[0].measured

    @property
    def names(self) -> Names:
        return self.members[0].names

    @property
    def reader(self) -> Reader:
        readers = [replace(x.reader, accepted=self._learned.accepted) for x in self.members]
        first = {part.name: getattr(readers[0], part.name) for part in fields(Reader)}
        return _MeanReader(**first, readers=readers)

    def settings(self) -> dict[str, Any]:
        each = [member.settings() for member in self.members]
        joined = ("weights", "source", "removed")
        return each[0] | {name: digest([x[name] for x in each], length=16) for name in joined}

    def edited(self, edits: object, *, lasting: bool) -> Network:
        refuse_ensemble()


@dataclass(frozen=True)
class _MeanReader(Reader):
    readers: list[Reader]

    def outputs(
        self,
        inputs: Tensor,
        layers: Sequence[Layer],
        keep: Callable[[Layer, Tensor], Any] | None = None,
        cut: Layer | None = None,
        *,
        required: bool = True,
    ) -> dict[str, Any]:
        if cut is not None:
            refuse_ensemble()
        shared = [layer for layer in layers if self._is_shared(layer)]
        for layer in (x for x in layers if required and x not in shared):
            raise FeatvizError(
                f"not every member has a layer '{layer.name}' of the shape {list(layer.shape)}.",
                "Choose a layer that they all have.",
            )
        each = [reader.outputs(inputs, shared, required=required) for reader in self.readers]
        called = (layer for layer in shared if all(layer.name in x for x in each))
        means = ((x, tree_map(_mean, *(own[x.name] for own in each))) for x in called)
        return {layer.name: keep(layer, mean) if keep else mean for layer, mean in means}

    def _is_shared(self, layer: Layer) -> bool:
        found = [reader.probe.layers.get(layer.base) for reader in self.readers]
        return len({x and (x.place, x.shape, x.layout) for x in found}) == 1

    def tapping(self, layer: Layer, tap: object) -> NoReturn:
        refuse_ensemble()
