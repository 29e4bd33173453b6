"""A finished study as the figures, pictures and tables of its page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor

from featviz.digest import digest
from featviz.features.audit.error_links import error_links
from featviz.features.audit.evaluation import Evaluation, Prediction
from featviz.features.audit.record import (
    ClassConcept,
    ClassConcepts,
    Confusion,
    Findings,
    Mistake,
    ShownSuspect,
)
from featviz.features.audit.study import MOST_CLASSES, StudiedClass, Study
from featviz.features.audit.suspects import Suspect
from featviz.features.concepts.explanation import least_code
from featviz.features.concepts.maps import with_evidence
from featviz.features.concepts.responses import Responses, gradients_on_the_way
from featviz.formats.csv_files import encode_table
from featviz.images.encoding import encode_photo
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import cropped, to_image, viewable
from featviz.records.facts import DEPTH
from featviz.records.photos import Exemplar
from featviz.scan.predictions import class_scores

_MISTAKES = 16  # that are explained
_LIKELIEST, _BEHIND = 3, 3  # classes and concepts that each shows
_LEAST_PART = 0.05  # of the wrong class's lead, from which a concept counts as behind it
_TRACE = 0.5  # of the code from which a photo of its own class has a concept
_GRADIENTS = 3  # on the way to the neutral response, for each mistake
_IN_A_CELL, _IN_ALL_CELLS, _OTHER_CELLS = 12, 200, 20
_FEWEST_SUSPECTS, _MOST_SUSPECTS, _PASTED = 3, 8, 4
_SMALL, _LARGE = 128, 192  # pixels


class FindingsMaker:
    """It makes the `pictures` and `tables` as it goes. Its network must be borrowed."""

    def __init__(self, evaluation: Evaluation, study: Study | None) -> None:
        self.evaluation, self.study = evaluation, study
        self.pictures: dict[str, bytes] = {}  # JPEG files, each named after its digest
        self.tables: dict[str, bytes] = {}  # by suffix

    def made(
        self,
        suspects: Sequence[Suspect] | None = None,
        command: Callable[[str], str | None] = lambda text: None,
    ) -> Findings:
        """`command` gives the one that removes a unit."""
        evaluation, study, names = self.evaluation, self.study, self.evaluation.names
        weakest, studied = evaluation.weakest_first(), study.studied if study else []
        is_small = evaluation.classes.count <= MOST_CLASSES
        matrix = list(range(len(names))) if is_small else weakest[:MOST_CLASSES]
        flagged = sum(bool(x.flags) for x in suspects or ())
        shown = (suspects or [])[: min(max(flagged, _FEWEST_SUSPECTS), _MOST_SUSPECTS)]
        more = (
            [f"{flagged - len(shown)} more suspects are flagged."] if flagged > len(shown) else []
        )
        photos = evaluation.scan.photos
        scales = [x.facts[DEPTH] for x in (photos, photos.first_set) if DEPTH in x.facts]
        rows = (
            (x.name, names[x.label], names[x.predicted], f"{x.confidence:.6f}")
            for x in evaluation.predictions
        )
        self.tables[".csv"] = encode_table([("photo", "label", "predicted", "confidence"), *rows])
        recalls = [(x, int(evaluation.hits[x]), int(evaluation.sizes[x])) for x in weakest]
        return Findings(
            count=evaluation.count,
            accuracy=evaluation.accuracy,
            interval=evaluation.interval,
            photos=photos.title,
            found_in=study.scan.photos.title if study and study.validation else None,
            names=names,
            recalls=sorted(recalls, key=lambda row: row[1] / row[2]),
            matrix=matrix,
            cells=self._cells(matrix),
            mistakes=[self._mistake(x) for x in evaluation.mistakes[:_MISTAKES]],
            source=study.source.name if study and study.source else None,
            classes=[self._concepts(x) for x in studied],
            links=error_links(study) if study else [],
            notes=[*(study.notes if study else ()), *more],
            left_out=evaluation.left_out,
            scale=scales[0].value if scales else None,
            tried=None if suspects is None else sum(len(x.tried) for x in studied),
            suspects=[self._suspect(place, x, command(x.text)) for place, x in enumerate(shown, 1)],
        )

    def _kept(self, photo: Exemplar, image: Image.Image, side: int = _SMALL) -> Exemplar:
        image.thumbnail((side, side))
        content = encode_photo(image)
        self.pictures[name := f"{digest(content)}.jpg"] = content
        return replace(photo, thumbnail=name)

    def _crops(self, photos: PhotoSet, listed: Sequence[Exemplar]) -> list[Exemplar]:
        pictures = dict(photos.again(sorted({x.index for x in listed})))
        return [
            self._kept(x, to_image(cropped(viewable(pictures[x.index]), x.box))) for x in listed
        ]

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
            photos = self._crops(
                evaluation.scan.photos, [*map(_exemplar, evaluation.listed(rows[:most]))]
            )
            cells.append(Confusion(label, predicted, len(rows), photos))
        return cells

    def _mistake(self, wrong: Prediction) -> Mistake:
        scan, classes, study = self.evaluation.scan, self.evaluation.classes, self.study
        picture = scan.photos.pictures([wrong.index])
        scores, image = class_scores(scan, classes, picture)[0], to_image(viewable(picture[0]))
        likeliest = scores.argsort(descending=True, stable=True)[:_LIKELIEST].tolist()
        shares = [
            (x, float(scores.softmax(0)[x])) for x in dict.fromkeys([*likeliest, wrong.label])
        ]
        photos, behind = [self._kept(_exemplar(wrong), image.copy(), _LARGE)], []
        if study and study.source and len(study.division.hosts()):
            found = Responses.of(scan.net, study.source, None, picture, scan.batching)
            neutral = study.hosts.values.nanmean((0, 1))
            lead = classes.margin(wrong.predicted, wrong.label)
            copies = picture.expand(_GRADIENTS, *picture.shape[1:])
            parts = scan.net, study.source, lead, copies, neutral, scan.batching
            gradients = gradients_on_the_way(*parts).mean(0, keepdim=True)
            if study.regions:
                added = torch.linalg.vecdot(found.values - neutral, gradients)
                cells = study.regions.coarse(added.view(1, 1, *found.grid))[0, 0]
                heat = with_evidence(image, (cells / cells.abs().max()).nan_to_num().tolist())
                photos.append(self._kept(_exemplar(wrong), heat.convert("RGB"), _LARGE))
            least = _LEAST_PART * float(scores[wrong.predicted] - scores[wrong.label])
            for own in (x for x in study.studied if x.number == wrong.predicted):
                effects = enumerate(_effects(own, found.values, gradients))
                behind = [(own.number, number, x) for number, x in effects if x > least]
        behind.sort(key=lambda x: -x[2])
        return Mistake(wrong.label, wrong.predicted, shares, photos, behind[:_BEHIND])

    def _concepts(self, own: StudiedClass) -> ClassConcepts:
        found, photos = own.explanation.breakdown(), own.explanation.scan.photos
        crops = iter(self._crops(photos, [crop for x in found.concepts for crop in x.strongest]))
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
            )
            for x in found.concepts
        ]
        return ClassConcepts(own.number, found.count, own.explanation.split.unexplained, concepts)

    def _suspect(self, place: int, suspect: Suspect, command: str | None) -> ShownSuspect:
        photos, (rows, pasted) = suspect.study.scan.photos, suspect.pasted(_PASTED)
        hosts = zip(self.evaluation.listed(rows), pasted, strict=True)
        listed = ((name, f"{code:.4g}") for name, code in suspect.affected)
        self.tables[f".{place}.csv"] = encode_table([("photo", "code"), *listed])
        return ShownSuspect(
            **{
                x: getattr(suspect, x)
                for x in ("target", "concepts", "key", "text", "flags", "signs", "having", "fix")
            },
            crops=self._crops(photos, suspect.strongest),
            wholes=self._crops(photos, [replace(x, box=None) for x in suspect.strongest[:_PASTED]]),
            pasted=[self._kept(_exemplar(x), to_image(viewable(picture))) for x, picture in hosts],
            command=command,
        )


def _exemplar(photo: Prediction) -> Exemplar:
    return Exemplar(photo.name, photo.index, photo.confidence, None)


def _effects(own: StudiedClass, values: Tensor, gradients: Tensor) -> list[float]:
    """What each concept adds on one photo. A mere trace of a concept counts for nothing."""
    split = own.explanation.split
    codes = split.mixture.codes(values)
    least = _TRACE * torch.tensor([least_code(x) for x in split.presence.T])
    is_there = codes[0].amax(0) >= least
    return (split.mixture.effects(values, codes, gradients)[0] * is_there).tolist()
