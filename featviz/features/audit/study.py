"""One classifier on its photos: the evaluation, each class's concepts, and their trials."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, log, plural
from featviz.features.audit.division import Division
from featviz.features.audit.evaluation import Evaluation
from featviz.features.audit.trials import Background, Cutter, Trial
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.splitting import (
    FittedPhotos,
    Split,
    Unsplittable,
    most_fitted,
    split_sample,
)
from featviz.features.concepts.targets import Target
from featviz.objectives.mixture import Mixture
from featviz.objectives.terms import as_rows
from featviz.progress import progress_bar
from featviz.scan.census import Census
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import Batch, PhotoScan
from featviz.scan.predictions import ClassTally, Predictions
from featviz.scan.reducers import State
from featviz.scan.regions import Regions
from featviz.schema import checked

MOST_CLASSES = 12  # that are split into concepts, unless they are named
_DECODED_BYTES = 64 << 20
_FINDING, _FEWEST = 2 / 3, 8  # of a class's photos, and the photos that it takes


@dataclass(frozen=True)
class Memory:
    """Where a study keeps its steps, so that it can resume. By default it keeps none."""

    made_once: Callable[[str, Callable[[], State]], State] = lambda name, make: make()
    checkpoint: Callable[[str], Path | None] = lambda name: None
    name_of: Callable[[str, str, Mixture], str] = lambda step, label, x: digest(x, length=10)


@dataclass(frozen=True, eq=False)
class NamedTrial:
    """A concept's trial, with the mixture in which its suspect is the unit `column`."""

    trial: Trial
    name: str
    mixture: Mixture
    column: int
    presence: Tensor  # on each photo of the class, in the order of its split
    elsewhere: Tensor  # on the other classes' photos


@dataclass(frozen=True, eq=False)
class StudiedClass:
    number: int
    explanation: Explanation
    tried: list[NamedTrial]
    evaluated: Tensor  # (photos, concepts): the strongest code on each photo of the evaluation


