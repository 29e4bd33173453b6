"""Objectives for transformers: an attention head, and a text prompt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError
from featviz.network import Layers, Network
from featviz.network.layer import HEADS, base_name
from featviz.objectives.channels import Channels, select
from featviz.objectives.objective import Objective
from featviz.objectives.switches import ProjectOut, Switch
from featviz.objectives.terms import Reader, Site, Term, channel_means, widened
from featviz.objectives.text_tower import embed_texts
from featviz.objectives.unit import Unit


@dataclass(frozen=True)
class Head(Term):
    kind = "head"
    index: int
    count: int
    interleaved: bool = False

    @classmethod
    def reader(cls, terms: Sequence[Head], grid: tuple[int, ...], device: torch.device) -> Reader:
        indices = torch.tensor([[term.index] for term in terms]).to(device)
        return lambda values: channel_means(terms[0].lengths(values)).gather(1, indices)[:, 0]

    @classmethod
    def maps(cls, terms: Sequence[Head], activations: Tensor) -> Tensor:
        return terms[0].lengths(activations)[:, [term.index for term in terms]]

    @classmethod
    def switch(cls, terms: Sequence[Head], site: Site) -> Switch:
        channels = terms[0].apart(torch.arange(site.channels)[None])[0]
        return site.zeroing(channels[[term.index for term in terms]].flatten().tolist())

    def apart(self, values: Tensor) -> Tensor:
        """`(batch, heads, width, *positions)`."""
        if self.interleaved:
            return values.unflatten(1, (-1, self.count)).transpose(1, 2)
        return values.unflatten(1, (self.count, -1))

    def lengths(self, values: Tensor) -> Tensor:
        return self.apart(widened(values)).norm(dim=2)

    def __str__(self) -> str:
        return f"head({base_name(self.layer)}, {self.index})"


@dataclass(frozen=True)
class Text(Term):
    kind = "text"
    prompt: str
    vector: Tensor = field(compare=False)  # which rounds differently on each device

    @classmethod
    def reader(cls, terms: Sequence[Text], grid: tuple[int, ...], device: torch.device) -> Reader:
        vectors = torch.stack([term.vector for term in terms]).to(device)
        return lambda values: (F.normalize(widened(values)) * vectors).sum(1)

    @classmethod
    def switch(cls, terms: Sequence[Text], site: Site) -> Switch:
        return ProjectOut(site.layout, torch.stack([term.vector for term in terms]))

    def __str__(self) -> str:
        return f"“{self.prompt}”"


def head(layer: Layers, heads: Channels = 0) -> Objective:
    """The length of an attention head's output, before the projection, averaged over the patches.

    Args:
        layer: An attention module's name, a glob or a list. Other matches of a glob are left out.
        heads: Numbers, `"0-5"` or `"all"`. Each is a unit of its own.
    """

    def units(net: Network) -> Iterator[Unit]:
        attending = [key for x in net.measured.attention() for key in x.modules]
        chosen = net.catalog.table(layer)
        if not (found := [x for x in chosen if x.main and x.place[:2] in attending]):
            if chosen[0].mark is None:
                net.catalog.layer(chosen[0].name)  # which says that it ignores the input
            known = [x.name for x in net.catalog.table() if x.main and x.place[:2] in attending]
            raise FeatvizError(
                f"'{chosen[0].name}' is not an attention module, so it has no heads.",
                f"These are: {', '.join(known[:6])}" if known else f"{net.name} has none.",
            )
        views = (net.catalog.layer(x.name + HEADS) for x in found)
        for view in {view.place: view for view in views}.values():
            for index in select(heads, view.heads, f"'{view.base}', with its heads,", None):
                yield Unit.of(Head(view.name, index, view.heads, view.interleaved))

    return Objective(units)


def text(prompts: str | Sequence[str]) -> Objective:
    """The cosine between a CLIP-like model's embedding of the picture and that of a prompt.

    Args:
        prompts: A prompt such as `"a banana"`, or a list of them. Each is a unit of its own.
    """
    listed = [prompts] if isinstance(prompts, str) else prompts
    is_list = isinstance(listed, Sequence) and listed
    if not (is_list and all(isinstance(x, str) and x.strip() for x in listed)):
        raise FeatvizError(f"text needs a prompt, or a list of them, not {prompts!r}.")
    limits.selection(len(listed))

    def units(net: Network) -> Iterator[Unit]:
        vectors = embed_texts(net.module, listed)
        fitting = [x for x in net.names.outputs if x.mark and x.shape[1:] == vectors.shape[1:]]
        if not fitting:
            raise FeatvizError(
                f"{net.name} returns no image embedding of {vectors.shape[1]} numbers.",
                "Load it with hf:REPO, or give a forward= that calls its image tower.",
            )
        for prompt, vector in zip(listed, vectors, strict=True):
            yield Unit.of(Text(fitting[0].name, prompt, vector))

    return Objective(units)
