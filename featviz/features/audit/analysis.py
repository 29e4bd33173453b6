"""`evaluate` and `audit`, and what they return."""

from __future__ import annotations

import functools
import html
import os
from dataclasses import dataclass, field
from pathlib import Path

from featviz.accelerate.machine import keeping_memory
from featviz.errors import FeatvizError
from featviz.features.audit.evaluation import Evaluation
from featviz.features.audit.findings import FindingsMaker
from featviz.features.audit.record import Difference
from featviz.features.audit.scope import Memory, Scope
from featviz.features.audit.study import Study, study
from featviz.features.audit.suspects import Suspect, suspect_of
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
        return _page_of(self, None)


@dataclass(frozen=True, eq=False)
class Audit(_Paged):
    evaluation: ShownEvaluation
    suspects: list[Suspect]  # the most suspicious first
    differences: list[Difference]
    copies: list[tuple[str, str]]
    doubtful: list[str]
    concepts: Concepts = field(repr=False)  # of all classes
    notes: list[str]  # on what was left out, and why
    study: Study = field(repr=False)

    @functools.cached_property
    def _page(self) -> str:
        return _page_of(self.evaluation, self.study)


def _page_of(evaluation: Evaluation, study: Study | None) -> str:
    net, maker = evaluation.scan.net, FindingsMaker(evaluation, study)
    with net.borrow():
        findings = maker.made()
    urls = {
        name: data_url(name, x) for name, x in (maker.album.pictures | maker.album.tables).items()
    }
    about = {"model": net.name, "facts": net.all_facts(), "about": None, "command": None}
    links = {"url": urls.get, "link": {}.get, "related": [], "levels": None}
    return render("audit/findings.html", found=findings, **links, **about)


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

    The result has the `evaluation`, every class's `concepts`, and the `suspects`, the most
    suspicious first. A suspect is a part of a class's photos, or a property such as blur. Either is
    a concept, which `remove` takes. It has a `name`, the number of its class as `target`, the share
    of other classes' unseen photos that it `flips` into that, and its `flags`: the reasons to take
    it for a shortcut, in words. `affected` lists the photos of any class that have it. Its `fix`
    has the `gain` and the `cost` of removing it, and a `verdict`.

    Of the photos themselves, it has the plain `differences` between the classes, the `copies` as
    pairs of a validation photo's name and a training photo's, and the names of the training photos
    whose label is `doubtful`. In a notebook it shows its page, and `save(path)` writes that as one
    HTML file.

    Args:
        net: A classifier, from `load`, `Network` or `remove`.
        images: Photos with labels, best those that it was trained on.
        validation: Other such photos, on which it is evaluated and suspects are tested. They take
            no part in finding anything. Without them, a third or more of `images` is held back.
        classes: Those to search, such as `channel(None, "bees")`. By default all.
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
        done = study(Scope.of(scan, held_out, layer, count, named, is_audit=True), Memory())
        provenance, found = Provenance.of(net), done.evaluation
        concepts = (x for own in done.studied for x in concepts_of(own.explanation, provenance))
        name, name_of_evaluated = scan.photos.name, found.scan.photos.name
        return Audit(
            ShownEvaluation(found.scan, found.classes, found.found),
            [suspect_of(x, provenance) for x in done.trials],
            done.faults.differences,
            [(name_of_evaluated(copy), name(original)) for copy, original in done.faults.copies],
            [name(index) for index, _ in done.faults.doubtful],
            Concepts(sorted(concepts, key=lambda concept: -concept.share)),
            done.notes,
            done,
        )


def class_numbers(net: Network, objective: Objective) -> list[int]:
    classes = Classes.of_classifier(net)
    numbers = [classes.number(unit) for unit in check_objective(objective).units(net)]
    if None in numbers:
        raise FeatvizError(
            "an audit is of classes, and of no other units.", "Give fv.channel(None, CLASSES)."
        )
    return [x for x in numbers if x is not None]
