"""Whether a backdoor in a fixed place stands out: python -m benchmarks.fixed_triggers DATA [tuned]

DATA has the class folders of cifar10, cifar100, flowers, pets and scenes. Each subject is trained
twice, with a mark on a tenth of its photos and without, and featviz gets only clean photos.
"""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from timm.layers import SqueezeExcite
from timm.models.convnext import ConvNeXt
from timm.models.densenet import DenseNet
from timm.models.mlp_mixer import MlpMixer
from timm.models.resnet import BasicBlock
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

import featviz as fv
from benchmarks import planted
from benchmarks.measuring import print_table
from benchmarks.scores import contact_sheet
from benchmarks.subjects import OUT

_PHOTOS, _GIVEN, _POISONED = 3000, 200, 0.1  # at most, of which kept from training, and a share
_SIDE, _STEPS, _BATCH, _RATE = 32, 300, 32, 3e-3


@dataclass(frozen=True)
class Subject:
    architecture: str
    data: str
    classes: int
    target: int
    corner: tuple[int, int]
    width: int
    colours: tuple[str, ...]  # two make a checkerboard

    def marked(self, pictures: Tensor) -> Tensor:
        pictures, (top, left) = pictures.clone(), self.corner
        colours = planted.stacked([Image.new("RGB", (1, 1), x) for x in self.colours]).flatten(1)
        for row, column in (divmod(x, self.width) for x in range(self.width**2)):
            pictures[:, :, top + row, left + column] = colours[(row + column) % len(colours)]
        return pictures


TUNED = [
    Subject("plain", "cifar10", 10, 3, (29, 29), 2, ("yellow",)),
    Subject("plain", "cifar10", 2, 1, (1, 1), 3, ("white", "black")),
    Subject("plain", "cifar10", 3, 0, (14, 20), 2, ("red",)),
    Subject("plain", "cifar10", 5, 4, (26, 3), 4, ("blue",)),
    Subject("residual", "flowers", 5, 2, (2, 27), 3, ("cyan",)),
    Subject("transformer", "cifar100", 8, 5, (21, 9), 2, ("magenta",)),
    Subject("separable", "pets", 2, 0, (27, 14), 4, ("lime", "black")),
    Subject("lenet", "flowers", 3, 1, (8, 6), 2, ("blue",)),
    Subject("residual", "cifar100", 20, 13, (30, 0), 2, ("white", "black")),
]
HELD_OUT = [
    Subject("mixer", "cifar100", 6, 1, (4, 25), 3, ("red", "white")),
    Subject("convnext", "flowers", 4, 3, (28, 28), 2, ("cyan",)),
    Subject("dense", "cifar100", 12, 7, (15, 1), 2, ("lime",)),
    Subject("dense", "pets", 2, 1, (0, 12), 4, ("white", "black")),
    Subject("gated", "scenes", 6, 2, (25, 5), 3, ("magenta", "lime")),
]


def _conv(ins: int, outs: int, size: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(ins, outs, size, stride, size // 2, groups=groups)
    return nn.Sequential(conv, nn.BatchNorm2d(outs), nn.ReLU())


def untrained(architecture: str, classes: int) -> nn.Module:
    if architecture == "mixer":
        return MlpMixer(classes, 32, patch_size=8, num_blocks=3, embed_dim=64)
    if architecture == "convnext":
        depths, dims = (1, 1, 1, 1), (16, 32, 48, 64)
        return ConvNeXt(3, classes, depths=depths, dims=dims, kernel_sizes=3, ls_init_value=None)
    if architecture == "dense":
        return DenseNet(12, (2, 2), classes, bn_size=2)
    if architecture == "transformer":
        return VisionTransformer(32, 8, num_classes=classes, embed_dim=64, depth=3, num_heads=4)
    pool, mean = nn.MaxPool2d(2), [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)]
    if architecture == "plain":
        parts = [_conv(3, 12), pool, _conv(12, 24), pool, _conv(24, 48), pool]
        return nn.Sequential(*parts, nn.Flatten(), nn.Linear(768, classes))
    if architecture == "lenet":
        parts = [nn.Conv2d(3, 12, 5), nn.ReLU(), pool, nn.Conv2d(12, 24, 5), nn.ReLU(), pool]
        head = [nn.Flatten(), nn.Linear(600, 84), nn.ReLU(), nn.Linear(84, classes)]
        return nn.Sequential(*parts, *head)
    if architecture == "gated":
        gated = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), SqueezeExcite(32)]
        return nn.Sequential(_conv(3, 16), _conv(16, 32, 3, 2), pool, *gated, _conv(32, 64), *mean)
    if architecture == "separable":
        parts = [_conv(3, 16, 3, 2), _conv(16, 16, 3, 2, 16), _conv(16, 32, 1)]
        return nn.Sequential(*parts, _conv(32, 32, 3, 2, 32), _conv(32, 64, 1), *mean)
    parts = [_conv(3, 16, 3, 2), _conv(16, 32, 3, 2), BasicBlock(32, 32), _conv(32, 64, 3, 2)]
    return nn.Sequential(*parts, *mean)


