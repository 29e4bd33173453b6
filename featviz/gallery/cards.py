"""What the pages above a run know of it."""

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from featviz import methods
from featviz.formats import shell
from featviz.gallery.layer_data import LayerSummary
from featviz.gallery.own_page import finished_record
from featviz.records.kinds import KINDS
from featviz.records.record import Record
from featviz.store import Run

_SAMPLES, _SAMPLED_LAYERS = 4, 8
_FROM_THE_RUN = ["model", "method", "subject", "task", "title", "name", "command", "aliases"]
_FROM_THE_RUN += ["started"]
_FOR_SCRIPTS = ["folder", "folders", "method", "task", "subject", "count", "command", "whose"]
_FOR_SCRIPTS += ["reproducible", "aliases", "linked"]


@dataclass
class Card:
    stamp: list[object]  # the time and size of its run.json, and the version of its pages
    started: int  # its place among the model's runs
    folder: str
    model: str
    method: str
    subject: str
    settings: dict[str, str]
    count: int
    samples: list[dict[str, Any]]  # tiles from several of its layers
    headline: str  # the one figure of a run that has a page of its own
    task: str
    title: str
    name: str | None  # the user's, for the model
    whose: str  # what pages call the model with these weights
    about: str  # the settings that aren't the usual ones
    page: str  # that its card opens
    linked: list[str]  # the keys of the units that its own page shows
    command: str | None
    folders: dict[str, str]  # of the layers that have results
    aliases: dict[str, str]
    flags: dict[str, int]
    reproducible: bool  # this version's methods are those that made it
    note: str = ""  # what sets it apart from the model's other runs of the same title

    @property
    def kind(self) -> type[Record]:
        return KINDS.get(self.task, Record)

    @property
    def base(self) -> str:
        """Its address from the model's folder."""
        return f"{quote(self.folder)}/"

    def for_scripts(self) -> dict[str, object]:
        """What a layer's page needs to find the same unit in this run."""
        return {name: getattr(self, name) for name in _FOR_SCRIPTS} | {
            "title": f"{self.title} {self.note}".strip(),
            "heading": self.kind.heading,
            "role": self.kind.role,
            "is_paired": self.kind.is_paired,
            "minimize": self.settings.get("minimize") == "True",
            "images": self.settings.get("images"),
        }


def card_of(run: Run, layers: Sequence[LayerSummary], stamp: list[object]) -> Card:
    info, kind = run.info, run.record_type
    ordered = layers[::-1] if kind.starts_at_the_end else layers
    sampled = (x.shown for x in ordered[:: max(len(layers) // _SAMPLED_LAYERS, 1)])
    has_one_map = kind.grid != Record.grid and len(layers) == 1
    whole = finished_record(run) if kind.has_own_page else None
    return Card(
        stamp=stamp,
        folder=run.path.name,
        settings=_plain_settings(info.settings | ({"images": info.photos} if info.photos else {})),
        count=sum(layer.count for layer in layers),
        samples=[x for row in itertools.zip_longest(*sampled) for x in row if x][:_SAMPLES],
        headline="".join(x.headline for x in layers) if kind.has_own_page else "",
        whose=info.model_title,
        about=info.about or "",
        page=layers[0].page if has_one_map else "index.html",
        linked=[key for _, key in whole.linked_units()] if whole else [],
        folders={} if kind.has_own_page else {x.name: x.folder for x in layers},
        flags=dict(sum((Counter(layer.statuses) for layer in layers), Counter())),
        reproducible=info.recipe == methods.edition(),
        **{name: getattr(info, name) for name in _FROM_THE_RUN},
    )


def _plain_settings(settings: Mapping[str, object]) -> dict[str, str]:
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


def naturally(text: str) -> list[str | float]:
    """A key that sorts "epoch 2" before "epoch 10"."""
    return [float(x) if n % 2 else x for n, x in enumerate(re.split(r"(\d+(?:\.\d+)?)", text))]


def command_without_model(start: str | None, *words: str) -> str:
    """A command for the same gallery as the one that begins with `start`."""
    return shell.command([*words, *(x for x in shlex.split(start or "") if x.startswith("out="))])
