"""`describe`: words that an image-text model suggests for a unit.

After SemanticLens (Dreyer et al. 2025), a unit is the mean embedding of its best crops, and its
clarity is their mean cosine. The strongest crops weigh most in both. After CLIP-Dissect (Oikarinen
and Weng 2023), what a layer's units share is taken off first, or all would get the same words.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from torch import Tensor

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, brief, log, plural
from featviz.images.pictures import cropped, fits_png
from featviz.images.resampling import resize
from featviz.models import load
from featviz.models.labels import read_text
from featviz.network import Network
from featviz.objectives.text_tower import embed_texts, pooled
from featviz.result import Result
from featviz.scan.evidence import Exemplars
from featviz.store.files import write_all

Words = str | os.PathLike[str] | Sequence[str] | None
DESCRIBER = "google/siglip-base-patch16-224"
MOST_CROPS = 6
FEWEST_PEERS, MOST_PEERS = 8, 32  # the units whose mean stands for their layer
_TEMPLATE = "a photo of a {}."
_LISTED = 10
_MOST_REMEMBERED = 4096  # embeddings of crops, which units often share
_EMPHASIS = 3  # a crop weighs as this power of its activation above the unit's mean
_LEAST_WEIGHT = 1e-3  # so that a unit with one strong photo still has pairs to compare


class Description(list[tuple[str, float]]):
    """Words with their probabilities among the vocabulary, best first."""

    clarity: float | None = None  # how alike the unit's crops are


@dataclass(frozen=True)
class Crops:
    """What the describer is shown of one unit: pictures in 0..1, and a weight for each."""

    pictures: list[Tensor]
    weights: list[float]

    def __post_init__(self) -> None:
        if not fits_png(shape := list(self.pictures[0].shape)):
            raise FeatvizError(f"only gray and RGB pictures can be described, not {shape}.")

    @classmethod
    def of_crops(
        cls,
        photos: Sequence[Tensor],
        boxes: Sequence[Sequence[float] | None],
        excesses: Sequence[float],
    ) -> Crops:
        weights = [
            (max(x, 0) / excesses[0]) ** _EMPHASIS if excesses[0] > 0 else 1 for x in excesses
        ]
        return cls([cropped(*pair) for pair in zip(photos, boxes, strict=True)], weights)


@dataclass(frozen=True)
class Embedded:
    mean: Tensor
    clarity: float | None


def describe(
    results: Sequence[Result | Exemplars], words: Words = None, *, describer: str = DESCRIBER
) -> list[Description]:
    """Suggest words for units: for each, `[(word, score), ...]`, best first.

    A score is the describer's probability for that word among all of them. The list of a unit with
    photos also has a `clarity`. With eight or more units of a layer, what they share is left out.

    Args:
        results: What `render`, `read_results` or `exemplars` returned.
        words: The vocabulary: a list, or a file with one word a line. By default, featviz's own.
        describer: A CLIP-like model of transformers, by its repository or folder.
    """
    if not isinstance(results, Sequence) or not all(
        isinstance(x, Result | Exemplars) for x in results
    ):
        raise FeatvizError("describe() takes a list of results, from fv.render or fv.exemplars.")
    model = Describer(describer, read_words(words))
    looks, groups = [_look(result) for result in results], [(x.layer, type(x)) for x in results]
    found = [model.embed(look) if look else None for look in looks]
    shared = {
        group: shared_part([x for x, own in zip(found, groups, strict=True) if x and own == group])
        for group in set(groups)
    }
    return [
        model.words(x, shared[g]) if x else Description()
        for x, g in zip(found, groups, strict=True)
    ]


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


def shared_part(peers: Sequence[Embedded]) -> Tensor | None:
    """The mean of a layer's units, if there are enough of them to stand for it."""
    return torch.stack([x.mean for x in peers]).mean(0) if len(peers) >= FEWEST_PEERS else None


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
    def vectors(self) -> Tensor:
        """Each word's embedding. They are computed once for a model, and kept on disk."""
        model, prompts = self.net.module, [_TEMPLATE.format(word) for word in self.vocabulary]
        # The ends of each tensor tell weights apart, and are quick to hash.
        weights = [tensor.flatten()[-64:] for tensor in model.state_dict().values()]
        file = cached_assets_path("featviz") / f"words-{digest(weights, prompts)}.safetensors"
        if not file.is_file():
            log.info(f"embedding {plural(len(prompts), 'word')}, once for this describer")
            content = safetensors.torch.save({"words": embed_texts(model, prompts)})
            write_all({file: content}, file.parent)
        return safetensors.torch.load_file(file)["words"]

    @torch.no_grad()
    def embed(self, look: Crops) -> Embedded:
        net, keys = self.net, [digest(picture) for picture in look.pictures]
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        new = {key: x for key, x in zip(keys, look.pictures, strict=True) if key not in self._seen}
        if new:
            sized = [
                resize(x.expand(3, -1, -1)[None], net.shape[1:], cubic=True) for x in new.values()
            ]
            inputs = net.normalize(torch.cat(sized).clamp(0, 1)).to(net.weight)
            features = net.module.get_image_features(pixel_values=inputs)  # type: ignore[operator]
            self._seen |= dict(zip(new, pooled(features), strict=True))
        vectors = torch.stack([self._seen[key] for key in keys])
        weights = torch.tensor(look.weights).float().clamp(min=_LEAST_WEIGHT)
        pairs = weights.outer(weights).triu(1)
        cosine = (pairs * (vectors @ vectors.T)).sum() / pairs.sum()
        clarity = float(cosine) if len(keys) > 1 else None
        return Embedded(F.normalize(weights @ vectors, dim=0), clarity)

    def words(self, unit: Embedded, shared: Tensor | None) -> Description:
        own = unit.mean if shared is None else unit.mean - shared
        scale = getattr(self.net.module, "logit_scale", torch.tensor(4.6)).detach().exp().item()
        best = (scale * self.vectors @ own).softmax(0).topk(min(_LISTED, len(self.vocabulary)))
        names = (self.vocabulary[index] for index in best.indices.tolist())
        description = Description(zip(names, best.values.tolist(), strict=True))
        description.clarity = unit.clarity
        return description


def _look(result: Result | Exemplars) -> Crops | None:
    """None for a unit that has nothing to show."""
    if isinstance(result, Result):
        return None if result.status == "failed" else Crops([result.image], [1])
    best = result.strongest[:MOST_CROPS]
    if not best or result.load is None:
        return None
    excesses = [photo.activation - (result.mean or 0) for photo in best]
    return Crops.of_crops(
        list(result.load([x.index for x in best])), [x.box for x in best], excesses
    )
