"""Objectives written as text, such as `channel(conv4,3) - 0.5*layer(conv3)`."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from featviz.errors import FeatvizError
from featviz.objectives import objective
from featviz.objectives.features import feature
from featviz.objectives.objective import Objective
from featviz.objectives.transformers import head
from featviz.objectives.transformers import text as text_objective


class Finder(Protocol):
    """Loads what an objective names outside the model."""

    def function(self, spec: str) -> Callable[[Tensor], Tensor]: ...
    def concepts(self, name: str, numbers: str, gallery: str | None = None) -> Objective: ...


_FACTOR = re.compile(
    r"\s*(?P<join>[-+*]?)\s*(?:(?P<number>(\d+\.?\d*|\.\d+)(e[-+]?\d+)?)|(?P<kind>\w+)\((?P<inside>[^()]*)\))\s*"
)
_OF_CHANNELS: dict[str, Callable[[str, str], Objective]] = {
    "channel": objective.channel,
    "peak": functools.partial(objective.channel, pool="max"),
    "token": functools.partial(objective.channel, token="cls"),
    "head": head,
}
_FORMS = (
    "Join these and numbers with + - *: channel(LAYER,N), neuron(LAYER,N[,Y,X]), layer(LAYER), "
    "direction(LAYER,FILE[,ROW]), custom(LAYER,file.py:function), peak(LAYER,N), token(LAYER,N), "
    "peak_direction(LAYER,FILE[,ROW]), "
    "head(LAYER,N), text(PROMPT), feature(LAYER,FILE,N[,K]), concept(NAME,N[,GALLERY])"
)


def parse(text: str, power: float, find: Finder) -> Objective:
    """`power` is that of its directions."""
    products: list[tuple[list[float], list[Objective]]] = []
    position = 0
    while position < len(text):
        match = _FACTOR.match(text, position)
        if not match or (match["join"] == "" if position else match["join"] == "*"):
            raise FeatvizError(
                f"can't read the objective from '{text[position:].strip()}'.", _FORMS
            )
        if match["join"] != "*":
            products.append(([-1.0 if match["join"] == "-" else 1.0], []))
        if match["number"]:
            products[-1][0].append(float(match["number"]))
        else:
            products[-1][1].append(_term(match["kind"], match["inside"], power, find))
        position = match.end()
    if not all(terms for _, terms in products):
        raise FeatvizError(f"a number in '{text}' multiplies no unit.", _FORMS)
    summands = [functools.reduce(operator.mul, terms) * math.prod(x) for x, terms in products]
    return functools.reduce(operator.add, summands)


def parse_list(text: str, find: Finder) -> list[Objective]:
    """Terms that are only listed, with + or commas between them, and perhaps brackets around."""
    found = [_FACTOR.fullmatch(x) for x in re.split(r"(?<=\))\s*[+,]", text.strip().strip("[]"))]
    if not all(match and match["kind"] and not match["join"] for match in found):
        forms = _FORMS.partition(": ")[2]
        raise FeatvizError(f"can't read the units in '{text}'.", f"Join these with +: {forms}")
    return [_term(match["kind"], match["inside"], 0, find) for match in found if match]


def _term(kind: str, inside: str, power: float, find: Finder) -> Objective:
    layer, *rest = (part.strip().strip("'\"") for part in inside.split(","))
    if kind in _OF_CHANNELS and rest:
        return _OF_CHANNELS[kind](layer, ",".join(rest))
    if kind == "neuron" and rest and all(part.isdecimal() for part in rest[1:]):
        return objective.neuron(layer, rest[0], [int(part) for part in rest[1:]] or None)
    if kind == "text":
        return text_objective(inside.strip().strip("'\""))
    if kind == "feature" and len(rest) in (2, 3) and all(x.isdecimal() for x in rest[2:]):
        return feature(layer, rest[0], rest[1], *map(int, rest[2:]))
    if kind == "layer" and not rest:
        return objective.layer(layer)
    if kind in ("direction", "peak_direction") and len(rest) in (1, 2):
        row, pool = rest[1] if rest[1:] else 0, "mean" if kind == "direction" else "max"
        return objective.direction(layer, rest[0], power=power, rows=row, pool=pool)
    if kind == "custom" and len(rest) == 1 and ":" in rest[0]:
        return objective.custom(layer, find.function(rest[0]))
    if kind == "concept" and rest:
        has_gallery = rest[1:] and not re.fullmatch(r"[\d\s-]+", rest[-1])
        numbers, gallery = (rest[:-1], rest[-1]) if has_gallery else (rest, None)
        return find.concepts(layer, ",".join(numbers), gallery)
    raise FeatvizError(f"can't read '{kind}({inside})'.", _FORMS)
