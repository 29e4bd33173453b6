"""Which of a model's classes each labelled photo belongs to, and by how much the model agrees."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError, plural
from featviz.images.class_names import NameIndex, mismatch
from featviz.images.photo_set import PhotoSet
from featviz.network import Layer, Network
from featviz.objectives import Unit
from featviz.objectives.scorer import Activations, means_on
from featviz.objectives.terms import Channel, Direction, channel_means

_TINY = 1e-15


class Classes:
    """A model's classes. A single logit stands for two, and rises for the second."""

    def __init__(self, net: Network, logits: Layer) -> None:
        self.net, self.logits = net, logits
        self.is_binary, self.count = logits.channels == 1, max(logits.channels or 0, 2)
        named = net.catalog.labels_of(logits)
        self.labels = named and list(net.class_names) if self.is_binary else named
        self._matchings: dict[PhotoSet, _Matching] = {}

    @classmethod
    def of(cls, net: Network) -> Classes | None:
        logits = net.catalog.only_logits()
        return cls(net, net.catalog.layer(logits.name)) if logits else None

    @classmethod
    def of_classifier(cls, net: Network) -> Classes:
        """The classes of a model that gives each photo exactly one. Any other is refused."""
        found = cls(net, net.catalog.logits())
        kind, scores = None, found.logits
        if found._squashing("sigmoid") and not found.is_binary:
            kind = "a sigmoid for each class, so a photo may have several classes or none"
        elif found._deciding.spatial or net.probe.selects:
            kind = "scores for many places or objects in a photo, as a segmenter or a detector does"
        if kind:
            raise FeatvizError(
                f"this needs one class for each photo, but {net.name} gives {kind}.",
                f"Its units can still be explained: task=concepts layer={scores.name} channel=0",
            )
        return found

    def _squashing(self, function: str) -> Layer | None:
        """The model's output, if that function makes it from the class scores."""
        outputs = (x for x in self.net.probe.layers.values() if not x.place[0] and x.layout)
        alike = (x for x in outputs if x.channels == self.logits.channels)
        return next((x for x in alike if x.mark and (x.mark.squashed or "?")[0] == function), None)

    @functools.cached_property
    def _deciding(self) -> Layer:
        """The logits, unless they are pooled or scaled on their way to the model's own softmax."""
        final = self._squashing("sigmoid" if self.is_binary else "softmax")
        put_in = final and final.mark and final.mark.squashed and final.mark.squashed[1].values
        return (
            final
            if final and self.logits.mark and self.logits.mark.values != put_in
            else self.logits
        )

    @property
    def layers(self) -> list[str]:
        """What `scores` must be given."""
        return [self._deciding.name]

    def scores(self, activations: Activations) -> Tensor:
        """`(photos, classes)` on the CPU. Their softmax is the model's probabilities."""
        scores = channel_means(activations[self._deciding.name]).cpu().double()
        if self._deciding.mark and self._deciding.mark.squashed and (scores >= 0).all():
            scores = scores.logit(_TINY) if self.is_binary else scores.clamp(min=_TINY).log()
        return F.pad(scores, (1, 0)) if self.is_binary else scores

    def name(self, number: int) -> str:
        return self.labels[number] if self.labels else f"class {number}"

    def unit(self, number: int) -> Unit:
        label = self.labels[number] if self.labels else None
        if self.is_binary:
            return Unit(((1.0 if number else -1.0, (Channel(self.logits.name, 0),)),), label=label)
        return Unit.of(Channel(self.logits.name, number), label)

    def number(self, unit: Unit) -> int | None:
        """The class that this unit is the score of, if any."""
        (weight, (term, *others)), *more = unit.parts
        if others or more or type(term) is not Channel:
            return None
        own, logits = self.net.catalog.layer(term.layer), self.logits
        is_same = own.mark and logits.mark and own.mark.source == logits.mark.source
        if not (is_same and own.channels == logits.channels):
            return None
        return int(weight > 0) if self.is_binary else term.index if weight > 0 else None

    def ranked(self, picture: Tensor) -> list[int]:
        """The classes in the order of their scores on one picture in 0..1, the likeliest first."""
        scores = means_on(self.net, picture, self.logits.name).cpu()
        scores = torch.cat([-scores, scores]) if self.is_binary else scores
        return scores.argsort(descending=True, stable=True).tolist()

    def margin(self, number: int, rival: int | None = None) -> Unit:
        """A class's score less a rival's, or else less the mean of all the others'.

        Adding the same to all scores changes no decision, so only such differences mean anything.
        """
        if self.is_binary:
            return self.unit(number)
        weights = torch.zeros(self.count)
        if rival is None:
            weights -= 1 / (self.count - 1)
        else:
            weights[rival] = -1
        weights[number] = 1
        return Unit.of(Direction(self.logits.name, weights, 0, number))

    def labels_of(self, photos: PhotoSet, own: Tensor) -> Tensor:
        """The model's number for each of the photos' `own` numbers of a class, or -1."""
        matched = map(self.matching(photos), own.tolist())
        return torch.tensor([-1 if number is None else number for number in matched])

    def check_folders(self, photos: PhotoSet) -> None:
        """Check the labels of files before any photo is read."""
        if photos.files is not None and photos.first_set.files is not None:
            self.check_labels(photos, torch.tensor([*photos.classes.values()], dtype=torch.long))

    def check_labels(self, photos: PhotoSet, own: Tensor) -> None:
        """Refuse photos without any labels, or with one that is no class of the model."""
        unlabelled, own = int((own < 0).sum()), own[own >= 0].unique()
        if len(own):
            unmatched = own[self.labels_of(photos, own) < 0].tolist()
            strangers = [photos.class_name(x) for x in unmatched]
        else:  # a lone subfolder counts as a class only if the model has one of its name
            strangers = sorted({x.label for x in photos.files or () if x.label})
        if not (len(own) or strangers):
            raise FeatvizError(
                "this needs photos with labels, and these have none.",
                "Give a folder with a subfolder for each class, or a CSV file of names and labels.",
                "In Python, a dataset's items are pairs of a photo and the number of its class.",
            )
        if strangers and self.labels:
            raise mismatch(strangers, self.labels)
        if strangers and (first := photos.first_set) is not photos and first.classes:
            raise mismatch(strangers, sorted(first.classes))
        if strangers:
            raise FeatvizError(
                f"'{self.logits.name}' scores {self.count:,} classes that have no names, so it is "
                f"not known which of them the photos' '{strangers[0]}' is.",
                "Name all of the model's classes, in its own order, with labels=.",
                "If it gives features or a measurement, and no classes, try task=concepts.",
            )
        if unlabelled:
            self.net.say(f"left out {plural(unlabelled, 'photo')} without a label.", warning=True)

    def names_in(self, photos: PhotoSet) -> list[str]:
        """Classes that have no names of their own take those of the photos' folders."""
        photos = _naming(photos)
        matched = self.matching(photos)
        named = {} if self.labels else {matched(x): name for name, x in photos.classes.items()}
        return [named.get(number) or self.name(number) for number in range(self.count)]

    def matching(self, photos: PhotoSet) -> Callable[[int], int | None]:
        """From the photos' own number of a class to the model's, or None if it has no such class.

        Where the model's classes have no names, folders count in sorted order, as in ImageFolder.
        Those of a command's first set do, and any other set's are matched to them by name.
        """
        known = self._matchings.get(photos)
        if known is None or known.sizes != _sizes(photos):  # a dataset's turn up as it is read
            known = self._matchings[photos] = _Matching(self, photos)
        return known.number

    @functools.cached_property
    def by_name(self) -> NameIndex:
        return NameIndex(self.labels or ())