class Study:
    """Its network must be borrowed. It checks what it can at once, and `run` does the work."""

    def __init__(
        self,
        scan: PhotoScan,
        validation: PhotoScan | None,
        source: str | None,
        count: int,
        named: Sequence[int] | None,
        *,
        with_trials: bool,
    ) -> None:
        assert validation is None or validation.photos.first_set is scan.photos
        self.scan, self.validation = scan, validation
        self.named, self.with_trials = named, with_trials
        self.net, self.classes = scan.net, Classes.of_classifier(scan.net)
        self.count = checked("count", count, limits.ConceptCount)
        self.notes: list[str] = []  # on what was left out, and why
        self.studied: list[StudiedClass] = []
        for one in filter(None, (scan, validation)):
            self.classes.check_folders(one.photos)
            one.photos.room = _DECODED_BYTES
        self.source = None
        try:
            self.source = Target.of(self.net, self.classes.unit(0), source).source
        except FeatvizError:
            if source or with_trials:
                raise
            self.notes.append("No layer of this model can be split into concepts.")
        regions = self.source and Regions.of(self.net, self.source, self.net.shape[1:])
        self.regions = regions if regions and regions.is_flat else None
        if with_trials and self.source and not self.regions:
            raise FeatvizError(
                f"the positions of '{self.source.name}' don't lie on a flat picture, so its "
                "concepts can't be cut out and pasted.",
                "Name another layer with source=, or use task=evaluate, which pastes nothing.",
            )

    def run(self, memory: Memory) -> None:
        self.memory, scan = memory, self.scan
        census = scan.run([Census(())])[0]["photos"]
        self.classes.check_labels(scan.photos, census["classes"])
        labels = self.classes.labels_of(scan.photos, census["classes"])
        self.indices = census["indices"]
        most = max(most_fitted(self.source), self.count) if self.source else 0
        self.division = Division.of(
            census["prints"], labels, most, 1 if self.validation else _FINDING
        )
        numbers, found = self._chosen(), {}
        with progress_bar(len(numbers), "classes") as advance:
            for number in numbers:
                find = functools.partial(self._found_in, number)
                try:
                    found[number] = _unpacked(memory.made_once(f"class {number}", find))
                except Unsplittable as error:
                    self.notes.append(str(error))
                advance(1)
        mixtures = {f"{n}": split.mixture for n, (split, _) in found.items()}
        mixtures |= {
            f"{n}.{x.number}": x.detector
            for n, (_, trials) in found.items()
            for x in trials
            if x.detector
        }
        own = evaluated = self._scanned(scan, mixtures, "photos")
        if self.validation:
            evaluated = self._scanned(self.validation, mixtures, "validation")
        tested = self.validation or scan
        self.classes.check_labels(tested.photos, evaluated["classes"])
        self.evaluation = Evaluation(
            tested, self.classes, Predictions.from_tally(tested, self.classes, evaluated)
        )
        self.unseen = self.evaluation.labelled & self.division.unseen(evaluated["prints"])
        shared = int(torch.isin(evaluated["prints"], own["prints"]).sum())
        if self.validation and shared:
            self.notes.append(
                f"{plural(shared, 'validation photo')} are also among the others, pixel for pixel."
            )
        if self.validation and scan.photos.left_out:
            self.notes.append(f"Concepts were found without {scan.photos.left_out}.")
        self.studied = [self._studied(n, *pair, own, evaluated) for n, pair in found.items()]
        for note in self.notes:
            log.info(note)

    @functools.cached_property
    def hosts(self) -> Background:
        assert self.source is not None
        rows = self.division.hosts()
        parts = self.source.name, self.indices[rows], self.division.labels[rows]
        return Background.of(self.scan, self.classes, *parts)

    def _chosen(self) -> list[int]:
        """The classes to split."""
        if self.source is None:
            return []
        division, names = self.division, self.classes.names_in(self.scan.photos)
        sizes = division.labels[division.finding].bincount(minlength=self.classes.count)
        present = division.labels[division.labels >= 0].unique().tolist()
        wanted = list(dict.fromkeys(self.named or present))
        numbers = [x for x in wanted if sizes[x] >= _FEWEST]
        fewest = _FEWEST if self.validation else round(_FEWEST / _FINDING)
        if few := [names[x] for x in wanted if sizes[x] < _FEWEST]:
            listed = ", ".join(few[:4]) + (f" and {len(few) - 4:,} more" if few[4:] else "")
            self.notes.append(
                f"It takes {fewest} photos of a class to find its concepts, "
                f"so there are none for {listed}."
            )
        if self.with_trials and not (numbers and (sizes > 0).sum() > 1):
            raise FeatvizError(
                f"an audit needs {fewest} different photos of a class, "
                "and photos of another class to paste its concepts on.",
                "Give more photos, and better 100 of each class. task=evaluate takes any number.",
            )
        if len(numbers) > MOST_CLASSES and not self.named:
            found = Predictions.of(self.scan, self.classes, self.memory.checkpoint("classes"))
            weakest = Evaluation(self.scan, self.classes, found).weakest_first()
            self.notes.append(
                f"Of {len(numbers):,} classes, the {MOST_CLASSES} that are missed and confused "
                "most were split into concepts. Name others with channel=."
            )
            numbers = [x for x in weakest if sizes[x] >= _FEWEST][:MOST_CLASSES]
        return numbers

    def _target(self, number: int) -> Target:
        unit = replace(
            self.classes.unit(number), label=self.classes.names_in(self.scan.photos)[number]
        )
        return Target.of(self.net, unit, self.source.name if self.source else None)

    def _found_in(self, number: int) -> State:
        target, indices = self._target(number), self.indices[self.division.rows_of(number)]
        sample = FittedPhotos.of(self.scan, target, indices.tolist())
        split = split_sample(self.scan, target, sample, min(self.count, len(indices)))
        packed = split.tensors()
        if self.with_trials:
            trials = Cutter(self.scan, self.classes, target, sample, split, self.hosts)
            for place, trial in enumerate(trials):
                packed |= {f"{place}/{name}": x for name, x in trial.tensors().items()}
        return packed

    def _scanned(self, scan: PhotoScan, mixtures: dict[str, Mixture], step: str) -> State:
        tally = _Presence(
            (), self.classes, self.source.name if self.source and mixtures else None, mixtures
        )
        return scan.run([tally], self.memory.checkpoint(f"{step}-{digest(mixtures)}"))[0]["photos"]

    def _studied(
        self, number: int, split: Split, trials: list[Trial], own: State, evaluated: State
    ) -> StudiedClass:
        rows, target = (self.division.labels == number).nonzero()[:, 0], self._target(number)
        presence, peaks = (own[f"{number} {part}"][rows] for part in ("presence", "peaks"))
        whole = replace(split, indices=own["indices"][rows], presence=presence, peaks=peaks)
        label = f"in {target.name}"
        others = (self.division.labels >= 0) & (self.division.labels != number)
        name, tried = self.memory.name_of(f"{number}", label, split.mixture), []
        for trial in trials:
            step, own_name, mixture, column = f"{number}", name, split.mixture, trial.number
            if trial.detector:
                step, mixture, column = f"{number}.{trial.number}", trial.detector, 0
                own_name = self.memory.name_of(step, label, mixture)
            codes = own[f"{step} presence"][:, column]
            tried.append(NamedTrial(trial, own_name, mixture, column, codes[rows], codes[others]))
        explanation = Explanation(self.scan, target, whole, name, label)
        return StudiedClass(number, explanation, tried, evaluated[f"{number} presence"])


def _unpacked(packed: State) -> tuple[Split, list[Trial]]:
    places = sorted({int(name.partition("/")[0]) for name in packed if "/" in name})
    each = (
        {k.partition("/")[2]: x for k, x in packed.items() if k.startswith(f"{n}/")} for n in places
    )
    return Split.from_tensors(packed), [Trial.from_tensors(x) for x in each]


@dataclass(frozen=True)
class _Presence(ClassTally):
    """It adds each concept's strongest code on each photo, and the position that has it."""

    source: str | None
    mixtures: dict[str, Mixture]

    @property
    def layers(self) -> list[str]:
        return [*super().layers, *filter(None, [self.source])]

    def read(self, batch: Batch) -> State:
        found = super().read(batch)
        if self.source:
            values = as_rows(batch.activations[self.source]).float().contiguous()
            for name, mixture in self.mixtures.items():
                presence, peaks = mixture.to(values.device).codes(values).max(1)
                found |= {f"{name} presence": presence.cpu(), f"{name} peaks": peaks.cpu()}
        return found
