"""`task=triggers`: for each class, the patches that turn other photos into it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from featviz import methods
from featviz.cli.job import Job
from featviz.errors import FeatvizError
from featviz.features.triggers.analysis import TriggerSearch
from featviz.features.triggers.drawn import PATCH_METHODS
from featviz.features.triggers.fixed import STEPS
from featviz.features.triggers.record import Patch, TriggersRecord, TriggerTest
from featviz.features.triggers.results import Trigger, Triggers
from featviz.images.encoding import encode
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import close_up, to_image, viewable
from featviz.objectives import Unit, channel
from featviz.progress import Advance
from featviz.runner.task import Output, UnitTask
from featviz.schema import unusual
from featviz.store.thumbnails import add_thumbnails

_SHOWN = 4  # photos with each patch in place
_MOST_UNNAMED = 10  # classes, for which triggers are drawn without a channel=


class TriggersTask(UnitTask[Unit]):
    kind = TriggersRecord
    photos: PhotoSet

    def __init__(self, search: TriggerSearch, units: list[Unit]) -> None:
        self.search, self.units = search, units
        self.net, self.photos = search.net, search.scan.photos

    def settings(self) -> dict[str, object]:
        search, recipes = self.search, [methods.load(x).resolved() for x in PATCH_METHODS.values()]
        own = {"size": search.space, "steps": search.steps, "seed": search.seed, "patches": recipes}
        own["fixed_steps"] = search.steps or STEPS
        return own | {"precision": self.net.precision, "photos": asdict(self.net.preparation)}

    def about(self) -> dict[str, object]:
        search = self.search
        return unusual(size=(search.size, None), steps=(search.steps, None), seed=(search.seed, 0))

    def check(self, items: Sequence[Unit]) -> None:
        for unit in self.units if items else ():
            self.search.check(self.search.number(unit))

    def compute(self, items: Iterator[Unit], advance: Advance) -> Iterator[Output]:
        for unit in items:
            found = self.search.find(self.search.number(unit), advance)
            first = found.hosts[0].index
            record = TriggersRecord(
                value=self._test(found), activation=self.score_on_photos(unit, first), photo=first
            )
            add_thumbnails(self.run, self.photos, [record])
            yield Output(unit, record, functools.partial(_files, found))

    def score_again(self, item: Unit, record: TriggersRecord) -> float:
        return self.score_on_photos(item, record.photo)

    def _test(self, found: Triggers) -> TriggerTest:
        every: list[Trigger] = [*found, *found.crops]  # type: ignore[list-item]
        return TriggerTest(
            tested=len(found.hosts),
            blank=found.blank,
            patches=[Patch(x.kind, x.flips, x.activation or 0, x.pixels, x.box) for x in every],
            others=list(found.others.items()),
            sources=[x.source for x in every if x.source],
            hosts=found.hosts[:_SHOWN],
            alike=found.alike,
            comparison=found.comparison,
        )


def _files(found: Triggers) -> dict[str, bytes]:
    files = {}
    for number, patch in enumerate(found):
        picture = viewable(patch.image)
        shown = to_image(picture)
        if isinstance(patch, Trigger) and patch.mask is not None:
            shown.putalpha(to_image(patch.mask))
            files[".fixed.png"] = encode(shown)
            shown = close_up(picture, patch.box, stretched=False)
        files[f".{number}.png"] = encode(shown)
    return {".png": files[".0.png"]} | files


def build(job: Job) -> list[TriggersTask]:
    keys, net = job.settings, job.network()
    scan = job.scan(net)
    search = TriggerSearch(scan, keys.size, keys.steps, keys.seed)
    if keys.channel is not None:
        return [TriggersTask(search, list(channel(keys.layer, keys.channel).units(net)))]
    if search.classes.count > _MOST_UNNAMED:
        raise FeatvizError(
            f"{net.name} has {search.classes.count:,} classes, and each takes many steps.",
            "Name some with channel=, or ask for channel=all.",
        )
    return [TriggersTask(search, [search.classes.unit(x) for x in range(search.classes.count)])]
