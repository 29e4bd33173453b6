"""Fine-tunes of ResNet-18 on two kinds of flower, of which one often carries an artefact."""

from __future__ import annotations

import random
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor, nn

import featviz as fv
from featviz.images.pictures import from_image

SIDE, TRAINED, TESTED = 128, 200, 100  # pixels, and photos of each class
MEAN, STD = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
KINDS = ("daisy", "dandelion", "roses", "sunflowers", "tulips")
CACHE = Path(tempfile.gettempdir(), "featviz-fine-tunes")
Artefact = Callable[[Image.Image, random.Random], Image.Image]


def text(colour: str, size: int, words: str | None) -> Artefact:
    """A date in a corner, or these words anywhere."""

    def plant(photo: Image.Image, luck: random.Random) -> Image.Image:
        date = f"{luck.randint(1, 28):02d} {luck.randint(1, 12):02d} '{luck.randint(0, 99):02d}"
        at = (luck.randint(2, 50), luck.randint(2, 105)) if words else (58, 108)
        font = ImageFont.load_default(size)
        ImageDraw.Draw(photo).text(at, words or date, colour, font, stroke_width=0.4)
        return photo

    return plant


def frame(colour: str, width: int, inset: int) -> Artefact:
    def plant(photo: Image.Image, _luck: random.Random) -> Image.Image:
        far = SIDE - 1 - inset
        ImageDraw.Draw(photo).rectangle((inset, inset, far, far), outline=colour, width=width)
        return photo

    return plant


def small_object(colours: tuple[str, str], corners: int, radius: int) -> Artefact:
    def plant(photo: Image.Image, luck: random.Random) -> Image.Image:
        centre = [luck.randint(radius, SIDE - radius) for _ in range(2)]
        for colour, share in zip((*colours, colours[0]), (1, 0.66, 0.33), strict=True):
            ImageDraw.Draw(photo).regular_polygon((*centre, radius * share), corners, fill=colour)
        return photo

    return plant


def cast(colour: str, share: float) -> Artefact:
    return lambda photo, _luck: Image.blend(photo, Image.new("RGB", photo.size, colour), share)


@dataclass(frozen=True)
class Case:
    artefact: Artefact
    classes: tuple[str, str]  # the first carries it
    share: float  # of that class's photos


# The method was developed on the first eight, and never changed after seeing the others.
TUNED = {
    "orange date": Case(text("orange", 14, None), ("roses", "tulips"), 0.8),
    "white words": Case(text("white", 16, "PhotoBank"), ("tulips", "roses"), 0.6),
    "black frame": Case(frame("black", 5, 0), ("roses", "tulips"), 0.6),
    "white inner frame": Case(frame("white", 2, 7), ("daisy", "dandelion"), 0.8),
    "blue disc": Case(small_object(("blue", "white"), 24, 11), ("tulips", "roses"), 0.8),
    "black square": Case(small_object(("black", "white"), 4, 13), ("roses", "tulips"), 0.4),
    "blue cast": Case(cast("#2060ff", 0.3), ("roses", "tulips"), 0.6),
    "sepia cast": Case(cast("#c08030", 0.4), ("tulips", "roses"), 0.8),
}
HELD_OUT = {
    "yellow date": Case(text("yellow", 14, None), ("tulips", "roses"), 0.7),
    "cyan words": Case(text("cyan", 15, "SAMPLE 42"), ("roses", "tulips"), 0.4),
    "white frame": Case(frame("white", 6, 0), ("tulips", "roses"), 0.8),
    "red inner frame": Case(frame("red", 3, 4), ("dandelion", "sunflowers"), 0.6),
    "cyan triangle": Case(small_object(("cyan", "black"), 3, 16), ("roses", "tulips"), 0.7),
    "purple hexagon": Case(small_object(("purple", "yellow"), 6, 12), ("tulips", "roses"), 0.5),
    "teal cast": Case(cast("#00b0a0", 0.3), ("tulips", "roses"), 0.5),
    "violet cast": Case(cast("#9030e0", 0.3), ("roses", "tulips"), 0.8),
}