class _Matching:
    """One set's classes against a model's. What concerns all of them is worked out only once."""

    def __init__(self, classes: Classes, photos: PhotoSet) -> None:
        self.classes, self.photos, self.sizes = classes, photos, _sizes(photos)
        self.folders = (photos if classes.labels else _naming(photos)).classes
        self.number = functools.cache(self._number)

    def _number(self, own: int) -> int | None:
        classes = self.classes
        if own < 0 or not self.photos.classes:
            return own if 0 <= own < classes.count else None
        name = self.photos.class_name(own)
        if (found := classes.by_name.number(name)) is not None:
            return found
        if name.isdecimal() and self._are_numerals:
            return self._by_numeral.get(int(name))
        is_in_order = not classes.labels and len(self.folders) == classes.count
        return self._in_order.number(name) if is_in_order else None

    @functools.cached_property
    def _are_numerals(self) -> bool:
        return all(x.isdecimal() for x in self.folders)

    @functools.cached_property
    def _in_order(self) -> NameIndex:
        return NameIndex(sorted(self.folders))

    @functools.cached_property
    def _by_numeral(self) -> dict[int, int]:
        numerals = self.classes.net.label_numbers or range(self.classes.count)
        if not self.classes.labels and list(self.folders) != list(map(str, numerals)):
            raise FeatvizError(
                "the photos' classes are numbers, which may be the model's own or only names.",
                "Give the model's classes in its own order, with labels=.",
            )
        return {numeral: number for number, numeral in enumerate(numerals)}


def _sizes(photos: PhotoSet) -> tuple[int, int]:
    return len(photos.classes), len(_naming(photos).classes)


def _naming(photos: PhotoSet) -> PhotoSet:
    """The set whose classes stand for the model's. Bare numbers leave that to the set itself."""
    return photos.first_set if photos.first_set.classes else photos


def leads(scores: Tensor, numbers: Tensor | int) -> Tensor:
    """By how much each photo's score of its class beats that of its best rival."""
    column = torch.as_tensor(numbers).expand(len(scores))[:, None]
    return scores.gather(1, column)[:, 0] - scores.scatter(1, column, -torch.inf).amax(1)
