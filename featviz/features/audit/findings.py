"""A finished study as the figures, pictures and tables of its page."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from featviz.features.audit.album import Album
from featviz.features.audit.error_links import error_links
from featviz.features.audit.evaluation import Evaluation, Prediction
from featviz.features.audit.record import (
    ClassConcept,
    ClassConcepts,
    Confusion,
    Findings,
    Mistake,
)
from featviz.features.audit.shown import shown_faults, shown_suspect
from featviz.features.audit.study import MOST_SHOWN, StudiedClass, Study
from featviz.features.concepts.explanation import least_code
from featviz.features.concepts.maps import with_evidence
from featviz.features.concepts.responses import Responses, gradients_on_the_way
from featviz.images.pictures import to_image, viewable
from featviz.records.facts import DEPTH
from featviz.records.photos import Exemplar
from featviz.scan.predictions import class_scores

_MISTAKES = 16  # that are explained
_LIKELIEST, _BEHIND = 3, 3  # classes and concepts that each shows
_LEAST_PART = 0.05  # of the wrong class's lead, from which a concept counts as behind it
_TRACE = 0.5  # of the code from which a photo of its own class has a concept
_GRADIENTS = 3  # on the way to the neutral response, for each mistake
_IN_A_CELL, _IN_ALL_CELLS, _OTHER_CELLS = 12, 200, 20
_FEWEST_SUSPECTS = 3
_LARGE = 192  # pixels


class FindingsMaker:
    """It fills its `album` as it goes. Its network must be borrowed."""

    def __init__(self, evaluation: Evaluation, study: Study | None) -> None:
        self.evaluation, self.study, self.album = evaluation, study, Album()

    def made(self, command: Callable[[str], str | None] = lambda text: None) -> Findings:
        """`command` gives the one that removes a unit."""
        evaluation, study, names = self.evaluation, self.study, self.evaluation.names
        weakest, is_audit = evaluation.weakest_first(), bool(study and study.scope.is_audit)
        matrix = list(range(len(names))) if len(names) <= MOST_SHOWN else weakest[:MOST_SHOWN]
        trials = study.trials if study else []
        shown = trials[: max(sum(bool(x.flags) for x in trials), _FEWEST_SUSPECTS)]
        studied = _shown_classes(study, [*(x.candidate.target for x in shown), *weakest])
        photos = evaluation.scan.photos
        scales = [x.facts[DEPTH] for x in (photos, photos.first_set) if DEPTH in x.facts]
        rows = (
            (x.name, names[x.label], names[x.predicted], f"{x.confidence:.6f}")
            for x in evaluation.predictions
        )
        self.album.table(".csv", ("photo", "label", "predicted", "confidence"), rows)
        recalls = [(x, int(evaluation.hits[x]), int(evaluation.sizes[x])) for x in weakest]
        return Findings(
            count=evaluation.count,
            accuracy=evaluation.accuracy,
            interval=evaluation.interval,
            photos=photos.title,
            found_in=study.scope.scan.photos.title if study and study.scope.validation else None,
            names=names,
            recalls=sorted(recalls, key=lambda row: row[1] / row[2]),
            matrix=matrix,
            cells=self._cells(matrix),
            mistakes=[self._mistake(x, studied) for x in evaluation.mistakes[:_MISTAKES]],
            source=study.scope.layer.name if study and study.scope.source else None,
            classes=[self._concepts(x) for x in studied],
            links=error_links(study) if study else [],
            notes=list(study.notes) if study else [],
            left_out=evaluation.left_out,
            scale=scales[0].value if scales else None,
            tried=len(study.candidates) if study and is_audit else None,
            searched=len(study.studied) if study else None,
            faults=shown_faults(study, self.album) if study and is_audit else None,
            suspects=[shown_suspect(x, n, command, self.album) for n, x in enumerate(shown, 1)],
        )

    def _cells(self, matrix: list[int]) -> list[Confusion]:
        evaluation, found = self.evaluation, self.evaluation.found
        largest = sorted(evaluation.cells, key=lambda pair: -evaluation.cells[pair])
        inside = [pair for pair in largest if set(pair) <= set(matrix)]
        outside = [pair for pair in largest if pair[0] != pair[1] and not set(pair) <= set(matrix)]
        pairs, cells = inside + outside[:_OTHER_CELLS], []
        most = max(min(_IN_ALL_CELLS // max(len(pairs), 1), _IN_A_CELL), 3)
        for label, predicted in pairs:
            rows = evaluation.most_confident(
                (found.labels == label) & (found.predicted == predicted)
            )
            photos = self.album.crops(
                evaluation.scan.photos, [*map(_exemplar, evaluation.listed(rows[:most]))]
            )
            cells.append(Confusion(label, predicted, len(rows), photos))
        return cells

    def _mistake(self, wrong: Prediction, studied: Sequence[StudiedClass]) -> Mistake:
        scan, classes, study = self.evaluation.scan, self.evaluation.classes, self.study
        picture = scan.photos.pictures([wrong.index])
        scores, image = class_scores(scan, classes, picture)[0], to_image(viewable(picture[0]))
        likeliest = scores.argsort(descending=True, stable=True)[:_LIKELIEST].tolist()
        shares = [
            (x, float(scores.softmax(0)[x])) for x in dict.fromkeys([*likeliest, wrong.label])
        ]
        photos, behind = [self.album.kept(_exemplar(wrong), image.copy(), _LARGE)], []
        if study and study.scope.source and study.finder.division.classes:
            source, regions = study.scope.source, study.scope.regions
            found = Responses.of(scan.net, source, None, picture, scan.batching)
            neutral = study.finder.background.values.nanmean((0, 1))
            lead = classes.margin(wrong.predicted, wrong.label)
            copies = picture.expand(_GRADIENTS, *picture.shape[1:])
            parts = scan.net, source, lead, copies, neutral, scan.batching
            gradients = gradients_on_the_way(*parts).mean(0, keepdim=True)
            if regions:
                added = torch.linalg.vecdot(found.values - neutral, gradients)
                cells = regions.coarse(added.view(1, 1, *found.grid))[0, 0]
                heat = with_evidence(image, (cells / cells.abs().max()).nan_to_num().tolist())
                photos.append(self.album.kept(_exemplar(wrong), heat.convert("RGB"), _LARGE))
            least = _LEAST_PART * float(scores[wrong.predicted] - scores[wrong.label])
            for own in (x for x in studied if x.number == wrong.predicted):
                effects = enumerate(_effects(own, found.values, gradients))
                behind = [(own.number, number, x) for number, x in effects if x > least]
        behind.sort(key=lambda x: -x[2])
        return Mistake(wrong.label, wrong.predicted, shares, photos, behind[:_BEHIND])

    def _concepts(self, own: StudiedClass) -> ClassConcepts:
        found, photos = own.explanation.breakdown(), own.explanation.scan.photos
        crops = iter(
            self.album.crops(photos, [crop for x in found.concepts for crop in x.strongest])
        )
        concepts = [
            ClassConcept(
                x.number,
                x.key,
                x.text,
                x.share,
                x.ablated,
                x.having,
                x.is_look,
                [next(crops) for _ in x.strongest],
                x.checked,
            )
            for x in found.concepts
        ]
        return ClassConcepts(own.number, found.count, own.explanation.split.unexplained, concepts)


def _shown_classes(study: Study | None, order: Sequence[int]) -> list[StudiedClass]:
    """Of many classes, the first in this order. Those that were asked for are all shown."""
    if study is None or len(study.studied) <= MOST_SHOWN or study.scope.named:
        return study.studied if study else []
    by_number = {x.number: x for x in study.studied}
    return [by_number[x] for x in dict.fromkeys(order) if x in by_number][:MOST_SHOWN]


def _exemplar(photo: Prediction) -> Exemplar:
    return Exemplar(photo.name, photo.index, photo.confidence, None)


def _effects(own: StudiedClass, values: Tensor, gradients: Tensor) -> list[float]:
    """What each concept adds on one photo. A mere trace of a concept counts for nothing."""
    split = own.explanation.split
    codes = split.mixture.codes(values)
    least = _TRACE * torch.tensor([least_code(x) for x in split.presence.T])
    is_there = codes[0].amax(0) >= least
    return (split.mixture.effects(values, codes, gradients)[0] * is_there).tolist()
