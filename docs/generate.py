"""Write `--help`, the reference and the glossary from the code: python -m docs.generate"""

from __future__ import annotations

import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

from pydantic.fields import FieldInfo

import featviz as fv
from featviz import limits
from featviz.cli.arguments import _MOST_JOBS
from featviz.cli.settings import KEYS, TASKS, Input, tasks_reading
from featviz.features.compare.analysis import _MOST_PAIRS
from featviz.features.gradients.analysis import _MOST_JACOBIAN_NUMBERS
from featviz.gallery.terms import FLAGS, TERMS
from featviz.methods.recipe import Recipe

ROOT = Path(__file__).parent.parent
HELP, REFERENCE = ROOT / "featviz/cli/help.txt", ROOT / "docs/reference.md"
_WITHOUT_ARGUMENTS = ("FeatvizError", "FeatvizWarning", "Result")
CALLS = {name: getattr(fv, name) for name in fv.__all__ if name not in _WITHOUT_ARGUMENTS}
CALLS |= {"Network.layers": fv.Network.layers, "Result.save": fv.Result.save}


def _greatest(kind: object) -> int:
    """The upper bound of a type in `limits`, which its last `Field` states."""
    return next(int(x.le) for x in get_args(kind)[-1].metadata if hasattr(x, "le"))


_LIMITS = {
    "Positions in a picture": limits.MAX_POSITIONS,
    "Numbers in the model's input, an array, a deep TIFF or a scan": limits.MAX_INPUT_NUMBERS,
    "Terms in an objective": limits.MAX_TERMS,
    "Units in a selection": limits.MAX_UNITS,
    "`steps`": limits.MAX_STEPS,
    "`seed`": _greatest(limits.Seed),
    "`batch_size`": _greatest(limits.BatchSize),
    "`workers`": _greatest(limits.Workers),
    "`shards`": _greatest(limits.Shards),
    "`smooth`": _greatest(limits.Samples),
    "`variants` and `frames`": _greatest(limits.SeriesLength),
    "`top`": _greatest(limits.Top),
    "`grid`": _greatest(limits.Grid),
    "`count`": _greatest(limits.ConceptCount),
    "Jobs in a sweep": _MOST_JOBS,
    "Pixels in a photo; a larger one is skipped": limits.MAX_PHOTO_PIXELS,
    "Photos to draw from; scans have no limit": limits.MAX_PHOTOS_TO_DRAW_FROM,
    "Words in a vocabulary": limits.MAX_WORDS,
    "Classes": limits.MAX_CLASSES,
    "Letters in a label": limits.MAX_LABEL_LENGTH,
    "MB in a file of labels or words, or a dictionary's config": limits.MAX_TEXT_BYTES >> 20,
    "MB in a table of photos, or labels in JSON": limits.MAX_TABLE_BYTES >> 20,
    "MB in a YAML file": limits.MAX_YAML_BYTES >> 20,
    "Values in a YAML file, with its aliases written out": limits.MAX_YAML_VALUES,
    "Levels of lists and mappings within each other": limits.MAX_DEPTH,
    "Channels of a layer that is mapped or split": limits.MAX_SAMPLED_CHANNELS,
    "Units in a report": limits.MAX_REPORTED,
    "Pairs of channels that two models are compared on": _MOST_PAIRS,
    "Numbers in a Jacobian": _MOST_JACOBIAN_NUMBERS,
}


def _keys() -> Iterator[tuple[str, FieldInfo, str]]:
    """Each key of the command line, with the tasks that read it."""
    for key, field in KEYS.items():
        readers = tasks_reading(key)
        tasks = "all" if len(readers) == len(TASKS) else ", ".join(readers)
        if key == "input":
            yield from ((f"input.{name}", x, tasks) for name, x in Input.model_fields.items())
        else:
            yield key, field, tasks


def _default(field: FieldInfo) -> str:
    unset = field.default is None or field.default in ({}, ())
    return "" if unset else json.dumps(field.default).strip('"')


def help_text() -> str:
    """The examples are kept as they are in the file, and the names of the keys follow them."""
    examples = HELP.read_text(encoding="utf-8").partition("\nkeys")[0]
    names = "keys: " + " ".join(key for key, _, _ in _keys())
    return (
        f"{examples}\n{textwrap.fill(names, 96, subsequent_indent='  ')}\n\n"
        "docs/reference.md describes each key, and --cfg job prints their values.\n"
    )


def _described(name: str, call: Callable[..., object]) -> str:
    signature = inspect.signature(call)
    plain = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    summary, _, arguments = str(inspect.getdoc(call)).partition("\n\nArgs:\n")
    arguments = re.sub(r"^    (\w+):", r"- `\1`:", arguments.replace("\n        ", " "), flags=re.M)
    return f"### {name}\n\n`{name}{inspect.Signature(plain)}`\n\n{summary}\n\n{arguments}\n"


def reference() -> str:
    def code(text: str) -> str:
        return text and f"`{text}`"

    keys = [
        f"| `{k}` | {code(_default(x))} | {tasks} | {x.description} |" for k, x, tasks in _keys()
    ]
    settings = [
        f"| `method.{key}` | {code(_default(field))} | {field.description} |"
        for key, field in Recipe.model_fields.items()
    ]
    parts = [
        "# Reference\n",
        "`python -m docs.generate` writes this page from the code.\n",
        "## Command line\n",
        "A key that is set for a task that doesn't read it is an error. Only `task=layers` and\n"
        "`task=gallery` pass over such keys in a config file.\n",
        "| Key | Default | Tasks | Meaning |\n|---|---|---|---|",
        *keys,
        "\n## Method settings\n",
        "In Python these are keywords of `render` and `survey`, without `method.`. The table\n"
        "has the value of a key that a [method](methods.md) leaves out. Lengths in pixels\n"
        "hold at 224 px, and scale with the picture.\n",
        "| Key | If left out | Meaning |\n|---|---|---|",
        *settings,
        "\n## Limits\n",
        "Anything past these is refused before any work.\n",
        "| | Limit |\n|---|---|",
        *(f"| {what} | {most:,} |" for what, most in _LIMITS.items()),
        "\n## Python\n",
        "All names are in `featviz`. A mistake raises `FeatvizError`, and a doubt is a\n"
        "`FeatvizWarning`. [Results](results.md#a-units-record) lists the fields of a `Result`.\n",
        *(_described(name, CALLS[name]) for name in sorted(CALLS, key=str.lower)),
    ]
    return "\n".join(parts)


def glossary() -> str:
    terms, flags = ([f"| {name} | {x} |" for name, x in own.items()] for own in (TERMS, FLAGS))
    parts = [
        "# Glossary\n",
        "The gallery's pages explain the same words at their foot.\n",
        "| Term | Meaning |\n|---|---|",
        *terms,
        "\n## Badges\n\nA unit without any of these is called ok.\n",
        "| Badge | Meaning |\n|---|---|",
        *flags,
    ]
    return "\n".join(parts) + "\n"


FILES = {HELP: help_text, REFERENCE: reference, ROOT / "docs/glossary.md": glossary}

if __name__ == "__main__":
    for path, make in FILES.items():
        path.write_text(make(), encoding="utf-8")
