"""Write pages from their templates, and never over a file of the user's."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from featviz import methods
from featviz.digest import digest
from featviz.errors import FeatvizError, plural
from featviz.facts import as_table
from featviz.gallery.layers import LayerSummary, page_file
from featviz.kinds import KINDS
from featviz.store import Run
from featviz.store.files import write_all
from featviz.store.run import ASSETS, run_files

_HERE = Path(__file__).parent
_SIGNATURE = "· featviz</title>".encode()


def check_free(folder: Path) -> None:
    """Refuse a folder in which the gallery would replace something that it didn't write."""
    page = folder / "index.html"
    content = page.read_bytes() if page.is_file() else b""
    taken = [page] if content and _SIGNATURE not in content else []
    assets = [folder / ASSETS / asset.name for asset in (_HERE / "static").iterdir()]
    if not content and any(path.exists() for path in assets) and not any(run_files(folder)):
        taken += [path for path in assets if path.exists()]
    if taken:
        raise FeatvizError(
            f"the gallery would replace '{taken[0]}', which featviz didn't write.",
            f"Choose a folder of its own, such as out={folder / 'featviz'}",
        )


def write_run_pages(run: Run, layers: list[LayerSummary], levels: int) -> None:
    """The run's page and its layers'. `levels` is how many pages lie above the run's."""
    shared = {"run": run, "levels": levels}
    settings = plain_settings(run.info.settings)
    write_index(run.path, "run.html", layers=layers, settings=settings, **shared)
    for index, layer in enumerate(layers):
        html = _render(
            "layer.html",
            layer=layer,
            previous=layers[index - 1] if index else None,
            following=next(iter(layers[index + 1 :]), None),
            has_sheet=page_file(run, layer.name, ".sheet.png").exists(),
            **shared,
        )
        put(page_file(run, layer.name, ".html"), html)


def _model_title(cards: Sequence[Any]) -> str:
    """The user's name for a model, if all its runs agree on one."""
    names = {card.name for card in cards}
    return str(names.pop() if len(names) == 1 and None not in names else cards[0].model)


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


def write_index(folder: Path, template: str, **values: object) -> None:
    # Each level has its own copy, so that any folder can be sent on alone.
    for asset in (_HERE / "static").iterdir():
        put(folder / ASSETS / asset.name, asset.read_bytes())
    put(folder / "index.html", _render(template, **values))


@functools.cache
def pages_version() -> str:
    """Pages of another version are made again, since they may promise what this one can't do."""
    files = sorted(x for folder in ("static", "templates") for x in (_HERE / folder).iterdir())
    return digest(files, methods.edition())


def put(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_all({path: content}, path.parent, durable=False)


def _render(template: str, **values: object) -> bytes:
    return _environment().get_template(template).render(values).encode(errors="replace")


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    kinds = [kind.model_fields["kind"].default for kind in KINDS.values()]
    with_panels = [kind for kind in kinds if (_HERE / "static" / f"{kind}.js").is_file()]
    environment.globals.update(
        kinds_with_panels=with_panels, plural=plural, facts_table=as_table, model_title=_model_title
    )
    return environment
