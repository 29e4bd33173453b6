"""`describe`: words for units, from their photos or else from their pictures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from featviz.errors import FeatvizError, warn
from featviz.features.concepts.analysis import Concept
from featviz.features.describe.describer import DESCRIBER, Describer, Words, read_words
from featviz.features.describe.fitting import fit_words
from featviz.features.exemplars.analysis import Exemplars
from featviz.images.photo_set import PhotoSet
from featviz.records.evidence import FEWEST_FOR_A_VERDICT
from featviz.result import Result
from featviz.scan.sample import MOST_SAMPLED, SampledScores

T = TypeVar("T")
Describable = Result | Exemplars | Concept
FEWEST_PEERS, MOST_PEERS = 8, 32  # the pictures whose mean stands for their layer
_LISTED = 10


class Description(list[tuple[str, float]]):
    """Words with their scores, best first."""

    tested: int = 0  # on how many held-out photos. With none, the words are guesses
    correlation: float | None = None  # of the weighted words with the unit, on those
    weights: Sequence[float] = ()
    clarity: float | None = None  # how alike the unit's best photos are
    mixed: bool = False  # they fall into separate groups


def describe(
    results: Sequence[Describable] | Describable, words: Words = None, *, describer: str = DESCRIBER
) -> list[Description]:
    """Find words for units: for each, `[(word, score), ...]`, best first.

    For a unit with 30 photos or more, up to five words are fitted to its activations. A score is
    that word's correlation with the unit, and a word that does no better than chance is left out.
    The list also has the words' `weights`, and the `correlation` of their sum with the unit on
    held-out photos, of which `tested` is the number. Its `clarity` says how alike the unit's
    best photos are, and it is `mixed` if they fall into two separate groups, which chance does to
    one unit in 100 at most.

    For a drawn picture the words are untested guesses, and a score is the describer's probability.
    With eight or more pictures of a layer, what they share is left out.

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
    model, found = Describer(describer, read_words(words)), dict[int, Description]()
    drawn: dict[str, dict[int, Tensor]] = defaultdict(dict)
    scanned: dict[tuple[PhotoSet, tuple[int, ...]], dict[int, Tensor]] = defaultdict(dict)
    for place, result in enumerate(results):
        if not isinstance(result, Result):
            photos, sample = _sample_of(result)
            scanned[photos, sample.indices][place] = sample.scores
        elif result.status != "failed":
            drawn[result.layer][place] = result.image
    for pictures in drawn.values():
        every = list(pictures.values())
        found |= dict(zip(pictures, guessed(model, every, spread_over(every)), strict=True))
    for (photos, indices), scores in scanned.items():
        if len(indices) < FEWEST_FOR_A_VERDICT:
            warn(f"it takes {FEWEST_FOR_A_VERDICT} photos to test words, so these get none.")
            continue
        each = fitted(model, model.of_photos(photos, indices), torch.stack([*scores.values()], 1))
        found |= dict(zip(scores, each, strict=True))
    return [found.get(place, Description()) for place in range(len(results))]


def fitted(describer: Describer, photos: Tensor, activations: Tensor) -> Iterator[Description]:
    """For each column of `activations`, on the photos with these embeddings."""
    for fit in fit_words(photos, describer.vectors, activations):
        names = (describer.vocabulary[index] for index in fit.words)
        description = Description(zip(names, fit.correlations, strict=True))
        for name in ("tested", "correlation", "weights", "clarity", "mixed"):
            setattr(description, name, getattr(fit, name))
        yield description


def guessed(
    describer: Describer, pictures: Sequence[Tensor], peers: Sequence[Tensor]
) -> Iterator[Description]:
    """After CLIP-Dissect (Oikarinen and Weng 2023), what the `peers` share is taken off first."""
    own = describer.of_pictures(pictures) - (describer.of_pictures(peers).mean(0) if peers else 0)
    for probabilities in (describer.sharpness * own @ describer.vectors.T).softmax(1):
        best = probabilities.topk(min(_LISTED, len(probabilities)))
        names = (describer.vocabulary[index] for index in best.indices.tolist())
        yield Description(zip(names, best.values.tolist(), strict=True))


def spread_over(units: Sequence[T]) -> Sequence[T]:
    """Those of a layer's units that stand for it. Too few stand for nothing."""
    return units[:: -(-len(units) // MOST_PEERS)] if len(units) >= FEWEST_PEERS else []


def _sample_of(result: Exemplars | Concept) -> tuple[PhotoSet, SampledScores]:
    if isinstance(result, Exemplars):
        return result.source, result.sample
    photos, indices = result.explanation.scan.photos, result.explanation.split.indices.sort().values
    some = tuple(indices[:: -(-len(indices) // MOST_SAMPLED)].tolist())
    return photos, SampledScores(
        some, torch.tensor([result.presence[photos.name(x)] for x in some])
    )
