"""`evaluate` and `audit`, and what they return."""

from __future__ import annotations

import functools
import html
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError
from featviz.features.audit.evaluation import Evaluation
from featviz.features.audit.findings import FindingsMaker
from featviz.features.audit.study import Memory, Study
from featviz.features.audit.suspects import Suspect, suspects_in
from featviz.features.concepts.analysis import Concepts, concepts_of
from featviz.gallery import save_page
from featviz.gallery.templating import render
from featviz.images.encoding import data_url
from featviz.images.photo_set import Photos
from featviz.network import Network, check_network
from featviz.network.provenance import Provenance
from featviz.objectives import Objective
from featviz.objectives.objective import check_objective
from featviz.scan.classes import Classes
from featviz.scan.photo_scan import PhotoScan
from featviz.scan.predictions import ClassTally, Predictions


class _Paged:
    @functools.cached_property
    def _page(self) -> str:
        raise NotImplementedError

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its page as one HTML file."""
        save_page(Path(path).expanduser(), self._page)

    def _repr_html_(self) -> str:
        # Within a frame, a link to a part of the page would lead to the notebook's own address.
        page = self._page.replace("<head>", '<head><base href="about:srcdoc">', 1)
        style = "width: 100%; height: 80vh; border: 0"
        return f'<iframe srcdoc="{html.escape(page)}" style="{style}"></iframe>'


class ShownEvaluation(Evaluation, _Paged):
    @functools.cached_property
    def _page(self) -> str:
        return _page_of(self, None, None)


@dataclass(frozen=True, eq=False)
class Audit(_Paged):
    evaluation: ShownEvaluation
    suspects: list[Suspect]  # the oddest first
    concepts: Concepts = field(repr=False)  # of all classes
    notes: list[str]  # on what was left out, and why
    study: Study = field(repr=False)

    @functools.cached_property
    def _page(self) -> str:
        return _page_of(self.evaluation, self.study, self.suspects)


def _page_of(
    evaluation: Evaluation, study: Study | None, suspects: Sequence[Suspect] | None
) -> str:
    net, maker = evaluation.scan.net, FindingsMaker(evaluation, study)
    with net.borrow():
        findings = maker.made(suspects)
    urls = {name: data_url(name, x) for name, x in (maker.pictures | maker.tables).items()}
    about = {"model": net.name, "facts": net.all_facts(), "about": None, "command": None}
    return render("audit/findings.html", found=findings, url=urls.get, levels=None, **about)


def evaluate(
    net: Network,
    images: Photos,
    *,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> ShownEvaluation:
    """Measure how often a classifier is right, in one pass over labelled photos.

    The result has the `accuracy` with its 95% `interval`, each class's `recalls` and `names`, and
    the counts `confusion[true, predicted]`. Its `mistakes` come most confident first, and its
    `predictions` in the order of the photos. Each has the photo's `name` and `index`, the numbers
    of its `label` and of the `predicted` class, and the `confidence` in that.

    Args:
        net: A classifier, from `load`, `Network` or `remove`. One logit stands for two classes.
        images: Photos with labels, as `exemplars` takes them.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The dataset's tensors are already what the model receives.
    """
    with check_network(net).borrow():
        classes = Classes.of_classifier(net)
        scan = PhotoScan.of(net, images, None, batch_size, workers, normalized)
        classes.check_folders(scan.photos)
        found = scan.run([ClassTally((), classes)])[0]["photos"]
        classes.check_labels(scan.photos, found["classes"])
        return ShownEvaluation(scan, classes, Predictions.from_tally(scan, classes, found))


def audit(
    net: Network,
    images: Photos,
    validation: Photos | None = None,
    *,
    classes: Objective | None = None,
    layer: str | None = None,
    count: int = 8,
    batch_size: int | str = "auto",
    workers: int | str = "auto",
    normalized: bool = False,
) -> Audit:
    """Find where a classifier is wrong, what it has learned, and what of that may be a shortcut.

    The result has the `evaluation`, every class's `concepts`, and the `suspects`, the oddest first.
    A suspect is a concept, which `remove` takes. It has the number of its class as `target`, the
    share of other photos that pasting it `flips`, and its `flags`: the reasons to look at it, in
    words. Its `fix` is what removing it does, and `affected` lists the photos that have it. In a
    notebook the audit shows its page, and `save(path)` writes that as one HTML file.

    Args:
        net: A classifier, from `load`, `Network` or `remove`.
        images: Photos with labels, best those that it was trained on.
        validation: Other such photos, on which it is evaluated and fixes are tested. They take no
            part in finding anything. Without them, a third or more of `images` tests the fixes.
        classes: Those to split, such as `channel(None, "bees")`. By default all, or the 12 that
            are missed and confused most.
        layer: The layer to split. By default the last stage but one.
        count: How many concepts to find for each class, from 1 to 32.
        batch_size: How many photos pass through the model at once, or `"auto"`.
        workers: How many threads decode photos, or `"auto"`.
        normalized: The datasets' tensors are already what the model receives.
    """
    with check_network(net).borrow(), keeping_memory():
        options = None, batch_size, workers, normalized
        scan = PhotoScan.of(net, images, *options)
        held_out = None
        if validation is not None:
            held_out = PhotoScan.of(net, validation, *options, first=scan.photos)
        named = None if classes is None else class_numbers(net, classes)
        study = Study(scan, held_out, layer, count, named, with_trials=True)
        provenance = Provenance.of(net)
        study.run(Memory())
        concepts = (x for own in study.studied for x in concepts_of(own.explanation, provenance))
        found = study.evaluation
        return Audit(
            ShownEvaluation(found.scan, found.classes, found.found),
            suspects_in(study, provenance),
            Concepts(sorted(concepts, key=lambda concept: -concept.share)),
            study.notes,
            study,
        )


def class_numbers(net: Network, objective: Objective) -> list[int]:
    classes = Classes.of_classifier(net)
    numbers = [classes.number(unit) for unit in check_objective(objective).units(net)]
    if None in numbers:
        raise FeatvizError(
            "an audit is of classes, and of no other units.", "Give fv.channel(None, CLASSES)."
        )
    return [x for x in numbers if x is not None]
