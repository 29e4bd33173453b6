"""Check what is assumed of a model's input, before a picture or a photo is passed through it.

A batch norm remembers the mean and variance of what it saw in training, so it knows the scale of
the input. Photos in class folders give a second measure, the accuracy, which needs no norm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from featviz.images.class_names import numbers_of
from featviz.images.photo_set import PhotoSample, PhotoSet
from featviz.images.resampling import resize
from featviz.images.synthetic import trial_pictures
from featviz.network import questions
from featviz.network.inputs import Normalization
from featviz.network.layer import Layer
from featviz.network.layout import at_position
from featviz.network.naming.catalog import Catalog
from featviz.network.outputs import INPUT
from featviz.network.probing.probe import probe_pictures
from featviz.network.reader import Reader
from featviz.records.facts import ASSUMED, LABELS, PHOTOS, SCALE, SHAPE, Fact

Feed = Callable[[Tensor], Tensor]  # from pictures in 0..1 to the model's inputs
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_OTHER_SIZES = (32, 64, 128, 224, 384)
_REORDERINGS = {"permute", "transpose", "movedim", "moveaxis", "view", "reshape", "flatten"}
_MOST_COLOURS = 4
_FILTERS_MEASURED = 16
_FEWEST_PHOTOS = 4  # fewer can differ from the training data by chance
# Distances from a norm's statistics: past the first a better scale is asked about, past the second
# any. For ResNet-18 on 48 flowers, the right scale gives 0.2 and a wrong usual one 0.7 or more.
_DOUBTFUL, _FAR = 0.5, 1.6
_RANGE_MARGIN = 0.02  # augmentation takes values a little past black and white
_FEWEST_MISTAKES, _CHANCE = 8, 0.005


@torch.no_grad()
def check_input(
    reader: Reader,
    catalog: Catalog,
    facts: dict[str, Fact],
    label_numbers: Sequence[int] | None,
    source: PhotoSet | None,
) -> None:
    """Ask about whatever is refuted. What isn't gets its evidence in `facts`."""
    _check_channels_come_first(reader, catalog.names.model)
    assumed = {topic for topic, fact in facts.items() if fact.basis == ASSUMED} - {PHOTOS}
    norm = _FirstNorm.of(reader, catalog.names.model) if SCALE in assumed else None
    photos = source.sample() if source and (norm or (assumed and source.classes)) else None
    doubt = []
    if norm and photos and len(photos.pictures) >= _FEWEST_PHOTOS:
        doubt = norm.misfit(photos, facts)
    if norm and not doubt:
        doubt = norm.impossibility()
    if doubt:
        questions.ask(*doubt, _to_confirm(reader))
        assumed.remove(SCALE)
    if photos is not None:
        _check_accuracy(reader, catalog, facts, label_numbers or (), photos, assumed)


def _check_channels_come_first(reader: Reader, model: str) -> None:
    width, (first, *rest) = reader.probe.first_width, reader.shape
    if width is None:
        is_last = first > _MOST_COLOURS and len(rest) > 1 and rest[-1] in (1, 3)
    else:
        is_colour = width <= _MOST_COLOURS and width in rest
        is_last = width != first and (is_colour or (width == rest[-1] and first > _MOST_COLOURS))
    if is_last and reader.probe.functions & _REORDERINGS:
        questions.ask(
            f"{model} takes {width or rest[-1]} channels, but its shape starts with {first}.",
            "Give the shape with the channels first. If the model takes them last, add this:",
            f"input.shape={_typed([rest[-1], first, *rest[:-1]])} forward=channels_last",
            "For another order, write a function for forward= that moves the axes.",
        )


