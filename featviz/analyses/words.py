"""`describe`: words that an image-text model suggests for a unit.

After SemanticLens (Dreyer et al. 2025), a unit is the mean embedding of its best crops, and its
clarity is their mean cosine. The strongest crops weigh most in both. After CLIP-Dissect (Oikarinen
and Weng 2023), what a layer's units share is taken off first, or all would get the same words.
"""

from __future__ import annotations

import functools
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from torch import Tensor

from featviz import limits
from featviz.analyses.concepts.finding import Concept
from featviz.analyses.exemplars import Exemplars
from featviz.digest import digest
from featviz.errors import FeatvizError, brief, log, plural
from featviz.images.pictures import cropped, fits_png
from featviz.images.resampling import resize
from featviz.kinds.exemplars import Exemplar
from featviz.kinds.words import Suggestion
from featviz.models import load
from featviz.network import Network
from featviz.objectives.text_tower import embed_texts, pooled, tokens_of
from featviz.result import Result
from featviz.store.files import write_all
from featviz.store.own_results import encode_tensors, read_tensors
from featviz.text_files import read_text

T = TypeVar("T")
Describable = Result | Exemplars | Concept
Words = str | os.PathLike[str] | Sequence[str] | None
DESCRIBER = "google/siglip-base-patch16-224"
MOST_CROPS = 6
FEWEST_PEERS, MOST_PEERS = 8, 32  # the units whose mean stands for their layer
_TEMPLATE = "a photo of a {}."
_LISTED = 10
_SHOWN, _SURE, _LIKELY = 5, 0.15, 0.04  # words, and the least probability of the first and the rest
_MOST_REMEMBERED = 4096  # embeddings of crops, which units often share
_EMPHASIS = 3  # a crop weighs as this power of its activation above the unit's mean
_LEAST_WEIGHT = 1e-3  # so that a unit with one strong photo still has pairs to compare


class Description(list[tuple[str, float]]):
    """Words with their probabilities among the vocabulary, best first."""

    clarity: float | None = None  # how alike the unit's crops are
    mixed: bool = False  # that is no more than the crops of different units are


@dataclass(frozen=True)
class Crops:
    """What the describer is shown of one unit: pictures in 0..1, and a weight for each."""

    pictures: list[Tensor]
    weights: list[float]

    def __post_init__(self) -> None:
        if not fits_png(shape := list(self.pictures[0].shape)):
            raise FeatvizError(f"only gray and RGB pictures can be described, not {shape}.")

    @classmethod
    def of(
        cls,
        strongest: list[Exemplar],
        mean: float,
        load: Callable[[list[Exemplar]], Sequence[Tensor]],
    ) -> Crops:
        best = strongest[:MOST_CROPS]
        excesses = [max(photo.activation - mean, 0) for photo in best]
        weights = [(x / excesses[0]) ** _EMPHASIS if excesses[0] else 1 for x in excesses]
        return cls(
            [cropped(x, photo.box) for x, photo in zip(load(best), best, strict=True)], weights
        )


@dataclass(frozen=True)
class Embedded:
    mean: Tensor
    clarity: float | None


@dataclass(frozen=True)
class Peers:
    """What a layer's units share, and how alike the best crops of different ones are."""

    shared: Tensor | None = None
    unrelated: float = -torch.inf


def describe(
    results: Sequence[Describable] | Describable, words: Words = None, *, describer: str = DESCRIBER
) -> list[Description]:
    """Suggest words for units: for each, `[(word, score), ...]`, best first.

    A score is the describer's probability for that word among all of them. The list of a unit with
    photos also has a `clarity`, and is `mixed` if its crops are unrelated.
    With eight or more units of a layer, what they share is left out.

    Args:
        results: What `render`, `read_results`, `exemplars` or `concepts` returned, or one of those.
        words: The vocabulary: a list, or a file with one word a line. By default, featviz's own.
        describer: A CLIP-like model of transformers, by its repository or folder.
    """
    results = [results] if isinstance(results, Describable) else results
    if not isinstance(results, Sequence) or not all(isinstance(x, Describable) for x in results):
        raise FeatvizError(
            "describe() takes a list of results, from fv.render, fv.exemplars or fv.concepts."
        )
    model = Describer(describer, read_words(words))
    groups: dict[object, list[Crops]] = {}
    shown = [((x.layer, type(x)), _crops_of(x)) for x in results]
    for group, crops in shown:
        groups.setdefault(group, []).extend([crops] if crops else [])
    peers = {group: model.peers(spread_over(alike)) for group, alike in groups.items()}
    return [model.words(crops, peers[group]) if crops else Description() for group, crops in shown]


