"""What words cost, and how well they predict units: python -m benchmarks.words PHOTOS

SigLIP 2 is the judge. It takes no part in finding words, and nor does a fifth of the photos.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

import featviz as fv
from benchmarks.measuring import print_table, timed
from benchmarks.subjects import subject
from featviz.cli.job import run
from featviz.cli.settings import Settings
from featviz.features.describe.analysis import fitted
from featviz.features.describe.describer import DESCRIBER, Describer, read_words
from featviz.features.describe.fitting import presence
from featviz.images.pictures import from_image
from featviz.store.user_cache import cache_folder

JUDGE, STAGES = "google/siglip2-base-patch16-224", ["conv2", "conv3", "conv4", "conv5"]
_UNITS, _CROPS, _PEERS = 48, 6, 32
Weighted = Sequence[tuple[str, float]]


def cost(photos: Path, describer: Describer) -> None:
    """The whole task with an empty cache, but for the vocabulary. The scans aren't counted."""
    rows, files = [], sorted(map(str, photos.iterdir()))
    describer.vectors.sum()
    words = cache_folder("words")
    with tempfile.TemporaryDirectory() as root:
        os.environ["FEATVIZ_CACHE"] = f"{root}/bare"
        bare = Describer(DESCRIBER, describer.vocabulary)
        bare.of_pictures([torch.zeros(3, 8, 8)])
        floor = timed(lambda: bare.of_files(files))[0]
        os.environ["FEATVIZ_CACHE"] = f"{root}/task"
        shutil.copytree(words, f"{root}/task/words")
        for number, weights in enumerate([None, "none"]):
            net, out = fv.load("resnet18", weights=weights), f"{root}/{number}"
            scan = timed(
                lambda n=net, x=out: fv.exemplars(n, fv.channel(STAGES, "all"), photos, out=x)
            )[0]
            own = timed(lambda x=out: run(Settings.of({"task": "describe", "out": x})))[0]
            rows.append([("first", "second")[number], scan, own, floor, own / floor])
    print_table(["Model", "Its scan, s", "Words, s", "Embedding, s", "Ratio"], rows)


def from_crops(describer: Describer, scanned: Sequence[object]) -> list[Weighted]:
    """The baseline: the likeliest words for the mean of each unit's six best crops."""
    means = []
    for unit in scanned:
        best = unit.strongest[:_CROPS]
        weights = torch.tensor([photo.activation - unit.mean for photo in best]) ** 3
        mean = weights @ describer.of_pictures([from_image(photo.to_pil()) for photo in best])
        means.append(mean / mean.norm())
    own = torch.stack(means) - torch.stack(means[:_PEERS]).mean(0)
    best = (describer.sharpness * own @ describer.vectors.T).softmax(1).topk(5)
    pairs = (
        zip(*x, strict=True) for x in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    )
    return [[(describer.vocabulary[index], x) for index, x in own] for own in pairs]


def quality(photos: Path, describer: Describer) -> None:
    net, files = fv.load("resnet18"), sorted(photos.iterdir())
    unseen, seen = files[::5], [x for index, x in enumerate(files) if index % 5]
    units = fv.channel("conv5", subject("resnet18").channels("layer4", _UNITS, 1))
    scanned, truth = fv.exemplars(net, units, seen), fv.score(net, units, unseen)
    embeddings = describer.of_files(list(map(str, seen)))
    scores = torch.stack([x.sample.scores for x in scanned], 1)
    found = list(fitted(describer, embeddings, scores))
    judge = Describer(JUDGE, describer.vocabulary)
    judged = presence(judge.of_files(list(map(str, unseen))), judge.vectors)

    def correlation(words: Weighted, wanted: Tensor) -> float:
        """A unit without words counts as 0."""
        sums = sum(weight * judged[:, judge.vocabulary.index(word)] for word, weight in words)
        return float(torch.stack([sums, wanted]).corrcoef()[0, 1]) if words else 0.0

    ours = [list(zip((word for word, _ in x), x.weights, strict=True)) for x in found]
    means = [
        sum(map(correlation, words, truth.T)) / _UNITS
        for words in (from_crops(describer, scanned), ours)
    ]
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.cat(
        [scores[torch.randperm(len(seen), generator=generator)] for _ in range(20)], 1
    )
    wordless = sum(not x for x in fitted(describer, embeddings, shuffled)) / shuffled.shape[1]
    header = ["From crops", "Fitted", "Ratio", "Units with words", "Shuffled, without"]
    print_table(header, [[*means, means[1] / means[0], sum(map(bool, found)), f"{wordless:.1%}"]])


if __name__ == "__main__":
    for part in (quality, cost):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part(Path(sys.argv[1]), Describer(DESCRIBER, read_words(None)))
