"""The search through each class: its concepts and, in an audit, what of it may be a shortcut."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from featviz.features.audit.candidates import Candidate, Search
from featviz.features.audit.differences import Cut, cuts_of, mark_in, matches
from featviz.features.audit.division import Division
from featviz.features.audit.properties import MARK
from featviz.features.audit.scope import Scope
from featviz.features.audit.seen import Seen
from featviz.features.concepts.splitting import FittedPhotos, Split, split_sample
from featviz.scan.hosts import Hosts
from featviz.scan.reducers import State


@dataclass(frozen=True, eq=False)
class Found:
    """In one class."""

    split: Split
    candidates: list[Candidate]

    def tensors(self) -> State:
        each = enumerate(x.tensors() for x in self.candidates)
        return self.split.tensors() | {f"{n}/{k}": x for n, own in each for k, x in own.items()}

    @classmethod
    def from_tensors(cls, tensors: State) -> Found:
        each: dict[int, State] = {}
        for name, tensor in tensors.items():
            place, slash, own = name.partition("/")
            if slash:
                each.setdefault(int(place), {})[own] = tensor
        candidates = [Candidate.from_tensors(each[x]) for x in sorted(each)]
        return cls(Split.from_tensors(tensors), candidates)


@dataclass(frozen=True, eq=False)
class Finder:
    """`figures` has the plain ones of each photo, in the rows of the `division`."""

    scope: Scope
    division: Division
    figures: Mapping[str, Tensor]

    @cached_property
    def background(self) -> Seen:
        """Photos of all classes."""
        indices = self.division.indices[self.division.background]
        return Seen.of(self.scope, Hosts.of(self.scope.scan.photos, indices))

    def others_than(self, number: int) -> Seen:
        is_other = self.division.labels[self.division.background] != number
        return self.background[is_other & self.background.finite]

    def cuts(self, number: int) -> dict[int, Cut]:
        """The properties that set a class apart, as far as the plain figures show."""
        sides = self.division.rows_of(number), self.division.rows_of_others(number)
        own, others = ({name: x[rows] for name, x in self.figures.items()} for rows in sides)
        return dict(cuts_of(own, others, self.division.classes))

    def search(self, number: int) -> State:
        """What is `Found` in a class, as tensors that can be stored."""
        scope, division = self.scope, self.division
        indices, target = division.indices[division.rows_of(number)].tolist(), scope.target(number)
        fitted = FittedPhotos.of(scope.scan, target, indices)
        split = split_sample(scope.scan, target, fitted, min(scope.count, len(indices)))
        if not scope.is_audit or not len((others := self.others_than(number)).photos):
            return Found(split, []).tensors()
        mark = mark_in(fitted.pictures, division.classes)
        own, elsewhere = (matches(x, mark) for x in (fitted.pictures, others.photos.pictures))
        cuts = self.cuts(number) | dict(cuts_of({MARK: own}, {MARK: elsewhere}, division.classes))
        rows = division.rows_at(fitted.indices)
        figures = {name: x[rows] for name, x in self.figures.items()} | {MARK: own}
        search = Search(scope, number, fitted, others)
        return Found(
            split, [*search.properties(cuts, figures, mark), *search.parts(split)]
        ).tensors()
