"""Whether a dictionary's features fire on their pictures: python -m benchmarks.features PHOTOS

It trains a small TopK dictionary on DINOv2-small's tokens, and reads the codes without featviz.
"""

from __future__ import annotations

import functools
import random
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import featviz as fv
from benchmarks.measuring import peak_megabytes, timed
from benchmarks.scores import contact_sheet
from benchmarks.subjects import OUT, Cut
from featviz.images.photo_set import PhotoSet
from featviz.store import is_own

LAYER, FILE = "encoder.layer.3", OUT / "sae" / "small.pt"
_FEATURES, _K, _PHOTOS, _DRAWN, _LARGE = 1024, 16, 200, 24, 49_152


def codes_of(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    best = F.linear(tokens, weight, bias).topk(_K)
    return tokens.new_zeros(*tokens.shape[:-1], len(weight)).scatter(
        -1, best.indices, best.values.relu()
    )


def train(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    decoder = F.normalize(tokens[torch.randperm(len(tokens))[:_FEATURES]] - tokens.mean(0))
    weight = decoder * 0.2
    parts = [x.clone().requires_grad_() for x in (weight, -weight @ tokens.mean(0), decoder)]
    optimizer = torch.optim.Adam(parts, 2e-3)
    for _ in range(500):
        batch = tokens[torch.randint(len(tokens), (512,))]
        optimizer.zero_grad()
        F.mse_loss(codes_of(batch, *parts[:2]) @ F.normalize(parts[2]), batch).backward()
        optimizer.step()
    return parts[0].detach(), parts[1].detach(), parts[2].detach()


def save(path: Path, weight: Tensor, bias: Tensor, decoder: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    names = "encoder.final_block.0.weight", "encoder.final_block.0.bias", "dictionary._weights"
    torch.save(dict(zip(names, (weight, bias, decoder), strict=True)), path)


def main(photos: str) -> None:
    torch.manual_seed(0)
    net, kept = fv.load("hf:facebook/dinov2-small", device="cpu", precision="fp32"), []

    @torch.no_grad()
    def tokens_of(inputs: Tensor) -> Tensor:
        with net.module.get_submodule(LAYER).register_forward_hook(
            lambda *call: kept.append(call[2])
        ):
            Cut(net.module, LAYER)(inputs)
        return kept.pop()[:, 1:]

    source = PhotoSet(photos, net.shape, net.preparation, is_own)
    picked = (
        x for _, x in source.pick(range(2, source.count or 0, (source.count or 0) // _PHOTOS))
    )
    tokens = torch.cat([tokens_of(net.normalize(x[None])) for x in picked if isinstance(x, Tensor)])
    weight, bias, decoder = train(tokens.flatten(0, 1))
    save(FILE, weight, bias, decoder)
    best = torch.stack([codes_of(photo, weight, bias).mean(0) for photo in tokens]).amax(0)
    chosen = random.Random(1).sample(best.nonzero()[:, 0].tolist(), _DRAWN)
    results = fv.render(net, fv.feature(LAYER, FILE, chosen, _K))
    own = codes_of(tokens_of(torch.stack([x.input for x in results])), weight, bias).mean(1)
    above = int((own[range(_DRAWN), chosen] > best[chosen]).sum())
    print(f"{above} of {_DRAWN} live features fire above their best of {len(tokens)} photos.")
    contact_sheet(
        [("", [x.image for x in results[i : i + 8]]) for i in (0, 8, 16)], OUT / "features.png"
    )

    large = FILE.with_name("large.pt")
    save(large, *(x.repeat_interleave(_LARGE // _FEATURES, 0) for x in (weight, bias, decoder)))
    objective = fv.feature(LAYER, large, "all", _K * _LARGE // _FEATURES)
    for count in (8, 32):
        options = {"steps": 2, "shards": _LARGE // count, "redo": True}
        seconds, _ = timed(functools.partial(fv.survey, net, objective, OUT / "sae", **options))
        print(f"{count} of {_LARGE:,} features: {seconds:.0f} s, peak {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1])