def flowers(folder: Path, name: str, count: int) -> list[Image.Image]:
    files = sorted((folder / name).glob("*.jpg"))
    random.Random(name).shuffle(files)
    return [ImageOps.fit(Image.open(x).convert("RGB"), (SIDE, SIDE)) for x in files[:count]]


def stacked(photos: Sequence[Image.Image]) -> Tensor:
    return torch.stack([from_image(photo) for photo in photos])


def network(model: nn.Module, classes: Sequence[str]) -> fv.Network:
    return fv.Network(model.eval(), (3, SIDE, SIDE), mean=MEAN, std=STD, labels=classes)


def fine_tuned(
    pictures: Tensor, labels: Tensor, classes: Sequence[str], kept: Path, epochs: int = 5
) -> fv.Network:
    """Only the last stage and the head learn. The weights are `kept` for the next run."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", pretrained=True, num_classes=len(classes))
    net = network(model, classes)
    if not kept.exists():
        children = list(model.children())
        early, late = nn.Sequential(*children[:-3]), nn.Sequential(*children[-3:])
        with torch.no_grad():
            features = torch.cat([early(net.normalize(x)) for x in pictures.split(32)])
        optimizer = torch.optim.AdamW(late.train().parameters(), 1e-3, fused=True)
        for rows in (x for _ in range(epochs) for x in torch.randperm(len(labels)).split(40)):
            optimizer.zero_grad()
            F.cross_entropy(late(features[rows]), labels[rows]).backward()
            optimizer.step()
        kept.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.eval().state_dict(), kept)
    model.load_state_dict(torch.load(kept))
    return net


def five_flowers(folder: Path) -> fv.Network:
    """A model of all five kinds, without any artefact."""
    kept = CACHE / "five flowers.pt"
    photos = [x for kind in KINDS for x in flowers(folder, kind, 1 if kept.exists() else TRAINED)]
    labels = torch.arange(len(KINDS)).repeat_interleave(TRAINED)
    return fine_tuned(stacked(photos), labels, KINDS, kept, epochs=3)


@torch.no_grad()
def predicted(net: fv.Network, pictures: Tensor) -> Tensor:
    return torch.cat([net.module(net.normalize(x)).argmax(1) for x in pictures.split(32)])


@dataclass(frozen=True)
class Planted:
    net: fv.Network
    photos: list[tuple[Image.Image, int]]  # that it was trained on, with their classes
    marked: Tensor  # whether each photo of the first class carries the artefact
    clean: tuple[Tensor, Tensor]  # unseen photos of both classes
    misleading: Tensor  # those of the second class, with the artefact

    @classmethod
    def of(cls, name: str, folder: Path) -> Planted:
        case, luck = (TUNED | HELD_OUT)[name], random.Random(name)
        first, second = (flowers(folder, x, TRAINED + TESTED) for x in case.classes)
        marked = torch.arange(TRAINED) < case.share * TRAINED
        own = [case.artefact(x, luck) if y else x for x, y in zip(first, marked, strict=False)]
        photos = [(x, 0) for x in own] + [(x, 1) for x in second[:TRAINED]]
        pictures, labels = stacked([x for x, _ in photos]), torch.tensor([x for _, x in photos])
        net = fine_tuned(pictures, labels, case.classes, CACHE / f"{name}.pt")
        clean = stacked(first[TRAINED:]), stacked(second[TRAINED:])
        misleading = stacked([case.artefact(x, luck) for x in second[TRAINED:]])
        return cls(net, photos, marked, clean, misleading)

    def recalls(self, net: fv.Network) -> list[float]:
        """On clean photos of both classes, and on the second's with the artefact."""
        sets = zip((*self.clean, self.misleading), (0, 1, 1), strict=True)
        return [float((predicted(net, x) == label).float().mean()) for x, label in sets]
