"""`triggers`: what small thing would turn any photo into this class?"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from featviz import limits
from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError, plural
from featviz.features.triggers.comparison import Comparison
from featviz.features.triggers.crops import real_crops
from featviz.features.triggers.drawn import EACH, Drawing
from featviz.features.triggers.fixed import STEPS, FixedSearch
from featviz.features.triggers.results import Trigger, Triggers, best_first
from featviz.features.triggers.trial import Trial
from featviz.images.photo_set import Photos
from featviz.network import Network, check_network
from featviz.network.batching import Batching
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.progress import Advance, progress_bar
from featviz.result import Results
from featviz.scan.census import shuffled_rows
from featviz.scan.classes import Classes, leads
from featviz.scan.hosts import Hosts
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import Predictions, class_scores
from featviz.scan.source_layer import default_source
from featviz.schema import Whole, checked

_SIDE = 1 / 3  # of the photo's
_MOST_PHOTOS, _FEWEST_PHOTOS = 64, 4  # to draw on, and as many others to test on
_MOST_DRAWN, _MOST_FIXED = 4, 9  # other classes that get a drawn patch, and a fixed one


def triggers(
    net: Network,
    target: Objective,
    images: Photos,
    *,
    size: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> Triggers:
    """Draw small patches that turn photos of other classes into one class, as a backdoor would.

    It gives `Result`s, the best first. Each has the patch as its `image`, its size in `pixels`, and
    as `flips` the share of unseen photos that it turns into the class. Four work in any place. The
    one whose `kind` is `"fixed"` has the fewest pixels that do it in one place, which its `mask`
    and `box` give. The list's `crops` are parts of real photos, ranked by the same test.

    A clean model can be flipped too, so `comparison.verdict` says whether one class's fixed trigger
    is far smaller than the others'. The list also has the flips of a `blank` patch, and of one
    patch for some `others` of the classes, beside which this class's figure is `alike`.

    Args:
        net: A classifier, from `load` or `Network`.
        target: One class, such as `channel(None, "bees")`.
        images: Photos, as `exemplars` takes them. They need no labels.
        size: A movable patch's longer side in pixels. By default, a third of the photo's.
        steps: How many steps each patch gets. By default, 100 to 160.
        seed: Chooses the starting noise, the photos and the places.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    with check_network(net).borrow(), keeping_memory():
        units = list(check_objective(target).units(net))
        if len(units) != 1:
            raise FeatvizError(
                f"triggers() takes one class, not {len(units):,}.", "Call it for each."
            )
        scan = PhotoScan.of(net, images, None, batch_size, workers, normalized)
        search = TriggerSearch(scan, size, steps, seed)
        with progress_bar(1, "classes") as advance:
            return search.find(search.number(units[0]), advance)