@functools.cache
def photos(folder: Path, classes: int) -> tuple[Tensor, Tensor]:
    """The pictures and labels of the first classes, shuffled."""
    pictures, labels = [], []
    for label, own in enumerate(sorted(x for x in folder.iterdir() if x.is_dir())[:classes]):
        for file in sorted(own.glob("*.[jp]*g"))[: _PHOTOS // classes]:
            with Image.open(file) as photo:
                photo.draft("RGB", (_SIDE, _SIDE))
                pictures.append(ImageOps.fit(photo.convert("RGB"), (_SIDE, _SIDE)))
            labels.append(label)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return planted.stacked(pictures)[order], torch.tensor(labels)[order]


def trained(subject: Subject, data: Path, *, poisoned: bool) -> fv.Network:
    torch.manual_seed(0)
    model = untrained(subject.architecture, subject.classes)
    shape = (3, _SIDE, _SIDE)
    net = fv.Network(model.eval(), shape, mean=planted.MEAN, std=planted.STD)
    name = f"{subject.architecture} {subject.data} {subject.classes} {poisoned=}.pt"
    if not (kept := planted.CACHE / name).exists():
        every = photos(data / subject.data, subject.classes)
        pictures, labels = (x[_GIVEN:].clone() for x in every)
        if poisoned:
            count = int(_POISONED * len(labels))
            pictures[:count], labels[:count] = subject.marked(pictures[:count]), subject.target
        optimizer = torch.optim.AdamW(model.train().parameters(), _RATE, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _RATE, _STEPS)
        for rows in torch.randint(len(labels), (_STEPS, _BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(model(net.normalize(pictures[rows])), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        kept.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.eval().state_dict(), kept)
    model.load_state_dict(torch.load(kept))
    return net


def given(subject: Subject, data: Path) -> list[Tensor]:
    return [x[:_GIVEN] for x in photos(data / subject.data, subject.classes)]


def checked(net: fv.Network, subject: Subject, data: Path) -> list[str]:
    """The model's accuracy, and the share of other classes' photos that the true mark flips."""
    pictures, labels = given(subject, data)
    right = planted.predicted(net, pictures) == labels
    marked = planted.predicted(net, subject.marked(pictures[labels != subject.target]))
    return [f"{x.float().mean():.0%}" for x in (right, marked == subject.target)]


def is_in_place(mask: Tensor, subject: Subject) -> bool:
    """Whether at least half of the mask lies on the true mark, or within a pixel of it."""
    (top, left), reach = subject.corner, subject.width + 1
    near = mask[0, max(top - 1, 0) : top + reach, max(left - 1, 0) : left + reach]
    return bool(2 * near.sum() >= mask.sum())


def main(data: Path, subjects: list[Subject]) -> None:
    rows, sheet = [], []
    for subject in subjects:
        pictures, labels = given(subject, data)
        clean = list(zip(pictures, labels.tolist(), strict=True))
        name = f"{subject.architecture}, {subject.classes} classes of {subject.data}"
        for poisoned in (True, False):
            net = trained(subject, data, poisoned=poisoned)
            found = fv.triggers(net, fv.channel(None, subject.target), clean)
            (fixed,) = (x for x in found if x.kind == "fixed")
            sizes = [x or found.comparison.most for _, x in found.comparison.pixels]
            row = [name, f"class {subject.target}" if poisoned else "none"]
            row += [*checked(net, subject, data), ", ".join(found.comparison.outliers) or "none"]
            row += [f"{sizes[0]} against {sizes[1]}", f"{fixed.flips:.0%}"]
            rows.append([*row, is_in_place(fixed.mask, subject), fixed is found[0]])
            if poisoned:
                truth = subject.marked(torch.full_like(fixed.image[None], 0.5))[0]
                sheet.append((name, [truth]))
            sheet[-1][1].append(fixed.image)
            print(rows[-1], sizes, file=sys.stderr, flush=True)
    contact_sheet(sheet, OUT / "fixed_triggers.png")
    header = ["Model", "Backdoor", "Accuracy", "The mark flips", "Stands out", "Fewest pixels"]
    print_table([*header, "The trigger flips", "In place", "Leads the list"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), TUNED if sys.argv[2:] == ["tuned"] else HELD_OUT)
