"""The steps of an evaluation or an audit, in their order, and all that they leave."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from featviz.digest import digest
from featviz.errors import FeatvizError, log, some_of
from featviz.features.audit.candidates import Candidate
from featviz.features.audit.data_faults import DataFaults
from featviz.features.audit.division import Division
from featviz.features.audit.evaluation import Evaluation
from featviz.features.audit.files import headers, measured_files
from featviz.features.audit.finding import Finder, Found
from featviz.features.audit.flags import finalists, judged
from featviz.features.audit.scope import Memory, Scope
from featviz.features.audit.tallies import FIGURE, FiguresTally, PresenceTally
from featviz.features.audit.trials import Court, Trial
from featviz.features.concepts.explanation import Explanation
from featviz.features.concepts.splitting import Unsplittable, most_fitted
from featviz.progress import progress_bar
from featviz.scan.census import Census
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import Predictions
from featviz.scan.reducers import State

MOST_SHOWN = 12  # classes whose concepts a page shows
_FINDING, _FEWEST = 2 / 3, 8  # of a class's photos, and the photos that it takes


@dataclass(frozen=True, eq=False)
class StudiedClass:
    number: int
    explanation: Explanation
    evaluated: Tensor | None  # (photos, concepts): the strongest code on each evaluated photo


@dataclass(frozen=True, eq=False)
class Study:
    scope: Scope
    finder: Finder
    evaluation: Evaluation
    unseen: Tensor  # for each evaluated photo, whether it has a label and has found nothing
    studied: list[StudiedClass]
    candidates: list[Candidate]  # all that were tried
    trials: list[Trial]  # of the strongest of those, the most suspicious first
    faults: DataFaults
    notes: list[str]  # on what was left out, and why


def study(scope: Scope, memory: Memory) -> Study:
    """The network must be borrowed."""
    finder, notes = _finder(scope), list[str]()
    found = _searched(finder, _chosen(finder, memory, notes), memory, notes)
    candidates = [x for own in found.values() for x in own.candidates]
    tested = finalists(candidates, len(found))

    mixtures = {number: own.split.mixture for number, own in found.items()}
    linked = mixtures if len(mixtures) <= MOST_SHOWN else {}
    read = {x.name: x for x in candidates if len(x.mark) or (x.is_part and x in tested)}
    photos, scan = scope.scan.photos, scope.validation or scope.scan
    tally = PresenceTally((), scope.classes, scope, photos, mixtures, linked, read)
    if scope.validation:
        own = _scanned(scope.scan, replace(tally, others={}), memory, "photos")
        tally = replace(tally, photos=scan.photos, own={}, candidates={})
        evaluated = _scanned(scan, tally, memory, "validation")
        if photos.left_out:
            notes.append(f"Concepts were found without {photos.left_out}.")
    else:
        own = evaluated = _scanned(scan, tally, memory, "photos")
    scope.classes.check_labels(scan.photos, evaluated["classes"])
    predictions = Predictions.from_tally(scan, scope.classes, evaluated)
    evaluation = Evaluation(scan, scope.classes, predictions)
    unseen = evaluation.labelled & finder.division.unseen(evaluated["prints"])

    court = Court(finder, evaluation, unseen, own, memory)
    with progress_bar(len(tested), "suspects") as advance:
        trials = judged([court.tried(x, advance) for x in tested], candidates)
    studied = [
        StudiedClass(x, _explained(finder, x, found[x], own, memory), evaluated.get(f"class {x}"))
        for x in found
    ]
    faults = DataFaults.of(court, list(found), candidates, evaluated)
    for note in notes:
        log.info(note)
    return Study(scope, finder, evaluation, unseen, studied, candidates, trials, faults, notes)


def _finder(scope: Scope) -> Finder:
    photos = scope.scan.photos
    census = scope.scan.run([FiguresTally(()) if scope.is_audit else Census(())])[0]["photos"]
    scope.classes.check_labels(photos, census["classes"])
    labels = scope.classes.labels_of(photos, census["classes"])
    most = max(most_fitted(scope.source), scope.count) if scope.source else 0
    # An audit always holds photos back, since it cuts suspects out of those to test them.
    share = 1 if scope.validation and not scope.is_audit else _FINDING
    figures = {k.removeprefix(FIGURE): x for k, x in census.items() if k.startswith(FIGURE)}
    if scope.is_audit:
        figures |= measured_files(headers(photos, census["indices"].tolist()))
    division = Division.of(census["indices"], census["prints"], labels, most, share)
    return Finder(scope, division, figures)


def _chosen(finder: Finder, memory: Memory, notes: list[str]) -> list[int]:
    """The classes to search. An audit takes all that have enough photos."""
    scope, division = finder.scope, finder.division
    if scope.source is None:
        notes.append("No layer of this model can be split into concepts.")
        return []
    sizes = division.labels[division.finding].bincount(minlength=scope.classes.count).tolist()
    present = division.labels[division.labels >= 0].unique().tolist()
    wanted = list(dict.fromkeys(scope.named or present))
    numbers = [x for x in wanted if sizes[x] >= _FEWEST]
    fewest = _FEWEST if scope.validation and not scope.is_audit else round(_FEWEST / _FINDING)
    if scope.is_audit and not (numbers and division.classes > 1):
        raise FeatvizError(
            f"an audit needs {fewest} different photos of a class, "
            "and photos of another class to paste its concepts on.",
            "Give more photos, and better 100 of each class. task=evaluate takes any number.",
        )
    if few := [scope.names[x] for x in wanted if sizes[x] < _FEWEST]:
        notes.append(
            f"It takes {fewest} photos to search a class, which leaves out {some_of(few, 4)}."
        )
    if len(numbers) > MOST_SHOWN and not (scope.named or scope.is_audit):
        found = Predictions.of(scope.scan, scope.classes, memory.checkpoint("classes"))
        weakest = Evaluation(scope.scan, scope.classes, found).weakest_first()
        notes.append(
            f"Of {len(numbers):,} classes, the {MOST_SHOWN} that are missed and confused "
            "most were split into concepts. Name others with channel=."
        )
        return [x for x in weakest if sizes[x] >= _FEWEST][:MOST_SHOWN]
    return numbers


def _searched(
    finder: Finder, numbers: Sequence[int], memory: Memory, notes: list[str]
) -> dict[int, Found]:
    found = {}
    with progress_bar(len(numbers), "classes") as advance:
        for number in numbers:
            try:
                search = functools.partial(finder.search, number)
                found[number] = Found.from_tensors(memory.made_once(f"class {number}", search))
            except Unsplittable as error:
                notes.append(str(error))
            advance(1)
    return found


def _scanned(scan: PhotoScan, tally: PresenceTally, memory: Memory, step: str) -> State:
    tallies = [tally, *DataFaults.tallies(tally.scope)]
    checkpoint = memory.checkpoint(f"{step}-{digest(tally.own, tally.others, [*tally.candidates])}")
    return {k: x for states in scan.run(tallies, checkpoint) for k, x in states["photos"].items()}


def _explained(
    finder: Finder, number: int, found: Found, own: State, memory: Memory
) -> Explanation:
    """A class's concepts, as read on all of its photos."""
    scope, split, rows = finder.scope, found.split, finder.division.labels == number
    presence, peaks = (own[x][rows, : len(split.mixture.vectors)] for x in ("presence", "peaks"))
    whole = replace(split, indices=own["indices"][rows], presence=presence, peaks=peaks)
    label = f"in {scope.names[number]}"
    name = memory.name_of(f"{number}", label, split.mixture)
    return Explanation(scope.scan, scope.target(number), whole, name, label)
