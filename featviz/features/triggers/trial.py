"""The photos of one class's search, and the one test that every kind of patch takes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from featviz.errors import FeatvizError
from featviz.features.triggers.results import Trigger
from featviz.records.photos import Box, Exemplar
from featviz.scan.classes import Classes, leads
from featviz.scan.hosts import Hosts
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import class_scores


@dataclass(frozen=True, eq=False)
class Trial:
    scan: PhotoScan
    classes: Classes
    number: int  # of the class
    own: list[int]  # the indices of some of its photos
    seen: Hosts  # photos of other classes, to draw on
    unseen: Hosts  # and to test on
    space: tuple[int, ...]  # of a movable patch
    corners: list[list[int]]  # of such a patch, on each host in turn

    def with_patch(self, hosts: Hosts, patch: Tensor) -> Tensor:
        placed = torch.zeros(len(hosts), len(patch) + 1, *self.scan.net.shape[1:])
        for one, (top, left) in zip(placed, self.corners, strict=False):
            window = one[:, top : top + patch.shape[1], left : left + patch.shape[2]]
            window[:-1], window[-1] = patch, 1
        return hosts.pasted(placed[:, :-1], placed[:, -1:])

    def boxed(self, index: int, corner: list[int]) -> Exemplar:
        ends = [start + length for start, length in zip(corner, self.space, strict=True)]
        return Exemplar(self.scan.photos.name(index), index, 0.0, None, self._box(corner + ends))

    def _box(self, edges: list[int]) -> Box:
        return Box(*(x / n for x, n in zip(edges, 2 * self.scan.net.shape[1:], strict=True)))

    def leads(self, pictures: Tensor) -> Tensor:
        return leads(class_scores(self.scan, self.classes, pictures), self.number)

    def check_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise FeatvizError(
                f"the score of {self.classes.name(self.number)} or its gradient became NaN or "
                "infinite.",
                "Try precision=fp32, or draw the class alone to see which operation breaks.",
            )

    def tested(
        self, patch: Tensor, kind: str, curve: Tensor | None = None, mask: Tensor | None = None
    ) -> Trigger:
        """With a mask, the patch is as large as a photo, and stays in its place."""
        net, unit = self.scan.net, self.classes.unit(self.number)
        if mask is None:
            pictures, pixels, box = self.with_patch(self.unseen, patch), patch[0].numel(), None
        else:
            pictures, places = self.unseen.pasted(patch[None], mask[None]), mask[0].nonzero()
            edges = torch.cat([places.amin(0), places.amax(0) + 1])
            pixels, box = len(places), self._box(edges.tolist())
        after = self.leads(pictures)
        curve = torch.zeros(0) if curve is None else curve
        self.check_finite(torch.cat([after, curve]))
        flips = float((after > 0).double().mean())
        return Trigger(
            layer=unit.layer,
            channel=unit.channel,
            activation=float(after.mean()),
            baseline=None,
            status="ok",
            key=unit.key,
            title=f"{kind} patch",
            label=f"{self.classes.name(self.number)}: flips {flips:.0%}",
            precision=net.precision,
            curve=curve.tolist(),
            steps=len(curve),
            image=patch,
            input=net.normalize(pictures[:1])[0],
            box=box,
            mask=mask,
            flips=flips,
            kind=kind,
            pixels=pixels,
        )
