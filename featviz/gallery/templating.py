"""The templates, scripts and styles: the gallery's own, and those in the features' folders."""

import functools
from pathlib import Path

import jinja2

from featviz import methods
from featviz.digest import digest
from featviz.errors import plural
from featviz.feature_list import FEATURES
from featviz.gallery.terms import FLAGS, TERMS
from featviz.records.facts import as_table
from featviz.records.kinds import KINDS

SIGNATURE = "· featviz</title>".encode()  # by which a page is known to be featviz's own
_HERE = Path(__file__).parent
_STATIC, _TEMPLATES, _FEATURES = _HERE / "static", _HERE / "templates", _HERE.parent / "features"


def render(template: str, **values: object) -> str:
    """A feature's template is named with its folder, as `NAME/page.html`."""
    return _environment().get_template(template).render(values).encode(errors="replace").decode()


@functools.cache
def assets() -> dict[str, bytes]:
    """The files that pages load, by name. Each feature's panel.js and panel.css are among them."""
    files = {file.name: file.read_bytes() for file in sorted(_STATIC.iterdir())}
    files["panels.js"] = b"\n".join([b'"use strict";', *map(Path.read_bytes, _found("panel.js"))])
    files["gallery.css"] += b"".join(map(Path.read_bytes, _found("panel.css")))
    return files


@functools.cache
def pages_version() -> str:
    """Pages of another version are made again, since they may promise what this one can't do."""
    files = sorted([*_STATIC.iterdir(), *_TEMPLATES.iterdir()])
    files += _found("*.html") + _found("*.css") + _found("*.js")
    return digest(files, methods.edition(), TERMS, FLAGS)


def _found(pattern: str) -> list[Path]:
    """Such files in the features' folders."""
    return [file for name in FEATURES for file in sorted((_FEATURES / name).glob(pattern))]


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([_TEMPLATES, _STATIC, _FEATURES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(plural=plural, facts_table=as_table)
    environment.globals.update(kinds=KINDS, terms=TERMS, flag_meanings=FLAGS)
    return environment