@dataclass(frozen=True)
class _FirstNorm:
    """What goes into the model's first batch norm, and what that remembers of it."""

    reader: Reader
    model: str
    layer: Layer
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, reader: Reader, model: str) -> _FirstNorm | None:
        """None if there is none, or its statistics weren't learned from data."""
        parts = dict(reader.module.named_modules())
        for layer in reader.probe.layers.values():
            buffers = parts[layer.place[0]]._buffers if layer.layout else {}
            stats = buffers.get("running_mean"), buffers.get("running_var")
            if stats[0] is not None and stats[1] is not None and layer.channels == len(stats[1]):
                break
        else:
            return None
        mean, variance = stats[0].cpu().double(), stats[1].cpu().double()
        if (variance == 1).all() or not (mean + variance).isfinite().all():
            return None
        counter = buffers.get("num_batches_tracked")
        batches = 0 if counter is None else int(counter.cpu())
        # After a few batches, a running average still holds a share of its start, 0 and 1.
        momentum = getattr(parts[layer.place[0]], "momentum", None) or 1
        start = (1 - momentum) ** batches
        if start < 1 and (variance >= start * 0.999).all():
            mean, variance = mean / (1 - start), (variance - start).clamp(min=0) / (1 - start)
        norm = cls(reader, model, replace(layer, place=(*layer.place[:2], INPUT)), mean, variance)
        return norm if batches or norm._follows_the_filters() else None

    def _follows_the_filters(self) -> bool:
        """Without a count of batches: whether the strong filters have the large variances."""
        if len(self.mean) < _FILTERS_MEASURED:
            return False
        pictures = trial_pictures(self.reader.shape)
        both = torch.stack([self._moments(self.reader.normalize, pictures)[1], self.variance])
        return bool(both.sqrt().corrcoef()[0, 1] > 0.8)

    def _read(self, inputs: Tensor) -> Tensor:
        return _one_by_one(self.reader, self.layer, inputs)

    def _moments(self, feed: Feed, pictures: Tensor) -> Tensor:
        """Each channel's mean and variance, `(2, channels)`."""
        sums = []
        for batch in pictures.split(1):
            values = self._read(feed(batch)).float()[..., None].flatten(2)
            sums.append(torch.stack([values.mean(2), values.square().mean(2)]).cpu().double())
        mean, square = torch.cat(sums, 1).mean(1)
        return torch.stack([mean, (square - mean.square()).clamp(min=0)])

    def _distance(self, feed: Feed, pictures: Tensor) -> float:
        """The shift in deviations and the logarithm of the gain, pooled over the channels."""
        mean, variance = self._moments(feed, pictures)
        shift = ((mean - self.mean).square().sum() / self.variance.sum()).sqrt()
        return math.hypot(shift, (variance.sum() / self.variance.sum()).log() / 2)

    def misfit(self, photos: PhotoSample, facts: dict[str, Fact]) -> list[str]:
        """Why the photos, as they are fed, aren't what the model was trained on."""
        reader, name = self.reader, self.layer.name
        own = self._distance(reader.normalize, photos.pictures)
        if own > _DOUBTFUL + 1 / len(photos.pictures):  # a few photos stray further by chance
            others = {
                x: self._distance(feed, photos.pictures) for x, feed in _scales(reader, photos)
            }
            best = min(others, key=others.__getitem__)
            has_better = others[best] < min(own / 2, _DOUBTFUL)
            if has_better or own > _FAR:
                return [
                    f"the photos are far from what {self.model}'s '{name}' saw in training, if "
                    f"{reader.normalize.summary()}.",
                    "Give the normalization that it was trained with"
                    + (f". This one fits: {best}" if has_better else ", as input.mean and .std."),
                ]
        evidence = f"{len(photos.pictures)} photos lie {own:.2f} from the statistics of {name}"
        facts[SCALE] = replace(facts[SCALE], evidence=evidence)
        return []

    def impossibility(self) -> list[str]:
        """Why no pictures at all give these statistics, where the norm's input is linear.

        The means then tell the mean picture, and each variance a least variance of the pixels.
        Values in 0..1 with a mean of m vary by m(1 - m) at most (Bhatia and Davis 2000).
        """
        reader, colours = self.reader, self.reader.shape[0]
        if len(self.mean) < 2 * colours:
            return []
        ends = probe_pictures(reader.shape)
        pictures = torch.cat([ends, ends.mean(0)[None]])
        one, other, between = self._read(reader.normalize(pictures)).cpu()
        tolerance = max(1e-3, 8 * torch.finfo(one.dtype).eps)
        if (one + other - 2 * between).norm() > tolerance * (one - other).norm():
            return []
        flat = torch.eye(colours + 1)[:, 1:].view(-1, colours, *[1] * len(reader.shape[1:]))
        black, *pure = (
            self._moments(reader.normalize, x.expand(reader.shape)[None])[0] for x in flat
        )
        gains, wanted = (torch.stack(pure) - black).T, self.mean - black
        # Only the brightness is judged, since filters often tell the colours apart poorly.
        inverse = torch.linalg.pinv(gains, rtol=1e-3)
        brightness = float((inverse @ wanted).mean())
        noise = (gains @ inverse @ wanted - wanted).norm() / math.sqrt(len(wanted) - colours)
        margin = _RANGE_MARGIN + 3 * float(noise * inverse.mean(0).norm())
        is_blind = gains.sum(1).norm() < 1e-3 * one.std()  # as when it standardizes its input
        most_variance = (brightness + margin) * (1 + margin - brightness)
        if is_blind or self._least_deviation() ** 2 <= most_variance:
            return []
        return [
            f"{self.model}'s layer '{self.layer.name}' was trained on values that no pictures "
            f"give, if {reader.normalize.summary()}.",
            "Copy input.mean and input.std from your training's Normalize. The usual ones are:",
            *(f"  {text}" for text, _ in _scales(reader, None)),
        ]

    def _least_deviation(self) -> float:
        """Of the pixels: a filter's output varies at most by that times its absolute sum."""
        chosen = self.variance.argsort(descending=True)[:_FILTERS_MEASURED]
        pictures = torch.full((len(chosen), *self.reader.shape), 0.5, requires_grad=True)
        with torch.enable_grad():
            centres = at_position(self._read(self.reader.normalize(pictures))).cpu()
            if not centres.requires_grad:
                return 0.0
            (filters,) = torch.autograd.grad(centres.gather(1, chosen[:, None]).sum(), pictures)
        ratios = self.variance[chosen].sqrt() / filters.flatten(1).abs().sum(1)
        return float(ratios.nan_to_num(0, 0, 0).max())


