"""A method is data for the one loop. Its numbers live in `conf/method/`, and nowhere else."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from featviz.config_files import CONF
from featviz.errors import FeatvizError, brief, warn
from featviz.methods.recipe import Recipe
from featviz.schema import choice

# Part of each run's hash. Raise it when the same settings start to give different pictures.
RECIPE_VERSION = 1
FORMER_NAMES = {"pyramid_v1": "pyramid"}
CASES = ("linear", "shallow", "middle", "deep", "patches", "pooled", "small", "neuron", "retry")
_SAME_FOR_ALL_LAYERS = ("size", "start_size", "photo", "whole_layer")

MethodSource = str | os.PathLike[str] | Mapping[str, Any]  # a name, a YAML file, or its contents


@dataclass(frozen=True)
class Method:
    name: str
    settings: dict[str, Any]
    when: dict[str, dict[str, Any]]  # settings for a kind of layer; `settings` overrule them

    def choose_recipe(self, *cases: str) -> Recipe:
        """The settings for a layer of which all these cases are true. Later cases win."""
        values: dict[str, Any] = {}
        for case in cases:
            values |= self.when.get(case, {})
        recipe = Recipe.of(values | self.settings, "method.")
        for key in ("steps", "rate"):
            if len(getattr(recipe, key)) not in (1, recipe.stages):
                raise FeatvizError(
                    f"method.{key} needs one number, or one for each of the {recipe.stages} stages."
                )
        return recipe

    @property
    def has_natural_prior(self) -> bool:
        return any(part.get("natural") for part in (self.settings, *self.when.values()))

    @property
    def photo(self) -> str:
        return str(self.settings.get("photo", "none"))


def names() -> list[str]:
    return sorted(path.stem for path in (CONF / "method").glob("*.yaml"))


def read(method: MethodSource) -> dict[str, Any]:
    """A method's settings as they were written, unchecked."""
    if isinstance(method, Mapping):
        return dict(method)
    path = Path(method) if isinstance(method, str | os.PathLike) else Path()
    if path.suffix not in (".yaml", ".yml"):
        path = CONF / "method" / f"{choice('method', method, names())}.yaml"
    try:
        return {"name": path.stem, **yaml.safe_load(path.read_bytes())}
    except (OSError, yaml.YAMLError, TypeError) as error:
        raise FeatvizError(f"the method in '{path}' can't be read ({brief(error)}).") from error


def load(method: MethodSource, **overrides: object) -> Method:
    raw = read(method) | overrides
    name, when = str(raw.pop("name", "custom")), raw.pop("when", None) or {}
    if not isinstance(when, Mapping) or not all(isinstance(x, Mapping) for x in when.values()):
        raise FeatvizError(f"method.when must map some of {', '.join(CASES)} to settings.")
    cases = {
        choice("kind of layer", case, CASES): _given(when[case], f"method.when.{case}.")
        for case in when
    }
    for case, key in ((case, key) for case in cases for key in _SAME_FOR_ALL_LAYERS):
        if key in cases[case]:
            warn(f"method.when.{case}.{key} can't differ between layers. Use method.{key}.")
    loaded = Method(name, _given(raw, "method."), cases)
    for case in CASES[:5]:
        loaded.choose_recipe(case)
    return loaded


def _given(settings: Mapping[str, object], prefix: str) -> dict[str, Any]:
    """The checked values of the keys that are set. Null is the same as left out."""
    given = {k: v for k, v in settings.items() if v is not None or k not in Recipe.model_fields}
    recipe = Recipe.of(given, prefix)
    return {key: getattr(recipe, key) for key in given}
