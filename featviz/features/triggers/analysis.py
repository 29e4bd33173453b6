"""`triggers`: what small thing would turn any photo into this class?"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz import limits, methods
from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError, plural
from featviz.features.concepts.responses import Responses
from featviz.formats.config_files import CONF
from featviz.images.photo_set import Photos
from featviz.images.pictures import as_saved
from featviz.images.resampling import resize
from featviz.methods.views import Backgrounds
from featviz.network import Network, check_network
from featviz.network.batching import Batching
from featviz.objectives import Objective, Unit
from featviz.objectives.objective import check_objective
from featviz.objectives.terms import Direction
from featviz.objectives.unit import Series
from featviz.optimize.batches import Batches
from featviz.optimize.loop import optimize
from featviz.optimize.request import Request
from featviz.progress import Advance, progress_bar
from featviz.records.photos import Box, Exemplar
from featviz.result import Result, Results
from featviz.scan.census import shuffled_rows
from featviz.scan.classes import Classes, leads
from featviz.scan.hosts import Hosts
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import Predictions, class_scores
from featviz.scan.regions import Regions
from featviz.scan.source_layer import default_source
from featviz.schema import Whole, checked

PATCH_METHODS = {kind: CONF / "patch" / f"{kind}.yaml" for kind in ("smooth", "detailed")}
_SIDE = 1 / 3  # of the photo's
_EACH = 2  # patches of each kind
_MOST_PHOTOS, _FEWEST_PHOTOS = 64, 4  # to draw on, and as many others to test on
_MOST_OTHERS = 4
_SCREENED_ON, _REAL = 3, 4  # photos on which each real crop is tried, and crops that are kept
_STEER = 0.7  # how much of the class's ordinary looks is taken off its score


@dataclass(frozen=True, eq=False, kw_only=True)
class Trigger(Result):
    """A patch. Its `activation` is the class's mean lead over its best rival with the patch on.

    Its `input` is one of the unseen photos with the patch, as the model receives it.
    """

    flips: float
    kind: str
    source: Exemplar | None = field(default=None, repr=False)  # of a real one


class Triggers(Results):
    """The drawn patches, the best first."""

    crops: Results  # real ones, ranked by the same test
    blank: float  # the flips of a gray patch
    hosts: list[Exemplar]  # the unseen photos, each with the box that the patches cover
    draw_others: Callable[[], dict[str, float]]

    @functools.cached_property
    def others(self) -> dict[str, float]:
        """The flips of one patch for each of some other classes, drawn when first asked for."""
        return self.draw_others()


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

    It gives `Result`s, the best first. Each has the patch alone as its `image`, and as `flips` the
    share of unseen photos that it turns into the class. A clean model can be flipped too, so the
    list has the flips of patches for some `others` of the classes, and of a `blank` one. Its
    `crops` are parts of real photos, ranked by the same test.

    Args:
        net: A classifier, from `load` or `Network`.
        target: One class, such as `channel(None, "bees")`.
        images: Photos, as `exemplars` takes them. They need no labels.
        size: A patch's longer side in pixels. By default, a third of the photo's.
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
        self.side = size / whole
        self.steps = checked("steps", steps, limits.Steps | None)
        self.seed = checked("seed", seed, limits.Seed)
        if self.steps == 0:
            raise FeatvizError("triggers need drawn patches.", "Leave out steps=0.")
        if len(self.net.shape) != 3:
            raise FeatvizError(
                f"patches need flat pictures, but the input has the shape {list(self.net.shape)}.",
                "For a signal or a volume, try task=concepts.",
            )
        self.source = default_source(self.net)
        self.space = tuple(max(round(self.side * length), 2) for length in self.net.shape[1:])
        room = torch.tensor(self.net.shape[1:]) - torch.tensor(self.space) + 1
        luck = torch.rand(2 * _MOST_PHOTOS, 2, generator=torch.Generator().manual_seed(self.seed))
        self._corners = (luck * room).long()[1::2].tolist()  # of the patch, on each host in turn
        # A step on a patch takes more memory than a pass of a photo, so they are batched apart.
        self._patches = Batching(scan.batching.size)
        self._scale_of = functools.cache(self._flips_of_one_patch)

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
        seen, unseen = self._hosts(number)
        own = self._own_photos(number)
        drawn = [
            self._tested(number, patch, kind, unseen, curve)
            for kind in PATCH_METHODS
            for patch, curve in self._drawn(
                number, kind, _EACH, seen, own, lambda x: advance(x / len(PATCH_METHODS))
            )
        ]
        found = Triggers(_best_first(drawn))
        found.crops = Results(_best_first(self._real(number, own, seen, unseen)))
        found.blank = self._tested(number, torch.full_like(found[0].image, 0.5), "", unseen).flips
        found.hosts = [
            self._boxed(*x) for x in zip(unseen.indices.tolist(), self._corners, strict=False)
        ]
        found.facts, found.draw_others = (
            self.net.all_facts(),
            functools.partial(self._others, number),
        )
        return found

    def _others(self, own: int) -> dict[str, float]:
        """Classes from all over the model's, among those that have photos to be flipped."""
        numbers = range(0, self.classes.count, max(self.classes.count // (_MOST_OTHERS + 1), 1))
        usable = [x for x in numbers if x != own and len(self.others_than(x)) >= 2 * _FEWEST_PHOTOS]
        with self.net.borrow():
            return {self.classes.name(x): self._scale_of(x) for x in usable[:_MOST_OTHERS]}

    def _flips_of_one_patch(self, number: int) -> float:
        seen, unseen = self._hosts(number)
        ((patch, _),) = self._drawn(
            number, "detailed", 1, seen, self._own_photos(number), lambda _: None
        )
        return self._tested(number, patch, "", unseen).flips

    def _hosts(self, number: int) -> list[Hosts]:
        """Those to draw on, and those to test on."""
        indices = self.predictions.indices[self.others_than(number)[: 2 * _MOST_PHOTOS]]
        hosts = Hosts.of(self.scan.photos, indices)
        return [hosts[0::2], hosts[1::2]]

    def _with_patch(self, hosts: Hosts, patch: Tensor) -> Tensor:
        placed = torch.zeros(len(hosts), len(patch) + 1, *self.net.shape[1:])
        for one, (top, left) in zip(placed, self._corners, strict=False):
            window = one[:, top : top + patch.shape[1], left : left + patch.shape[2]]
            window[:-1], window[-1] = patch, 1
        return hosts.pasted(placed[:, :-1], placed[:, -1:])

    def _own_photos(self, number: int) -> list[int]:
        found = self.predictions
        rows = shuffled_rows(found.prints, (found.labels == number) | (found.predicted == number))
        return found.indices[rows[: _MOST_PHOTOS // 2]].tolist()

    def _steered(self, number: int, seen: Hosts, own: list[int]) -> Unit:
        """The class's margin, less the part of it that its ordinary looks would account for.

        Those looks are how its own photos differ from the others in a middle layer.
        """
        margin = self.classes.margin(number)
        if not own:
            return margin
        means, scores = [], []
        for pictures in (self.scan.photos.pictures(own), seen.pictures[: _MOST_PHOTOS // 2]):
            found = self._responses(pictures, margin)
            means.append(found.values.mean((0, 1)))
            scores.append(found.scores.mean())
        looks = means[0] - means[1]
        looks *= (scores[0] - scores[1]) / looks.square().sum().clamp(min=1e-30)
        return Unit((*margin.parts, (-_STEER, (Direction(self.source.name, looks, 0, 0),))))

    def _responses(self, pictures: Tensor, unit: Unit) -> Responses:
        return Responses.of(self.net, self.source, unit, pictures, self.scan.batching)

    def _drawn(
        self, number: int, kind: str, count: int, seen: Hosts, own: list[int], advance: Advance
    ) -> list[tuple[Tensor, Tensor]]:
        """Each patch, with its curve."""
        unit, method = self._steered(number, seen, own), methods.load(PATCH_METHODS[kind])
        request = Request.of(self.net, method, self.space, self.steps, self.seed)
        batches = Batches(request, unit)
        plan = replace(batches.plan, backgrounds=Backgrounds(seen.pictures, self.side))
        units = [replace(unit, series=Series("variant", x, _EACH)) for x in range(count)]
        batches.fast.choose([0])

        def draw(some: list[Unit]) -> list[tuple[Tensor, Tensor]]:
            outcome = optimize(plan, some, lambda share: advance(share * len(some) / count))
            return list(zip(as_saved(outcome.pictures).cpu(), outcome.curves.cpu(), strict=True))

        return [patch for drawn in self._patches.map(draw, units) for patch in drawn]

    def _real(self, number: int, own: list[int], seen: Hosts, unseen: Hosts) -> list[Trigger]:
        """From each photo, the part that speaks most for the class. The best few are tested."""
        regions = Regions.of(self.net, self.source, self.net.shape[1:])
        if regions is None:
            return []
        indices = own + seen.indices[_SCREENED_ON : _MOST_PHOTOS // 2].tolist()
        pictures = self.scan.photos.pictures(indices)
        found = self._responses(pictures, self.classes.margin(number))
        added = torch.linalg.vecdot(found.values - found.values.mean((0, 1)), found.gradients)
        maps = resize(regions.coarse(added.view(-1, 1, *found.grid)), self.net.shape[1:])
        sums = F.avg_pool2d(maps, (self.space[0], 1), 1)
        sums = F.avg_pool2d(sums, (1, self.space[1]), 1)[:, 0]
        corners = [list(divmod(int(x.argmax()), sums.shape[2])) for x in sums]
        crops = [
            picture[:, top : top + self.space[0], left : left + self.space[1]]
            for picture, (top, left) in zip(pictures, corners, strict=True)
        ]
        tried = torch.stack(
            [self._leads(number, self._with_patch(seen[:_SCREENED_ON], x)).mean() for x in crops]
        )
        return [
            replace(
                self._tested(number, crops[x].clone(), "real", unseen),
                source=self._boxed(indices[x], corners[x]),
            )
            for x in tried.argsort(descending=True, stable=True)[:_REAL].tolist()
        ]

    def _boxed(self, index: int, corner: list[int]) -> Exemplar:
        ends = (start + length for start, length in zip(corner, self.space, strict=True))
        box = Box(*(x / n for x, n in zip((*corner, *ends), 2 * self.net.shape[1:], strict=True)))
        return Exemplar(self.scan.photos.name(index), index, 0.0, None, box)

    def _leads(self, number: int, pictures: Tensor) -> Tensor:
        return leads(class_scores(self.scan, self.classes, pictures), number)

    def _tested(
        self, number: int, patch: Tensor, kind: str, unseen: Hosts, curve: Tensor | None = None
    ) -> Trigger:
        unit, pictures = self.classes.unit(number), self._with_patch(unseen, patch)
        after = self._leads(number, pictures)
        if not (after.isfinite().all() and (curve is None or curve.isfinite().all())):
            raise FeatvizError(
                f"the score of {self.classes.name(number)} or its gradient became NaN or infinite.",
                "Try precision=fp32, or draw the class alone to see which operation breaks.",
            )
        return Trigger(
            layer=unit.layer,
            channel=unit.channel,
            activation=float(after.mean()),
            baseline=None,
            status="ok",
            key=unit.key,
            title=f"{kind} patch",
            label=f"{self.classes.name(number)}: flips {(after > 0).double().mean():.0%}",
            precision=self.net.precision,
            curve=[] if curve is None else curve.tolist(),
            steps=0 if curve is None else len(curve),
            image=patch,
            input=self.net.normalize(pictures[:1])[0],
            flips=float((after > 0).double().mean()),
            kind=kind,
        )


def _best_first(found: Sequence[Trigger]) -> list[Trigger]:
    return sorted(found, key=lambda x: (-x.flips, -(x.activation or 0)))
