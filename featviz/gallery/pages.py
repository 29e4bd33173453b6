"""Write pages from their templates, and never over a file of the user's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from featviz.errors import FeatvizError
from featviz.features.audit.page import stored_findings, stored_page
from featviz.gallery.layers import LayerSummary, page_file
from featviz.gallery.templating import SIGNATURE, assets, render
from featviz.store import Run
from featviz.store.files import write_all
from featviz.store.run import ASSETS, run_files


def check_free(folder: Path) -> None:
    """Refuse a folder in which the gallery would replace something that it didn't write."""
    page = folder / "index.html"
    content = page.read_bytes() if page.is_file() else b""
    taken = [page] if content and SIGNATURE not in content else []
    copies = [folder / ASSETS / name for name in assets()]
    if not content and any(path.exists() for path in copies) and not any(run_files(folder)):
        taken += [path for path in copies if path.exists()]
    if taken:
        raise FeatvizError(
            f"the gallery would replace '{taken[0]}', which featviz didn't write.",
            f"Choose a folder of its own, such as out={folder / 'featviz'}",
        )


def write_run_pages(run: Run, layers: list[LayerSummary], levels: int) -> None:
    """The run's page and its layers'. `levels` is how many pages lie above the run's."""
    shared = {"run": run, "levels": levels}
    settings = plain_settings(run.info.settings)
    record = stored_findings(run) if run.record_type.has_own_page else None
    own = record and stored_page(run, record, levels)
    ranked = sorted(layers, key=lambda x: -(x.samples[0].get("rank") or 0))
    write_index(run.path, own or render("run.html", layers=ranked, settings=settings, **shared))
    for index, layer in enumerate([] if run.record_type.has_own_page else layers):
        html = render(
            "layer.html",
            layer=layer,
            previous=layers[index - 1] if index else None,
            following=next(iter(layers[index + 1 :]), None),
            has_sheet=page_file(run, layer.name, ".sheet.png").exists(),
            **shared,
        )
        put(page_file(run, layer.name, ".html"), html.encode())


def plain_settings(settings: Mapping[str, object]) -> dict[str, str]:
    """A run's settings as short texts, with its method's and its model's among them."""
    method, model = (
        x if isinstance(x := settings.get(k), dict) else {} for k in ("method", "model")
    )
    digests = {f"model {k}" if k == "revision" else k: str(v)[:6] for k, v in model.items()}
    every = {
        k: v
        for k, v in {**settings, **method, **digests}.items()
        if "revision" not in k or str(v) != "0"
    }
    return {k: str(v) for k, v in every.items() if v is not None and not isinstance(v, dict)}


def write_index(folder: Path, page: str) -> None:
    # Each level has its own copy, so that any folder can be sent on alone.
    for name, content in assets().items():
        put(folder / ASSETS / name, content)
    put(folder / "index.html", page.encode())


def put(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_all({path: content}, path.parent, durable=False)