def _check_accuracy(
    reader: Reader,
    catalog: Catalog,
    facts: dict[str, Fact],
    label_numbers: Sequence[int],
    photos: PhotoSample,
    assumed: set[str],
) -> None:
    """Ask if another scale, size or order of the labels gets far more of the photos right."""
    logits = catalog.only_logits()
    if logits is None or logits.spatial or None in photos.folders:
        return
    count, folders = max(logits.channels or 0, 2), [str(name) for name in photos.folders]
    numbers = [str(number) for number in label_numbers]
    named = (numbers, catalog.labels or (), catalog.own_labels or (), photos.classes)
    fitting = (x for x in named if len(x) == count and None not in numbers_of(folders, x))
    classes = next(fitting, None)
    if classes is None or len(folders) < _FEWEST_MISTAKES:
        return

    def predict(feed: Feed, pictures: Tensor) -> Tensor:
        return predictions(reader, logits, feed(pictures))

    truth = torch.tensor(numbers_of(folders, classes))
    predicted = predict(reader.normalize, photos.pictures[::3])  # which for most models is enough
    right = predicted == truth[::3]
    if not right.all():
        predicted = predict(reader.normalize, photos.pictures)
        right = predicted == truth
    tally = f"{int(right.sum())} of {len(right)}"
    lost = f"{catalog.names.model} gets only {tally} of these photos right"
    if classes is numbers and LABELS in assumed and not right.all():
        as_text = predicted == torch.tensor([sorted(numbers).index(name) for name in folders])
        if is_better(as_text, right):
            return questions.ask(
                f"{lost} with its labels in numeric order, but {int(as_text.sum())} in text order.",
                "ImageFolder sorts 10 before 2. Add label_order=text, or else label_order=numbers.",
            )
    wrong, better = (~right).nonzero()[:, 0], {}
    sizes = _sizes(reader, logits) if SHAPE in assumed else ()
    for text, feed in [*(_scales(reader, photos) if SCALE in assumed else ()), *sizes]:
        trial = wrong[:: len(wrong) // _FEWEST_MISTAKES or 1]  # most are dismissed on these alone
        if len(wrong) < _FEWEST_MISTAKES:
            break
        mends = (predict(feed, photos.pictures[trial]) == truth[trial]).float().mean() >= 0.5
        if mends and is_better(other := predict(feed, photos.pictures) == truth, right):
            better[text] = int(other.sum())
    if better:
        best = max(better, key=better.__getitem__)
        shape = f" input.shape={_typed(reader.shape)}" if SHAPE in assumed else ""
        return questions.ask(
            f"{lost}, so it may have been trained with another normalization or shape.",
            f"Give those of its training. This gets {better[best]} right: {best}",
            _to_confirm(reader) + shape,
        )
    for topic in assumed & {SCALE, SHAPE}:
        evidence = f"{tally} labelled photos are classified rightly"
        facts[topic] = replace(facts[topic], evidence=evidence)


def predictions(reader: Reader, logits: Layer, inputs: Tensor) -> Tensor:
    scores = _one_by_one(reader, logits, inputs).flatten(1).cpu()
    return scores.argmax(1) if scores.shape[1] > 1 else (scores[:, 0] > 0).long()


def _one_by_one(reader: Reader, layer: Layer, inputs: Tensor) -> Tensor:
    """The check comes before any batch size is known to fit."""
    return torch.cat([reader.activations(x, [layer])[layer.name] for x in inputs.split(1)])


def is_better(new: Tensor, old: Tensor) -> bool:
    """A sign test on the photos that only one of the two gets right."""
    gained, lost = int((new & ~old).sum()), int((old & ~new).sum())
    by_chance = sum(math.comb(gained + lost, x) for x in range(lost + 1)) / 2 ** (gained + lost)
    return by_chance < _CHANCE


def _scales(reader: Reader, photos: PhotoSample | None) -> Iterator[tuple[str, Feed]]:
    """The usual normalizations other than the model's present one, as they are typed."""
    usual: list[Any] = [([0, 1], *_IMAGENET)] if reader.shape[0] == 3 else []
    usual += [([0, 1], 0.5, 0.5), ([0, 1], 0, 1), ([0, 255], 0, 1)]
    if photos is not None:
        std, mean = torch.std_mean(photos.pictures.transpose(0, 1).flatten(1), 1)
        own = ([round(x, 3) for x in values.tolist()] for values in (mean, std.clamp(min=0.01)))
        usual += [([1, 0], 0, 1), ([0, 1], *own)]
    for ends, means, stds in usual:
        feed = Normalization.of(reader.shape, ends, means, stds)
        if feed.summary() != reader.normalize.summary():
            text = f"input.mean={_typed(means)} input.std={_typed(stds)}"
            yield text if ends == [0, 1] else f"input.range={_typed(ends)} {text}", feed


def _sizes(reader: Reader, logits: Layer) -> Iterator[tuple[str, Feed]]:
    for side in _OTHER_SIZES if len(reader.shape) == 3 else ():
        if reader.space_for([logits], (side, side)) != reader.shape[1:]:
            yield (
                f"input.shape={_typed([reader.shape[0], side, side])}",
                lambda x, side=side: reader.normalize(resize(x, (side, side))),  # type: ignore[misc]
            )


def _to_confirm(reader: Reader) -> str:
    gain, offset = (x.flatten(1).mean(1) for x in (reader.normalize.gain, reader.normalize.offset))
    mean, std = (
        [float(f"{x + 0:.6g}") for x in values.tolist()] for values in (-offset / gain, 1 / gain)
    )
    return f"If the present one is right, say so: input.mean={_typed(mean)} input.std={_typed(std)}"


def _typed(value: object) -> str:
    return str(list(value) if isinstance(value, tuple) else value).replace(" ", "")
