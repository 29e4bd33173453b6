"""The question that is put to every suspect: given to unseen photos, does it turn the answer?"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from featviz.features.audit.candidates import DONORS, Candidate, donors_of, masks_of
from featviz.features.audit.differences import Cut
from featviz.features.audit.evaluation import Evaluation
from featviz.features.audit.finding import Finder
from featviz.features.audit.properties import Property
from featviz.features.audit.record import Fix, Signs
from featviz.features.audit.scope import Memory
from featviz.features.audit.seen import Seen
from featviz.network import Network
from featviz.objectives.concepts import ConceptCode
from featviz.objectives.removal import without
from featviz.progress import Advance
from featviz.scan.census import shuffled_rows
from featviz.scan.hosts import Hosts
from featviz.scan.predictions import class_scores
from featviz.scan.reducers import State

_TELLS_APART = 1 / 3  # of a class's photos, beyond twice the share of the others
_HOSTS, _KEPT = 96, 16  # photos that are given a suspect, and those of them that are kept


@dataclass(frozen=True, eq=False)
class Presence:
    """How much of a thing each photo has, in the rows of the division."""

    values: Tensor
    least: float  # from which a photo has it
    own: float  # the share of its class's photos that have it
    elsewhere: float  # and of the other classes'
    separation: float

    @classmethod
    def of(cls, values: Tensor, labels: Tensor, target: int) -> Presence:
        own, others = values[labels == target], values[(labels >= 0) & (labels != target)]
        cut = Cut.of(own, others)
        own_share, elsewhere = (float((x >= cut.least).double().mean()) for x in (own, others))
        return cls(values, cut.least, own_share, elsewhere, cut.separation)

    @property
    def clarity(self) -> float:
        """From 1 on, it plainly tells its class from the others."""
        return (self.own - 2 * self.elsewhere) / _TELLS_APART

    def rows(self) -> Tensor:
        """Of the photos that have it, of any class, the surest first."""
        order = self.values.argsort(descending=True, stable=True)
        return order[self.values[order] >= self.least]


@dataclass(frozen=True, eq=False)
class Trial:
    """A candidate, taken from photos that were held back, and given to others that were too."""

    court: Court
    candidate: Candidate
    term: ConceptCode  # its unit
    presence: Presence
    donors: Hosts
    maps: Tensor | None  # of a part: where it lies in each donor
    rows: Tensor  # of its hosts, in the evaluation
    answers: Tensor  # the model's, for those with it
    examples: Seen | None  # the first hosts, with it
    flags: list[str] = field(default_factory=list)
    concepts: list[int] = field(default_factory=list)  # those of its class that it stands for

    @property
    def plain_answers(self) -> Tensor:
        return self.court.evaluation.found.predicted[self.rows]

    @cached_property
    def turns(self) -> tuple[int, int]:
        """How many hosts it turns into its class, and how many it turns away from that."""
        before, after = (x == self.candidate.target for x in (self.plain_answers, self.answers))
        return int((after & ~before).sum()), int((before & ~after).sum())

    @cached_property
    def signs(self) -> Signs:
        one, presence = self.candidate, self.presence
        others = int((self.plain_answers != one.target).sum())
        return Signs(
            is_look=not one.is_part,
            effect=one.effect,
            flips=self.turns[0] / max(others, 1),
            own=presence.own,
            elsewhere=presence.elsewhere,
            area=1 if self.maps is None else float(masks_of(self.maps).mean()),
            turned=self.turns[0],
            hosts=others,
        )

    @cached_property
    def fix(self) -> Fix:
        """What removing it gains on its hosts, and costs on all the evaluated photos."""
        court, net = self.court, self.court.finder.scope.scan.net
        evaluation, labels = court.evaluation, court.evaluation.found.labels
        with net.borrow():
            edited = without(net, [self.term], net.shape[1:])
            after = evaluation.by(edited)
            pictures = court.with_it(self.candidate, self.rows, self.donors, self.maps)
            answers = court.answers_to(pictures, edited)
        target = self.candidate.target
        return Fix(
            tested=evaluation.count,
            before=int(evaluation.hits.sum()),
            after=int(after.hits.sum()),
            own=int(evaluation.sizes[target]),
            own_before=int(evaluation.hits[target]),
            own_after=int(after.hits[target]),
            hosts=len(self.rows),
            unpasted=int((self.plain_answers == labels[self.rows]).sum()),
            pasted_before=int((self.answers == labels[self.rows]).sum()),
            pasted_after=int((answers == labels[self.rows]).sum()),
        )


@dataclass(frozen=True, eq=False)
class Court:
    """Where candidates are tried. `read` has what the scan has found in each of the `images`."""

    finder: Finder
    evaluation: Evaluation
    unseen: Tensor  # which of the evaluated photos may be hosts
    read: State
    memory: Memory

    def presence(self, target: int, what: Candidate | Property) -> Presence:
        if isinstance(what, Property):
            values = what.sign * self.finder.figures[what.figure]
        elif what.row and what.name not in self.read:
            return self.presence(target, what.row)
        else:
            values = self.read[what.name]
        return Presence.of(values, self.finder.division.labels, target)

    def tried(self, one: Candidate, advance: Advance) -> Trial:
        scope, found = self.finder.scope, self.evaluation.found
        presence = self.presence(one.target, one)
        donors = self._donors(one.target, presence)
        maps = one.maps(scope, Seen.of(scope, donors)) if one.is_part else None
        rows = shuffled_rows(found.prints, self.unseen & (found.labels != one.target))[:_HOSTS]
        pictures, examples = self.with_it(one, rows, donors, maps), None
        answers = self.answers_to(pictures[_KEPT:])
        if len(rows):
            examples = Seen.of(scope, Hosts(found.indices[rows[:_KEPT]], pictures[:_KEPT].clone()))
            answers = torch.cat([examples.scores.argmax(1), answers])
        name = self.memory.name_of(one.name, f"in {scope.names[one.target]}", one.mixture)
        term = ConceptCode(scope.layer.name, name, 0, one.mixture)
        advance(1)
        return Trial(self, one, term, presence, donors, maps, rows, answers, examples)

    def with_it(self, one: Candidate, rows: Tensor, donors: Hosts, maps: Tensor | None) -> Tensor:
        """The evaluated photos of these rows, each with the candidate."""
        hosts = Hosts.of(self.evaluation.scan.photos, self.evaluation.found.indices[rows])
        if not len(hosts):
            return hosts.pictures
        if one.row:
            usual = self.finder.others_than(one.target).photos
            return one.row.given(
                hosts.pictures, donors_of(self.finder.scope, donors, usual, one.mark)
            )
        assert maps is not None
        return hosts.pasted(donors.pictures, masks_of(maps))

    def answers_to(self, pictures: Tensor, edited: Network | None = None) -> Tensor:
        if not len(pictures):
            return torch.zeros(0, dtype=torch.long)
        scope = self.finder.scope
        return class_scores(scope.scan, scope.classes, pictures, edited).argmax(1)

    def _donors(self, target: int, presence: Presence) -> Hosts:
        """Photos of the class that were held back and have the thing, or else come nearest."""
        division = self.finder.division
        is_held_back = (division.labels == target) & division.unseen(division.prints)
        least = min(presence.least, float(presence.values[is_held_back].max()))
        rows = shuffled_rows(division.prints, is_held_back & (presence.values >= least))
        return Hosts.of(self.finder.scope.scan.photos, division.indices[rows[:DONORS]])