def spread_over(units: Sequence[T]) -> Sequence[T]:
    """Those of a layer's units that stand for it. Too few stand for nothing."""
    return units[:: -(-len(units) // MOST_PEERS)] if len(units) >= FEWEST_PEERS else []


def suggestion_from(found: Description, crops: Crops, described_from: str) -> Suggestion:
    """The words that a page shows: none, unless the describer is sure enough of the first."""
    likely = [(word, round(score, 3)) for word, score in found[:_SHOWN] if score >= _LIKELY]
    sure, count = likely if found[0][1] >= _SURE else [], len(crops.pictures)
    return Suggestion(sure, found[0][1], found.clarity, found.mixed, described_from, count)


def read_words(words: Words) -> list[str]:
    source = Path(__file__).with_name("vocabulary.txt") if words is None else words
    try:
        if isinstance(source, str | os.PathLike):
            source = [x for x in read_text(Path(source).expanduser()).splitlines() if x[:1] != "#"]
        listed = list(dict.fromkeys(word.strip() for word in source if word.strip()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FeatvizError(
            f"the words can't be read ({brief(error)}).", "Give a file with one word a line."
        ) from error
    if not 2 <= len(listed) <= limits.MAX_WORDS:
        raise FeatvizError(f"words: got {len(listed):,}, but need 2 to {limits.MAX_WORDS:,}.")
    return listed


class Describer:
    """An image-text model with a vocabulary. It is loaded when it is first needed."""

    def __init__(self, repo: str, vocabulary: list[str], device: str = "auto") -> None:
        self.repo, self.vocabulary, self.device = repo.removeprefix("hf:"), vocabulary, device
        self._seen: dict[str, Tensor] = {}

    @functools.cached_property
    def net(self) -> Network:
        net = load(f"hf:{self.repo}", device=self.device)
        embed_texts(net.module, ["a"])  # which refuses a model without a text tower
        return net

    @functools.cached_property
    def identity(self) -> str:
        """A digest of its weights, its input, and how it cuts words into tokens."""
        return digest(self.net.settings(), tokens_of(self.net.module, self.vocabulary))

    @functools.cached_property
    def vectors(self) -> Tensor:
        """Each word's embedding. They are computed once for a model, and kept on disk."""
        model, prompts = self.net.module, [_TEMPLATE.format(word) for word in self.vocabulary]
        file = cached_assets_path("featviz") / f"words-{digest(self.identity, prompts)}.safetensors"
        if (kept := read_tensors(file)) is None:
            log.info(f"embedding {plural(len(prompts), 'word')}, once for this describer")
            kept = {"words": embed_texts(model, prompts)}
            write_all({file: encode_tensors(kept)}, file.parent)
        return kept["words"]

    @torch.no_grad()
    def embed(self, crops: Crops) -> Embedded:
        net, keys = self.net, [digest(picture) for picture in crops.pictures]
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        new = {key: x for key, x in zip(keys, crops.pictures, strict=True) if key not in self._seen}
        if new:
            sized = [
                resize(x.expand(3, -1, -1)[None], net.shape[1:], cubic=True) for x in new.values()
            ]
            inputs = net.normalize(torch.cat(sized).clamp(0, 1)).to(net.weight)
            features = net.module.get_image_features(pixel_values=inputs)  # type: ignore[operator]
            self._seen |= dict(zip(new, pooled(features), strict=True))
        vectors = torch.stack([self._seen[key] for key in keys])
        weights = torch.tensor(crops.weights).float().clamp(min=_LEAST_WEIGHT)
        pairs = weights.outer(weights).triu(1)
        cosine = (pairs * (vectors @ vectors.T)).sum() / pairs.sum()
        clarity = float(cosine) if len(keys) > 1 else None
        return Embedded(F.normalize(weights @ vectors, dim=0), clarity)

    def peers(self, units: Sequence[Crops]) -> Peers:
        if not units:
            return Peers()
        shared = torch.stack([self.embed(crops).mean for crops in units]).mean(0)
        firsts = Crops([crops.pictures[0] for crops in units], [1] * len(units))
        return Peers(shared, self.embed(firsts).clarity or 0)

    def words(self, crops: Crops, peers: Peers) -> Description:
        unit = self.embed(crops)
        own = unit.mean if peers.shared is None else unit.mean - peers.shared
        scale = getattr(self.net.module, "logit_scale", torch.tensor(4.6)).detach().exp().item()
        best = (scale * self.vectors @ own).softmax(0).topk(min(_LISTED, len(self.vocabulary)))
        if not best.values.isfinite().all():
            raise FeatvizError(f"the describer {self.repo} gives NaN or infinite embeddings.")
        names = (self.vocabulary[index] for index in best.indices.tolist())
        description = Description(zip(names, best.values.tolist(), strict=True))
        description.clarity = unit.clarity
        description.mixed = unit.clarity is not None and unit.clarity <= peers.unrelated
        return description


def _crops_of(result: Describable) -> Crops | None:
    """None for a unit that has nothing to show."""
    if isinstance(result, Result):
        return None if result.status == "failed" else Crops([result.image], [1])
    if not result.strongest:
        return None
    load: Callable[[Sequence[int]], Tensor]
    if isinstance(result, Concept):
        load = result.explanation.scan.photos.pictures
        mean = statistics.fmean(result.presence.values())
    else:
        load, mean = result.load, result.mean or 0
    return Crops.of(result.strongest, mean, lambda best: list(load([x.index for x in best])))
