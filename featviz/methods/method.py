"""A method is data for the one loop. Its numbers live in `conf/method/`, and nowhere else."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from featviz.digest import digest
from featviz.errors import FeatvizError
from featviz.formats.config_files import CONF
from featviz.formats.yaml_files import read_yaml
from featviz.methods.recipe import Recipe
from featviz.schema import choice

# Part of each run's hash. Raise it when the same settings start to give different pictures.
RECIPE_VERSION = 2
KINDS = ("linear", "shallow", "middle", "deep", "patches")  # each layer is of one
CASES = (*KINDS, "flat", "pooled", "small", "neuron", "fixed", "retry")
_SAME_FOR_ALL_LAYERS = (
    "norm",
    "size",
    "start_size",
    "smallest_size",
    "guides",
    "photo",
    "whole_layer",
)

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

    def resolved(self) -> dict[str, Any]:
        """Every setting, so that a default which is typed changes nothing."""
        usual = dict(Recipe.of(self.settings))
        when = {
            case: {
                key: value
                for key, value in self.when.get(case, {}).items()
                if key not in self.settings and (case not in KINDS or value != usual[key])
            }
            for case in CASES
        }
        return {"method": usual, "when": when}

    def differences(self, other: Method) -> dict[str, Any]:
        """The settings that make this method another than `other`."""
        own, theirs = self.resolved()["when"], other.resolved()["when"]
        recipes = [other.choose_recipe(kind, case) for kind in KINDS for case in (kind, *CASES[5:])]
        found = {k: x for k, x in self.settings.items() if any(getattr(r, k) != x for r in recipes)}
        for case in CASES:
            found |= {f"{case}.{k}": x for k, x in own[case].items() if theirs[case].get(k) != x}
        return found

    @property
    def photo(self) -> str:
        return str(self.settings.get("photo", "none"))


def names() -> list[str]:
    return sorted(path.stem for path in (CONF / "method").glob("*.yaml"))


@functools.cache
def edition() -> str:
    """Changes whenever a command may start to draw another picture."""
    files = (path.read_text(encoding="utf-8") for path in sorted((CONF / "method").glob("*.yaml")))
    return digest(RECIPE_VERSION, [re.sub("#.*", "", text).split() for text in files])


def read(method: MethodSource, including: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A method's settings, unchecked. As in Hydra, it is an overlay on those in its `defaults`."""
    path = Path(method) if isinstance(method, str | os.PathLike) else Path()
    if isinstance(method, Mapping):
        own = dict(method)
    else:
        if path.suffix not in (".yaml", ".yml"):
            path = CONF / "method" / f"{choice('method', method, names())}.yaml"
        if os.path.realpath(path) in map(os.path.realpath, including) or not isinstance(
            own := read_yaml(path), dict
        ):
            raise FeatvizError(f"'{path}' must hold lines of key: value, and not include itself.")
        own = {"name": path.stem} | own
    bases, merged = own.pop("defaults", []), dict[str, Any]()
    if not isinstance(bases, list) or not all(isinstance(base, str) for base in bases):
        raise FeatvizError("a method's defaults must list methods, as in defaults: [pyramid].")
    for base in bases if "_self_" in bases else [*bases, "_self_"]:
        beside = path.parent / f"{base}.yaml"
        source = beside if beside.is_file() and beside != path and path.suffix else base
        merged = _overlaid(merged, own if base == "_self_" else read(source, (*including, path)))
    return merged | {"name": own.get("name", "custom")}


def _overlaid(base: dict[str, Any], overlay: dict[str, Any]) -> dict[str, Any]:
    both = (key for key, x in overlay.items() if type(x) is type(base.get(key)) is dict)
    return base | overlay | {key: _overlaid(base[key], overlay[key]) for key in both}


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
            raise FeatvizError(
                f"method.when.{case}.{key} can't differ between layers.", f"Use method.{key}."
            )
    loaded = Method(name, _given(raw, "method."), cases)
    _check_all_are_read(loaded)
    return loaded


def _check_all_are_read(method: Method) -> None:
    """Refuse a setting that no layer's recipe reads, unless a built-in method has passed it on."""
    recipes = [method.choose_recipe(kind, case) for kind in KINDS for case in (kind, *CASES[5:])]
    for key, value in method.settings.items():
        reasons = [recipe.why_unread(key) for recipe in recipes]
        if all(reasons) and value != Recipe.model_fields[key].default:
            bases = [method.name] if method.name in names() else names()
            inherited = (_given({key: read(base).get(key)}, "").get(key) for base in bases)
            if value not in inherited:
                advice = "Choose method=mei." if key == "norm" else f"It needs {reasons[0]}."
                raise FeatvizError(f"method={method.name} doesn't read {key}.", advice)


def _given(settings: Mapping[str, object], prefix: str) -> dict[str, Any]:
    """The checked values of the keys that are set. Null is the same as left out."""
    given = {k: v for k, v in settings.items() if v is not None or k not in Recipe.model_fields}
    recipe = Recipe.of(given, prefix)
    return {key: getattr(recipe, key) for key in given}
