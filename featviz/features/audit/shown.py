"""An audit's suspects and the faults of its photos, as its page shows them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from featviz.features.audit.album import Album
from featviz.features.audit.record import Fix, ShownFaults, ShownSuspect
from featviz.features.audit.study import Study
from featviz.features.audit.transfers import marked
from featviz.features.audit.trials import Trial
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import to_image, viewable
from featviz.images.resampling import box_blur
from featviz.objectives import Unit
from featviz.records.photos import Box, Exemplar

_CROPS, _EXAMPLES, _FAULTY = 6, 3, 12
_WHOLE = 256  # pixels, since noise and blur vanish in a small thumbnail


def shown_suspect(
    trial: Trial, place: int, command: Callable[[str], str | None], album: Album
) -> ShownSuspect:
    """Only a flagged suspect gets a fix and a list of photos, since any other may be real."""
    scope, division, one = trial.court.finder.scope, trial.court.finder.division, trial.candidate
    photos, text, rows = scope.scan.photos, f"concept({trial.term.name},0)", trial.presence.rows()
    if trial.flags:
        columns = division.indices, division.labels, trial.presence.values
        listed = (
            (photos.name(index), scope.names[label] if label >= 0 else "", f"{value:.4g}")
            for index, label, value in zip(*(x[rows].tolist() for x in columns), strict=True)
        )
        album.table(f".{place}.csv", ("photo", "label", "strength"), listed)
    fix = trial.fix if trial.flags else Fix()
    donors = [
        replace(_photo(photos, index), box=_box(trial, row))
        for row, index in enumerate(trial.donors.indices[:_CROPS].tolist())
    ]
    plain, pasted = _examples(trial, album)
    return ShownSuspect(
        target=one.target,
        name=one.words,
        concepts=trial.concepts,
        key=Unit.of(trial.term).key,
        text=text,
        flags=trial.flags,
        signs=trial.signs,
        having=len(rows),
        crops=album.crops(photos, donors, _WHOLE),
        wholes=album.crops(photos, [replace(x, box=None) for x in donors if x.box]),
        pasted=pasted,
        plain=plain,
        fix=fix,
        command=command(text) if fix.verdict == "helps" else None,
    )


def _box(trial: Trial, donor: int) -> Box | None:
    """Around the place where a part or a small mark lies."""
    regions, mark = trial.court.finder.scope.regions, trial.candidate.mark
    if trial.maps is not None:
        strengths = trial.maps[donor, 0]
    elif len(mark):
        strengths = box_blur(marked(mark)[None], 15)[0, 0]
    else:
        return None
    assert regions is not None
    row, column = divmod(int(strengths.argmax()), strengths.shape[1])
    return regions.box_around((row / strengths.shape[0], column / strengths.shape[1]))


def _examples(trial: Trial, album: Album) -> tuple[list[Exemplar], list[Exemplar]]:
    """Some hosts without the suspect and with it. Those whose answer it turns come first."""
    if trial.examples is None:
        return [], []
    evaluation, hosts = trial.court.evaluation, trial.examples.photos[:_CROPS]
    before, after = (x[: len(hosts)] for x in (trial.plain_answers, trial.answers))
    plain, pasted = [], []
    for row in (before == after).int().argsort(stable=True)[:_EXAMPLES].tolist():
        photo = _photo(evaluation.scan.photos, int(hosts.indices[row]))
        plain.append(replace(photo, label=evaluation.names[before[row]]))
        image = to_image(viewable(hosts.pictures[row]))
        pasted.append(album.kept(replace(photo, label=evaluation.names[after[row]]), image, _WHOLE))
    return album.crops(evaluation.scan.photos, plain, _WHOLE), pasted


def shown_faults(study: Study, album: Album) -> ShownFaults:
    faults, evaluation, division = study.faults, study.evaluation, study.finder.division
    trained, evaluated, names = study.scope.scan.photos, evaluation.scan.photos, study.scope.names
    is_copy = torch.isin(evaluation.found.indices, torch.tensor([x for x, _ in faults.copies]))
    if faults.copies:
        pairs = ((evaluated.name(copy), trained.name(own)) for copy, own in faults.copies)
        album.table(".copies.csv", ("validation photo", "training photo"), pairs)
    labels = dict(zip(division.indices.tolist(), division.labels.tolist(), strict=True))
    if faults.doubtful:
        rows = ((trained.name(x), names[labels[x]], names[other]) for x, other in faults.doubtful)
        album.table(".doubtful.csv", ("photo", "label", "likelier"), rows)
    copies, originals = (
        album.crops(photos, [_photo(photos, pair[side]) for pair in faults.copies[: _FAULTY // 2]])
        for side, photos in enumerate((evaluated, trained))
    )
    doubted = [
        replace(_photo(trained, x), label=f"labelled {names[labels[x]]}, but like {names[other]}")
        for x, other in faults.doubtful[:_FAULTY]
    ]
    return ShownFaults(
        differences=faults.differences,
        copies=int((is_copy & evaluation.labelled).sum()),
        right_of_rest=int((~is_copy & evaluation.labelled & ~evaluation.wrong).sum()),
        pairs=[([copy], [own]) for copy, own in zip(copies, originals, strict=True)],
        doubtful=len(faults.doubtful),
        doubted=album.crops(trained, doubted),
    )


def _photo(photos: PhotoSet, index: int) -> Exemplar:
    return Exemplar(photos.name(index), index, 0.0, None)