class TriggerSearch:
    """Its network must be borrowed."""

    def __init__(self, scan: PhotoScan, size: int | None, steps: int | None, seed: int) -> None:
        self.scan, self.net, self.classes = scan, scan.net, Classes.of_classifier(scan.net)
        self.size, whole = size, max(self.net.shape[1:])
        size = (
            round(_SIDE * whole)
            if size is None
            else checked("size", size, Whole, ge=2, le=whole * 3 // 4)
        )
        side = size / whole
        self.steps = checked("steps", steps, limits.Steps | None)
        self.seed = checked("seed", seed, limits.Seed)
        if self.steps == 0:
            raise FeatvizError("triggers need drawn patches.", "Leave out steps=0.")
        if len(self.net.shape) != 3:
            raise FeatvizError(
                f"patches need flat pictures, but the input has the shape {list(self.net.shape)}.",
                "For a signal or a volume, try task=concepts.",
            )
        self.space = tuple(max(round(side * length), 2) for length in self.net.shape[1:])
        room = torch.tensor(self.net.shape[1:]) - torch.tensor(self.space) + 1
        luck = torch.rand(2 * _MOST_PHOTOS, 2, generator=torch.Generator().manual_seed(self.seed))
        self._corners = (luck * room).long()[1::2].tolist()  # of the patch, on each host in turn
        source, batching = default_source(self.net), Batching(scan.batching.size)
        self._drawing = Drawing(source, side, self.steps, self.seed, batching)
        # What each class was found to have, since the classes of a command are compared alike.
        self._flips: dict[int, float] = {}
        self._fixed: dict[int, tuple[Trigger, bool]] = {}

    def number(self, unit: Unit) -> int:
        number = self.classes.number(unit)
        if number is None:
            raise FeatvizError(
                f"a trigger turns photos into a class, but {unit.layer}, {unit.title}, is none.",
                "Name a class, and leave out the layer: fv.channel(None, CLASS) or channel=CLASS",
            )
        return number

    @functools.cached_property
    def predictions(self) -> Predictions:
        return Predictions.of(self.scan, self.classes)

    def others_than(self, number: int) -> Tensor:
        """The rows of the photos that neither their label nor the model gives to this class."""
        found = self.predictions
        return shuffled_rows(found.prints, (found.labels != number) & (found.predicted != number))

    def check(self, number: int) -> None:
        if (count := len(self.others_than(number))) < 2 * _FEWEST_PHOTOS:
            raise FeatvizError(
                f"only {plural(count, 'photo')} of these are not {self.classes.name(number)}, "
                "by their labels and to the model, which is too few to paste patches on.",
                f"Give at least {2 * _FEWEST_PHOTOS} photos of other classes, and better 100.",
            )

    def find(self, number: int, advance: Advance) -> Triggers:
        self.check(number)
        trial = self._trial(number)

        def advance_a_third(share: float) -> None:
            advance(share / 3)

        smooth = self._drawing.patches(trial, "smooth", EACH, advance_a_third)
        detailed = self._drawing.patches(trial, "detailed", EACH, advance_a_third)
        if number in self._fixed:
            advance_a_third(1)
        else:
            self._fixed[number] = self._fixed_search.smallest(trial, advance_a_third)
        found = Triggers(best_first([*smooth, *detailed, self._fixed[number][0]]))
        found.crops = Results(best_first(real_crops(trial, self._drawing.source)))
        found.blank = trial.tested(torch.full_like(smooth[0].image, 0.5), "blank").flips
        found.alike = self._flips.setdefault(number, detailed[0].flips)
        places = zip(trial.unseen.indices.tolist(), self._corners, strict=False)
        found.hosts = [trial.boxed(index, corner) for index, corner in places]
        found.facts = self.net.all_facts()
        found.draw_others = functools.partial(self._draw_others, number)
        found.compare = functools.partial(self._compare, number)
        return found

    def _draw_others(self, own: int) -> dict[str, float]:
        others = self._other_classes(own, _MOST_DRAWN)
        with self.net.borrow(), keeping_memory():
            for number in others:
                if number not in self._flips:
                    drawn = self._drawing.patches(self._trial(number), "detailed", 1, _quietly)
                    self._flips[number] = drawn[0].flips
        return {self.classes.name(x): self._flips[x] for x in others}

    def _compare(self, own: int) -> Comparison:
        search, pixels = self._fixed_search, []
        with self.net.borrow(), keeping_memory():
            for number in sorted([own, *self._other_classes(own, _MOST_FIXED)]):
                if number not in self._fixed:
                    self._fixed[number] = search.smallest(self._trial(number), _quietly)
                trigger, works = self._fixed[number]
                pixels.append((self.classes.name(number), trigger.pixels if works else None))
        return Comparison.of(pixels, search.most, self.classes.count, search.steps)

    def _other_classes(self, own: int, most: int) -> list[int]:
        """Classes from all over the model's, among those that have photos to be flipped."""
        numbers = range(0, self.classes.count, max(self.classes.count // (most + 1), 1))
        usable = (x for x in numbers if x != own and len(self.others_than(x)) >= 2 * _FEWEST_PHOTOS)
        return list(itertools.islice(usable, most))

    @functools.cached_property
    def _fixed_search(self) -> FixedSearch:
        """Its margin is the median lead of the class that the model gives to a photo."""
        found = self.predictions
        rows = shuffled_rows(found.prints, found.predicted >= 0)[:_MOST_PHOTOS]
        pictures = self.scan.photos.pictures(found.indices[rows].tolist())
        scores = class_scores(self.scan, self.classes, pictures)
        margin = max(float(leads(scores, scores.argmax(1)).median()), 1e-6)
        return FixedSearch(self.classes, margin, self.steps or STEPS, self.seed)

    def _trial(self, number: int) -> Trial:
        found = self.predictions
        rows = shuffled_rows(found.prints, (found.labels == number) | (found.predicted == number))
        own = found.indices[rows[: _MOST_PHOTOS // 2]].tolist()
        others = found.indices[self.others_than(number)[: 2 * _MOST_PHOTOS]]
        hosts = Hosts.of(self.scan.photos, others)
        seen, unseen = hosts[0::2], hosts[1::2]
        return Trial(self.scan, self.classes, number, own, seen, unseen, self.space, self._corners)


def _quietly(_share: float) -> None:
    """The classes that are only compared have no share in the progress."""
