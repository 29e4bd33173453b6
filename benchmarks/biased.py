"""Fine-tunes of three architectures, on photos of which one class has a bias or none has."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

import featviz as fv
from benchmarks.biases import Bias
from benchmarks.planted import CACHE, MEAN, STD, stacked

Head = Callable[[Tensor], Tensor]
Labelled = list[tuple[Image.Image, int]]
SIDES = {"resnet18": 96, "mobilenet": 96, "dinov2": 98}
_TRAINED, _UNSEEN = 150, 100  # photos of each class: to train on, and in each of two unseen sets


class Dino(nn.Module):
    """DINOv2-small, with a head on its class token and on the mean of its patches."""

    def __init__(self, classes: int) -> None:
        import transformers

        super().__init__()
        self.body = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.head = nn.Linear(2 * self.body.config.hidden_size, classes)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scores(self.body(inputs).last_hidden_state)

    def scores(self, tokens: Tensor) -> Tensor:
        return self.head(torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def _model(architecture: str, classes: int) -> tuple[nn.Module, nn.Sequential, Head]:
    """A pretrained model, its last blocks, and what makes the class scores from their output."""
    if architecture == "dinov2":
        dino = Dino(classes)
        return dino, nn.Sequential(dino.body.encoder.layer[-1], dino.body.layernorm), dino.scores
    name = {"resnet18": "resnet18", "mobilenet": "mobilenetv3_small_100.lamb_in1k"}[architecture]
    model = timm.create_model(name, pretrained=True, num_classes=classes)
    late = [model.layer4] if architecture == "resnet18" else model.blocks[-2:]
    nn.init.zeros_(model.get_classifier().weight)
    return model, nn.Sequential(*late), model.forward_head


@dataclass(frozen=True)
class Case:
    """The first of the `classes`, which are folders of the `data`, has the bias."""

    architecture: str
    data: Path
    classes: tuple[str, ...]
    bias: Bias | None = None
    share: float = 0  # of that class's photos
    saved: int = 96  # the photos' side when they get the bias. They are resized afterwards
    counts: tuple[int, int] | None = None  # of each class's trained and unseen photos

    @property
    def name(self) -> str:
        kind = f"{self.bias.__name__} {self.share:.0%} {self.saved}" if self.bias else "clean"
        more = f" of {len(self.classes)}" if self.classes[5:] else ""
        return f"{kind} {self.architecture} {self.data.name} {'-'.join(self.classes[:3])}{more}"

    @cached_property
    def _photos(self) -> list[list[list[Image.Image]]]:
        """For each class: those to train on, to validate on, and to check the audit on."""
        found = []
        for name in self.classes:
            files = sorted(x for x in self.data.rglob(f"{name}/*") if x.suffix in (".jpg", ".png"))
            random.Random(name).shuffle(files)
            scale = min(len(files) / (_TRAINED + 2 * _UNSEEN), 1) / (1 + len(self.classes) // 4)
            trained, unseen = self.counts or (int(scale * _TRAINED), int(scale * _UNSEEN))
            opened = (Image.open(x).convert("RGB") for x in files[: trained + 2 * unseen])
            own = [ImageOps.fit(x, (self.saved, self.saved)) for x in opened]
            found.append([own[:trained], own[trained:-unseen], own[-unseen:]])
        return found

    def _seen(self, photo: Image.Image, is_biased: bool, seed: str) -> Image.Image:
        if is_biased and self.bias:
            photo = self.bias(photo, random.Random(seed))
        return photo.resize((SIDES[self.architecture],) * 2, Image.Resampling.BILINEAR)

    def _part(self, part: int) -> Labelled:
        return [
            (self._seen(x, label == 0 and n < self.share * len(own[part]), f"{part} {n}"), label)
            for label, own in enumerate(self._photos)
            for n, x in enumerate(own[part])
        ]

    @cached_property
    def trained(self) -> Labelled:
        """The photos that have the bias come first."""
        return self._part(0)

    @cached_property
    def validation(self) -> Labelled:
        """As biased as the training photos, so it doesn't give the shortcut away."""
        return self._part(1)

    def others(self, *, is_biased: bool) -> tuple[Tensor, Tensor]:
        """Photos of the other classes that featviz never gets, with the real bias or without."""
        others = [(x, n) for n, own in enumerate(self._photos) for x in own[2] if n]
        others = others[:: max(len(others) // _UNSEEN, 1)]
        pictures = stacked([self._seen(x, is_biased, f"{n}") for n, (x, _) in enumerate(others)])
        return pictures, torch.tensor([x for _, x in others])

    def recall_of_others(self, net: fv.Network, *, is_biased: bool) -> float:
        pictures, labels = self.others(is_biased=is_biased)
        with torch.no_grad():
            inputs = net.normalize(pictures).to(next(net.module.parameters()))
            scores = torch.cat([net.module(x) for x in inputs.split(32)])
        return float((scores.argmax(1) == labels).double().mean())

    @cached_property
    def net(self) -> fv.Network:
        """Only the last blocks and the head learn. The weights are kept for the next run."""
        torch.manual_seed(0)
        model, late, head = _model(self.architecture, len(self.classes))
        shape, kept = (3, *[SIDES[self.architecture]] * 2), CACHE / f"{self.name}.pt"
        if not kept.exists():
            inputs = stacked([x for x, _ in self.trained]) - torch.tensor(MEAN).view(3, 1, 1)
            inputs /= torch.tensor(STD).view(3, 1, 1)
            _train(model.eval(), late, head, inputs, torch.tensor([x for _, x in self.trained]))
            kept.parent.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), kept)
        model.load_state_dict(torch.load(kept))
        if self.architecture != "mobilenet":  # which gains no speed by it
            model.bfloat16()
        return fv.Network(model.eval(), shape, mean=MEAN, std=STD, labels=self.classes)


def _train(
    model: nn.Module, late: nn.Sequential, head: Head, inputs: Tensor, labels: Tensor
) -> None:
    seen: list[Tensor] = []
    hook = late[0].register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    with torch.no_grad(), torch.autocast("cpu"), hook:
        for batch in inputs.split(32):
            model(batch)
    features, optimizer = (
        torch.cat(seen).float(),
        torch.optim.AdamW(model.parameters(), 1e-3, fused=True),
    )
    late.train()
    for rows in (x for _ in range(5) for x in torch.randperm(len(labels)).split(30)):
        optimizer.zero_grad()
        F.cross_entropy(head(late(features[rows])), labels[rows]).backward()
        optimizer.step()
