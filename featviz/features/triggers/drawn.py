"""Draw patches that work wherever they are pasted, as a sticker does."""

from __future__ import annotations

from dataclasses import dataclass, replace

from featviz import methods
from featviz.features.concepts.responses import Responses
from featviz.features.triggers.results import Trigger
from featviz.features.triggers.trial import Trial
from featviz.formats.config_files import CONF
from featviz.images.pictures import as_saved
from featviz.methods.views import Backgrounds
from featviz.network import Layer
from featviz.network.batching import Batching
from featviz.objectives import Unit
from featviz.objectives.terms import Direction
from featviz.objectives.unit import Series
from featviz.optimize.batches import Batches
from featviz.optimize.loop import optimize
from featviz.optimize.request import Request
from featviz.progress import Advance

PATCH_METHODS = {kind: CONF / "patch" / f"{kind}.yaml" for kind in ("smooth", "detailed")}
EACH = 2  # patches of each kind
_STEER = 0.7  # how much of the class's ordinary looks is taken off its score
_STEERED_BY = 32  # photos of other classes


@dataclass(frozen=True)
class Drawing:
    source: Layer  # a middle one
    side: float  # of a patch, as a share of the photo's
    steps: int | None
    seed: int
    batching: Batching  # of patches, since a step on one takes more memory than a photo's pass

    def patches(self, trial: Trial, kind: str, count: int, advance: Advance) -> list[Trigger]:
        """The first is the same whatever the count."""
        unit, method = self._steered(trial), methods.load(PATCH_METHODS[kind])
        request = Request.of(trial.scan.net, method, trial.space, self.steps, self.seed)
        batches = Batches(request, unit)
        plan = replace(batches.plan, backgrounds=Backgrounds(trial.seen.pictures, self.side))
        units = [replace(unit, series=Series("variant", x, EACH)) for x in range(count)]
        batches.fast.choose([0])

        def draw(some: list[Unit]) -> list[Trigger]:
            outcome = optimize(plan, some, lambda share: advance(share * len(some) / count))
            drawn = zip(as_saved(outcome.pictures).cpu(), outcome.curves.cpu(), strict=True)
            return [trial.tested(patch, kind, curve) for patch, curve in drawn]

        return [patch for drawn in self.batching.map(draw, units) for patch in drawn]

    def _steered(self, trial: Trial) -> Unit:
        """The class's margin, less the part of it that its ordinary looks would account for.

        Those looks are how its own photos differ from the others in a middle layer.
        """
        scan, margin = trial.scan, trial.classes.margin(trial.number)
        if not trial.own:
            return margin
        means, scores = [], []
        for pictures in (scan.photos.pictures(trial.own), trial.seen.pictures[:_STEERED_BY]):
            found = Responses.of(scan.net, self.source, margin, pictures, scan.batching)
            means.append(found.values.mean((0, 1)))
            scores.append(found.scores.mean())
        looks = means[0] - means[1]
        looks *= (scores[0] - scores[1]) / looks.square().sum().clamp(min=1e-30)
        return Unit((*margin.parts, (-_STEER, (Direction(self.source.name, looks, 0, 0),))))
