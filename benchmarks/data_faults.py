"""How many planted near-copies and wrong labels the audit finds, and how many it makes up.

python -m benchmarks.data_faults ARCHITECTURE FOLDER [--photos 500] [--whole]
"""

from __future__ import annotations

import argparse
import io
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import nn

import featviz as fv
from benchmarks.biased import SIDES, Labelled, _model, _train
from benchmarks.planted import CACHE, MEAN, STD, stacked
from featviz.features.audit.copies import near_copies
from featviz.features.audit.doubtful import doubtful_labels
from featviz.features.audit.likeness import LikenessTally, blocks_in
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.reducers import State

OTHERS, EACH = 100, 12  # validation photos: that copy none, and with each kind of change
Change = Callable[[Image.Image, random.Random], Image.Image]


def saved(photo: Image.Image, luck: random.Random) -> Image.Image:
    photo.save(file := io.BytesIO(), "JPEG", quality=luck.randint(40, 90))
    return Image.open(file)


def resized(photo: Image.Image, luck: random.Random) -> Image.Image:
    return ImageOps.scale(photo, luck.uniform(0.5, 0.9))


def cropped(photo: Image.Image, luck: random.Random) -> Image.Image:
    width, height = (x * luck.uniform(0.7, 0.95) for x in photo.size)
    left, top = luck.uniform(0, photo.width - width), luck.uniform(0, photo.height - height)
    return photo.crop((left, top, left + width, top + height))


def mirrored(photo: Image.Image, _luck: random.Random) -> Image.Image:
    return ImageOps.mirror(photo)


def brighter(photo: Image.Image, luck: random.Random) -> Image.Image:
    return ImageEnhance.Brightness(photo).enhance(luck.uniform(1.1, 1.3))


def turned(photo: Image.Image, luck: random.Random) -> Image.Image:
    return photo.rotate(luck.choice([-1, 1]) * luck.uniform(2, 10), Image.Resampling.BILINEAR)


def several(photo: Image.Image, luck: random.Random) -> Image.Image:
    return saved(brighter(mirrored(cropped(photo, luck), luck), luck), luck)


def dressed(photo: Image.Image, way: int) -> Image.Image:
    """With what many photos share: a frame, black bars, or a plain background and a stamp."""
    box = [(80, 80), (96, 54), (40, 40)][way]
    whole = Image.new("RGB", (96, 96), ["red", "black", "white"][way])
    whole.paste(ImageOps.fit(photo, box), ((96 - box[0]) // 2, (96 - box[1]) // 2))
    if way == 2:
        ImageDraw.Draw(whole).text((14, 70), "(c) Photo 2009", "black")
    return whole


CHANGES: list[Change] = [saved, resized, cropped, mirrored, brighter, turned, several]
KINDS = [x.__name__ for x in CHANGES] + ["uncropped"]


def photos_in(folder: Path, count: int) -> Labelled:
    files = sorted(x for x in folder.glob("*/*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    names = sorted({x.parent.name for x in files})
    random.Random(0).shuffle(files)
    opened = ((Image.open(x).convert("RGB"), names.index(x.parent.name)) for x in files[:count])
    return [(ImageOps.contain(x, (256, 256)) if max(x.size) > 256 else x, n) for x, n in opened]


def planted(photos: Labelled) -> tuple[Labelled, Labelled]:
    """Training and validation photos. The first of the latter copy the first of the former."""
    luck, trained, copies = random.Random(0), photos[:-OTHERS], []
    for row in range(EACH * len(KINDS)):
        photo, label = trained[row]
        if row // EACH < len(CHANGES):
            photo = CHANGES[row // EACH](photo, luck)
        else:
            trained[row] = cropped(photo, luck), label
        copies.append((photo, label))
    others = photos[-OTHERS:]
    for own in (trained, others):
        own[-30:] = [(dressed(x, n % 3), label) for n, (x, label) in enumerate(own[-30:])]
    return trained, copies + others


def fitted(photos: Labelled, side: int) -> torch.Tensor:
    return stacked([ImageOps.fit(x, (side, side), Image.Resampling.BILINEAR) for x, _ in photos])


def state_of(model: nn.Module, pictures: torch.Tensor) -> State:
    net = fv.Network(model.eval(), tuple(pictures.shape[1:]), mean=MEAN, std=STD)
    with net.borrow():
        tally = LikenessTally.of(net, has_thumbnails=True)
        return PhotoScan.of(net, pictures, is_synthetic=True).run([tally])[0]["photos"]


def states(architecture: str, folder: Path, count: int, is_whole: bool) -> dict[str, State]:
    """Of a model before and after it has learned labels of which a tenth are wrong."""
    kept = CACHE / f"faults {architecture} {folder.name} {count} {is_whole}.pt"
    if kept.exists():
        return torch.load(kept)
    trained, validation = planted(photos_in(folder, count + OTHERS))
    pictures, true = fitted(trained, SIDES[architecture]), torch.tensor([x for _, x in trained])
    torch.manual_seed(0)
    classes, given = int(true.max()) + 1, true.clone()
    wrong = torch.randperm(len(true))[: len(true) // 10]
    given[wrong] = (true[wrong] + torch.randint(1, classes, wrong.shape)) % classes
    model, late, head = _model(architecture, classes)
    found = {"clean": state_of(model, pictures)}
    inputs = (pictures - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    if is_whole:
        optimizer = torch.optim.AdamW(model.train().parameters(), 5e-4, fused=True)
        for rows in (x for _ in range(8) for x in torch.randperm(len(true)).split(25)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), given[rows]).backward()
            optimizer.step()
    else:
        _train(model.eval(), late, head, inputs, given)
    with torch.no_grad():
        memorized = model.eval()(inputs[wrong]).argmax(1) == given[wrong]
    found["labels"] = {"true": true, "given": given, "memorized": memorized}
    found["trained"] = state_of(model, pictures)
    found["validation"] = state_of(model, fitted(validation, SIDES[architecture]))
    kept.parent.mkdir(parents=True, exist_ok=True)
    torch.save(found, kept)
    return found


def report(found: dict[str, State]) -> None:
    true, given, memorized = found["labels"].values()
    start, count = time.process_time(), EACH * len(KINDS)
    pairs = near_copies(found["validation"], found["trained"])
    middle = time.process_time()
    rows = [x for x, _ in doubtful_labels(blocks_in(found["trained"]), given)]
    print(
        f"seconds: {middle - start:.2f} for copies, {time.process_time() - middle:.2f} for labels"
    )
    missed = Counter(KINDS[x // EACH] for x in range(count) if (x, x) not in pairs)
    print(f"copies: {count - missed.total()} of {count}; missed: {dict(missed)}")
    print(f"  among {OTHERS} other photos: {[x for x in pairs if x[0] >= count]}")
    is_wrong, wrong = (true != given)[rows], len(memorized)
    print(f"wrong labels: {wrong}, memorized: {int(memorized.sum())}, listed: {len(rows)}")
    print(f"  among the first {wrong} listed: {int(is_wrong[:wrong].sum())}")
    print(f"  listed of clean labels: {len(doubtful_labels(blocks_in(found['clean']), true))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", choices=SIDES)
    parser.add_argument("folder", type=Path, help="of photos, with a subfolder for each class")
    parser.add_argument("--whole", action="store_true", help="train all layers, not only the last")
    parser.add_argument("--photos", type=int, default=500, help="how many to train on")
    arguments = parser.parse_args()
    report(states(arguments.architecture, arguments.folder, arguments.photos, arguments.whole))
