"""`task=render`: a picture of each unit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from featviz.features.render.record import PictureRecord
from featviz.features.render.results import record_of
from featviz.objectives import Unit
from featviz.optimize.batches import draw
from featviz.optimize.plan import make_plan
from featviz.optimize.request import Group, Request
from featviz.optimize.verdict import score_pictures
from featviz.progress import Advance
from featviz.runner.task import Output, UnitTask
from featviz.store import results


class RenderTask(UnitTask[Group]):
    kind, verb = PictureRecord, "drew"
    note_on_dead = (
        "a dead unit did not rise in the steps it had; the gallery says what was tried, "
        "and more steps= may wake it"
    )

    def __init__(self, request: Request, units: Iterable[Unit]) -> None:
        self.net, self.request, self.units = request.net, request, units

    def settings(self) -> dict[str, object]:
        return self.request.settings() | {"name": self.request.method.name}

    def about(self) -> dict[str, object]:
        return self.request.about()

    def items(self) -> Iterator[Group]:
        """Without the repeats in a selection such as `0-7,4`."""
        groups = self.request.groups(self.units)
        for _, of_layer in itertools.groupby(groups, lambda group: group[0].layer):
            seen: set[str] = set()
            for group in of_layer:
                if group[0].key not in seen:
                    seen.add(group[0].key)
                    yield group

    def targets(self, item: Group) -> Group:
        return item

    def is_current(self, record: PictureRecord) -> bool:
        return ".gif" in record.files or not self.request.animate

    def check(self, items: Sequence[Group]) -> None:
        for group in items:
            make_plan(self.request, group[0])

    def compute(self, items: Iterator[Group], advance: Advance) -> Iterator[Output]:
        items, again = itertools.tee(items)
        drawn = draw(self.request, items, advance)
        for result, unit in zip(drawn, itertools.chain.from_iterable(again), strict=True):
            files = functools.partial(results.files_of, result)
            yield Output(unit, record_of(result), files)

    def score_again(self, item: Group, record: PictureRecord) -> float:
        units = [unit for unit in item if unit.key == record.key]
        picture = results.read_picture(self.run, record)[None]
        return score_pictures(make_plan(self.request, units[0]), units, picture)[0]
