"""A report: one HTML page of stored results, with all its pictures inside it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from featviz import limits
from featviz.errors import FeatvizError, log
from featviz.gallery.exports import Chooser, chosen_records
from featviz.gallery.own_page import finished_record, own_page
from featviz.gallery.templating import render
from featviz.images.encoding import cropped_image, data_url, encode_photo
from featviz.records.kinds import KINDS
from featviz.records.photos import Exemplar
from featviz.records.record import Record
from featviz.store import Run, latest, runs_in


def report_page(out: Path, patterns: Sequence[str], choose: Chooser | None) -> str:
    """The chosen units of these layers. Without a choice, a whole run's page if there is one."""
    runs = _named_apart(runs_in(out))
    if not (patterns or choose) and (run := _last_with_own_page(out, runs)):
        return _whole_run(out, run)
    units: dict[tuple[str, ...], list[tuple[Run, Record]]] = defaultdict(list)
    of_units = [x for x in runs if not x.record_type.has_own_page]
    for run, record in chosen_records(out, of_units, patterns, choose):
        unit = run.info.model_title, run.info.subject, record.layer, record.key
        units[unit].append((run, record))
        if len(units) > limits.MAX_REPORTED:
            raise FeatvizError(
                f"a report holds up to {limits.MAX_REPORTED} units, and these are more.",
                "Choose some with layer= and channel=, or send the gallery's whole folder.",
            )
    each = [sorted(own, key=lambda pair: pair[1].role != "picture") for own in units.values()]
    models = {run.info.subject: run for own in each for run, _ in own}
    return render(
        "report.html", units=each, models=list(models.values()), picture=_picture, crop=_crop
    )


def _named_apart(runs: list[Run]) -> list[Run]:
    """Different models of one title get the marks that the gallery gives them."""
    titles = Counter(title for title, _ in {(x.info.model_title, x.info.subject) for x in runs})
    return [_marked(run) if titles[run.info.model_title] > 1 else run for run in runs]


def _marked(run: Run, remark: str = "") -> Run:
    name = f"{run.info.model_title} #{run.info.subject[:4]}{remark}"
    return Run(run.path, run.info.model_copy(update={"name": name}))


def _last_with_own_page(out: Path, runs: Sequence[Run]) -> Run | None:
    """The one that was last asked for. Of several kinds, the last declared says most."""
    for task in reversed(KINDS):
        own = [x for x in runs if x.info.task == task and x.record_type.has_own_page]
        if not own:
            continue
        if not own[1:]:
            return own[0]
        if (run := latest.last_requested(out, own)) is None:
            raise FeatvizError(
                f"'{out}' has {len(own)} results of task={task}, and doesn't say which was last.",
                "Run the command of the one that you want again, or give its folder:",
                *(f"out={x.path}" for x in own),
            )
        log.info(f"this is {run.path.name}. For another, give its own folder as out=.")
        return run
    return None


def _whole_run(out: Path, run: Run) -> str:
    again = f"Run task={run.info.task} again, and then task=report."
    if (record := finished_record(run)) is None:
        raise FeatvizError(f"'{run.path}' was asked for last, and isn't finished.", again)
    stored = Run.open(run.path) or run  # under the title that it was asked for by
    if latest.is_superseded(stored):
        if run.path != out:
            raise FeatvizError(
                f"{stored.info.model_title} has changed since its last task={run.info.task}.",
                again,
                f"For a report of the model as it was, give out={run.path}",
            )
        run = _marked(stored, ", an earlier version")
    return own_page(run, record, None)


def _picture(run: Run, record: Record) -> str | None:
    has_one = record.has_own_picture and ".png" in record.files and run.intact(record)
    return data_url(".png", run.file(record, ".png").read_bytes()) if has_one else None


def _crop(run: Run, photo: Exemplar) -> str:
    with Image.open(run.thumbnails / photo.thumbnail) as whole:
        return data_url(".jpg", encode_photo(cropped_image(whole, photo.box)))
