"""`task=render` and `survey`: a picture of each unit."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from featviz import limits, methods
from featviz.digest import digest
from featviz.network import Network
from featviz.objectives import Objective
from featviz.optimize.batches import draw
from featviz.optimize.plan import make_plan
from featviz.optimize.request import Group, Request, StartingPhotos
from featviz.optimize.verdict import score_pictures
from featviz.progress import Advance
from featviz.runner.destination import Destination, Shard
from featviz.runner.running import Summary, run_task
from featviz.runner.task import Output, Task, unusual
from featviz.store import Record, Run, results


def survey(
    net: Network,
    objective: Objective,
    out: str | os.PathLike[str] = "outputs",
    method: methods.MethodSource = "pyramid",
    size: limits.Size | None = None,
    steps: int | None = None,
    seed: int = 0,
    *,
    shard: int = 0,
    shards: int = 1,
    redo: bool = False,
    images: StartingPhotos | None = None,
    batch_size: int | str = "auto",
    animate: bool = False,
    **settings: object,
) -> Summary:
    """Like `render`, but into a gallery on disk. To resume, call it again.

    It returns the run's `folder`, and how many units were `drawn` and `skipped`, and are `ok`,
    `dead` and `failed`.

    Args:
        net: The model, from `load` or `Network`.
        objective: What to draw, such as `channel("all", "all")`.
        out: The gallery's folder.
        method: How to draw it: a method's name, a YAML file, or a mapping of settings.
        size: The picture's side in pixels, or `(height, width)`. By default, the model's input.
        steps: How many steps to take in all. By default, as many as the method says.
        seed: Chooses the starting noise and the random warps.
        shard: Which of the `shards` this call draws, counted from 0.
        shards: How many calls, in any processes, deal the units out among themselves.
        redo: Draw finished units again.
        images: A file, a folder or a tensor in 0..1, for the methods that work from a photo.
        batch_size: How many pictures to optimize at once, or `"auto"`.
        animate: Also save each optimization as a GIF.
        settings: Any of the method's settings, such as `tv=0.1`.
    """
    destination = Destination(Path(out).expanduser(), Shard(shard, shards), redo)
    loaded = methods.load(method, **settings)
    request = Request.of(net, loaded, size, steps, seed, images, batch_size, animate)
    return run_task(RenderTask(request, objective), destination)[0]


class RenderTask(Task[Group]):
    name = "render"
    net: Network

    def __init__(self, request: Request, objective: Objective) -> None:
        self.net, self.request, self.objective = request.net, request, objective

    @property
    def method(self) -> str:
        return self.request.method.name

    def settings(self) -> dict[str, object]:
        request = self.request
        return request.method.resolved() | {
            "recipe_version": methods.RECIPE_VERSION,
            "size": request.space,
            "steps": request.steps,
            "seed": request.seed,
            "precision": self.net.precision,
            "photos": dataclasses.asdict(self.net.preparation) if request.photos else None,
            "real_images": None if request.real_images is None else digest(request.real_images),
        }

    def about(self) -> dict[str, object]:
        request, method = self.request, self.request.method
        usual = methods.load(method.name) if method.name in methods.names() else method
        size = request.space, usual.choose_recipe("deep").usual_space(self.net.shape[1:])
        own = unusual(steps=(request.steps, None), seed=(request.seed, 0), size=size)
        return method.differences(usual) | own | unusual(precision=(self.net.precision, "auto"))

    def items(self) -> Iterator[Group]:
        """Without the repeats in a selection such as `0-7,4`."""
        groups = self.request.groups(self.objective)
        for _, of_layer in itertools.groupby(groups, lambda group: group[0].layer):
            seen: set[str] = set()
            for group in of_layer:
                if group[0].key not in seen:
                    seen.add(group[0].key)
                    yield group

    def targets(self, item: Group) -> Group:
        return item

    def is_complete(self, run: Run, record: Record) -> bool:
        return ".gif" in record.files or not self.request.animate

    def check(self, items: Sequence[Group]) -> None:
        for group in items:
            make_plan(self.request, group[0])

    def shared_files(self) -> Mapping[str, bytes]:
        return results.normalization_file(self.net.normalize)

    def compute(self, run: Run, items: Iterator[Group], advance: Advance) -> Iterator[Output]:
        items, again = itertools.tee(items)
        drawn = draw(self.request, items, advance)
        for result, unit in zip(drawn, itertools.chain.from_iterable(again), strict=True):
            yield Output(
                unit, results.record_of(result), functools.partial(results.files_of, result)
            )

    def score_again(self, run: Run, item: Group, record: Record) -> float:
        units = [unit for unit in item if unit.key == record.key]
        picture = results.read_picture(run, record)[None]
        return score_pictures(make_plan(self.request, units[0]), units, picture)[0]
