"""The templates, and what all of them may call."""

from __future__ import annotations

import functools
from pathlib import Path

import jinja2

from featviz.errors import plural
from featviz.gallery.terms import FLAGS, TERMS
from featviz.records.facts import as_table
from featviz.records.kinds import KINDS

STATIC, TEMPLATES = (Path(__file__).with_name(name) for name in ("static", "templates"))
SIGNATURE = "· featviz</title>".encode()  # by which a page is known to be featviz's own


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values).encode(errors="replace").decode()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([TEMPLATES, STATIC]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    kinds = [kind.model_fields["kind"].default for kind in KINDS.values()]
    with_panels = [kind for kind in kinds if (STATIC / f"{kind}.js").is_file()]
    environment.globals.update(kinds_with_panels=with_panels, plural=plural, facts_table=as_table)
    environment.globals.update(kinds=KINDS, terms=TERMS, flag_meanings=FLAGS)
    return environment
