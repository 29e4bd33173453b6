"""What a result rests on: what featviz was told about the model, and what it found out."""

from __future__ import annotations

import html
from collections.abc import Mapping
from dataclasses import dataclass

GIVEN, STATED, MEASURED, ASSUMED = "given", "stated by the model", "measured", "assumed"
WEIGHTS, ARGUMENTS, LABELS, REMOVED = "Weights", "Arguments", "Labels", "Removed"
SHAPE, SCALE, PHOTOS, DEPTH = "Input shape", "Input scale", "Photos", "Deep images"
LEFT_OUT = "Left out"


@dataclass(frozen=True)
class Fact:
    """Its texts are published, so whatever is the user's own has passed `publishable`."""

    value: str
    basis: str  # GIVEN, STATED, MEASURED or ASSUMED
    evidence: str = ""


def as_table(facts: Mapping[str, Fact]) -> str:
    """The facts as HTML, for a run's page and for a notebook."""
    rows = (
        (topic, fact.value, ": ".join(filter(None, [fact.basis, fact.evidence])))
        for topic, fact in facts.items()
    )
    lines = (
        "<tr><th>{}</th><td>{}</td><td>{}</td></tr>".format(*map(html.escape, x)) for x in rows
    )
    return f'<table class="facts">{"".join(lines)}</table>'
