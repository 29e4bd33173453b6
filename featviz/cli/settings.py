"""The keys that tasks share, joined with those in each feature's `keys.py`.

Hydra's defaults, `--help` and the manual's table of keys are all made from these.
"""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, create_model, field_validator, model_validator
from pydantic.fields import FieldInfo

from featviz import limits
from featviz.cli.keys import MODEL, STORING, SUM, TEXT, After, TaskKeys, key
from featviz.errors import FeatvizError
from featviz.feature_list import FEATURES
from featviz.schema import ONE_OR_MORE, OR_AUTO, Flag, Real, Schema, Text, checked, choice, one_of

S = TypeVar("S", bound=Schema)
Precision = Literal["auto", "fp32", "bf16", "fp16"]

_OF_FEATURES: list[tuple[str, TaskKeys]] = [
    (feature, task)
    for feature in FEATURES
    for task in importlib.import_module(f"featviz.features.{feature}.keys").TASKS
]
_OWN_KEYS = list(dict.fromkeys(task.own for _, task in _OF_FEATURES if task.own is not Schema))
_FOR_SHEETS = {"layer": "sheet=true", "channel": "sheet=true"}
BUILDERS = {x.name: f"featviz.features.{feature}.{x.built_in}" for feature, x in _OF_FEATURES}
TASKS = {task.name: task for _, task in _OF_FEATURES} | {
    "layers": TaskKeys("layers", MODEL),
    "gallery": TaskKeys("gallery", {"out", "channel", "sheet"}, needs=_FOR_SHEETS),
    "report": TaskKeys("report", {"out", "channel", "export"}),
}


def _with_features_keys(shared: type[S]) -> type[S]:
    """A type checker still sees the shared keys alone. `Settings.own` gives it a feature's."""
    bases: tuple[type[Any], ...] = shared, *_OWN_KEYS
    return create_model(shared.__name__, __base__=bases)


def _names(name: str) -> BeforeValidator:
    """For a key that takes one name, or a list of them."""

    def check(value: object) -> object:
        if value is not None:
            for item in value if isinstance(value, list) else [value]:
                checked(name, item, Text)
        return value

    return BeforeValidator(check)


def _label_texts(value: object) -> object:
    if isinstance(value, list):
        return [str(label) for label in value]
    return checked("labels", value, Text | None)


class Input(Schema):
    shape: Any = key(None, "One input's shape, such as `[1,64,64]`")
    range: Any = key(None, "The values of black and white, such as `[0,255]`")
    mean: Any = key(None, "Subtracted next: a number, one for each channel, or a `.npy` image")
    std: Any = key(None, "What the input is then divided by, in the same forms")
    crop: Any = key(None, "The share of a resized photo that is kept, such as `0.875`, or `squash`")
    interpolation: Any = key(
        None, "How photos are resized: `bilinear`, `bicubic`, `lanczos` or `nearest`"
    )


@_with_features_keys
class Settings(Schema):
    task: Annotated[str, BeforeValidator(lambda name: choice("task", name, TASKS))] = key(
        next(iter(TASKS)), ", ".join(f"`{name}`" for name in TASKS)
    )

    model: Annotated[Text, TEXT] = key(
        "resnet18",
        "`resnet18`, `resnet50`, `vit`, `glyphs` (no download), `timm:NAME`, `torchvision:NAME`, "
        "`hf:REPO`, `file.py:Name` or `package.module:Name`",
    )
    weights: Annotated[str | list[str] | None, _names("weights"), TEXT] = key(
        None, "A checkpoint file, `none` for random weights, or `[a.pt,b.pt]` for their ensemble"
    )
    weights_key: Annotated[Text | None, TEXT] = key(
        None, "Which of the checkpoint's networks to load, such as `teacher` or `ema`"
    )
    weights_skip: Annotated[tuple[Text, ...], ONE_OR_MORE] = key(
        (), "Modules in the checkpoint that the model does without, such as `[projector]`"
    )
    model_args: dict[str, Any] = key({}, "The constructor's arguments, as `model_args.NAME=VALUE`")
    trust_pickle: Flag = key(False, "Let the checkpoint run code, as a whole pickled model must")
    labels: Annotated[str | list[str] | None, BeforeValidator(_label_texts), TEXT] = key(
        None, "The classes' names: a file, a list, or a folder with a subfolder for each"
    )
    label_order: Text | None = key(
        None, "How labels with numbers are sorted: `numbers`, `text` or `lines`"
    )
    forward: Annotated[Text | None, TEXT] = key(
        None, "A method's name, `channels_last`, or `file.py:function(model, inputs)`"
    )
    layout: Annotated[Text | None, TEXT] = key(
        None, "The chosen layers' axes, such as `BTC`, where they can't be told"
    )
    remove: Annotated[Text | None, TEXT] = key(
        None, "Units to switch off first, such as `channel(conv4,3)+head(blocks.2.attn,0-1)`"
    )
    input: Input = Input()

    layer: Annotated[str | list[str] | None, _names("layer")] = key(
        None, "A name, `relu@1` for a second call, `output`, a list, a glob, or `all`"
    )
    channel: Any = key(None, "`7`, `0-15`, `0,3,9`, `all`, or a class label")
    objective: Annotated[Text | None, TEXT, SUM] = key(
        None,
        "`channel`, `neuron`, `layer`, `direction`, or a sum such as "
        "`channel(conv4,3) - 0.5*neuron(conv3,7)`",
    )
    at: Any = key(None, "A neuron's position, in place of the centre")
    directions: Annotated[Text | None, TEXT] = key(
        None, "A `.npy`, `.pt` or `.safetensors` file of vectors. `channel` picks its rows"
    )
    power: Real = key(0, "The power of the cosine in a direction's score")
    token: Text | None = key(None, "`cls` reads the class token alone")
    pool: Text | None = key(None, "`max` reads the strongest position or query")
    head: Any = key(None, "Heads of the attention module `layer`: `2`, `0-5` or `all`")
    text: Annotated[Text | None, TEXT] = key(None, "A prompt, for a CLIP-like model")
    sae: Annotated[Text | None, TEXT] = key(
        None, "A sparse autoencoder's file or folder. `channel` picks its features"
    )
    k: limits.Count | None = key(
        None, "How many features its TopK keeps, where the file doesn't say"
    )
    box: Any = key(None, "A part of one photo to search by: `[top,left,bottom,right]`, from 0 to 1")
    photo: Annotated[Text | None, TEXT] = key(
        None, "The photo of that `box`, where `images` are the photos to search"
    )
    method: dict[str, Any] = key(
        {},
        "`pyramid` (the default), `natural`, `cppn`, `mei`, `classic`, `fourier`, `maco`, "
        "`maco_light`; guided by photos, `lifelike`; from a photo, `dream`, `accentuate`, "
        "`caricature`, `invert`. Change one with `method.KEY=VALUE`",
    )
    size: Any = key(None, "The size of a picture or a patch: `224` or `[height,width]`")
    steps: limits.Steps | None = key(None, "Steps in total, shared out over the stages")
    seed: limits.Seed = key(0, "Chooses the random numbers")
    images: Annotated[Text | None, TEXT] = key(
        None, "A photo, a folder of them, or a CSV file of their names and labels"
    )

    export: Annotated[Text | None, TEXT] = key(
        None, "A file to write: the model with its edits as `.pt2`, or the report as `.html`"
    )
    top: limits.Top = key(
        8, "Photos kept at each end, photos behind a circuit, or changed units to draw"
    )
    source: Annotated[Text | None, TEXT] = key(
        None, "The earlier layer that a circuit comes from, or that is split into concepts"
    )
    count: limits.ConceptCount = key(8, "Concepts for each class, unit or layer")
    workers: Annotated[limits.Workers, OR_AUTO] = key("auto", "Threads that decode photos")
    sheet: Flag = key(False, "Also export a contact sheet of each chosen layer")

    device: Text = key("auto", "`cuda`, `cuda:N`, `mps` or `cpu`")
    precision: Annotated[Precision, one_of(Precision)] = key(
        "auto", "What the steps run in: `fp32`, `bf16` or `fp16`"
    )
    batch_size: Annotated[limits.BatchSize, OR_AUTO] = key(
        "auto", "Pictures or photos that pass through the model at once"
    )
    out: Annotated[Text, TEXT] = key("outputs", "The gallery's folder. Open its `index.html`")
    name: Annotated[Text | None, TEXT] = key(
        None, "What the gallery calls this run's model. It changes no folder"
    )
    only: Annotated[Text | None, TEXT] = key(
        None, "`LAYER/KEY`: one stored unit of the selection, as in the commands on its pages"
    )
    shard: limits.Count = key(0, "Which of the `shards` this job does")
    shards: limits.Shards = key(1, "How many jobs share the selection")
    redo: Flag = key(False, "Do finished units again")
    dry_run: Flag = key(False, "Only print the plan")
    verbose: Flag = key(
        False, "Say which fast paths were taken or dropped, and show other libraries' logs"
    )

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, config: Mapping[str, object]) -> dict[str, object]:
        """Keys that start with _ are the user's own, for interpolation. A group may be empty."""
        empty = {x for x in ("input", "model_args") if config.get(x) is None}
        return {k: v for k, v in config.items() if str(k)[:1] != "_" and k not in empty}

    @field_validator("size")
    @classmethod
    def _within_limits(cls, size: Any) -> Any:
        if size is not None:
            limits.lengths("size", size)
        return size

    @property
    def layers(self) -> list[str]:
        return [self.layer] if isinstance(self.layer, str) else self.layer or []

    @property
    def task_keys(self) -> TaskKeys:
        return TASKS[self.task]

    def own(self, keys: type[S]) -> S:
        """These settings, typed as a feature's own keys."""
        assert isinstance(self, keys)
        return self

    def for_task(self, task: str) -> Settings:
        """These settings as another task reads them, for work that this one hands on to it."""
        usual = {name: x.default for name, x in KEYS.items() if not TASKS[task].reads(name)}
        if TASKS[task].draws_from_images:
            usual["images"] = self.images_to_draw_from
        return self.model_copy(update=usual | {"task": task})

    @property
    def images_to_draw_from(self) -> str | None:
        """The photos that a task scans serve its pictures only as a guide."""
        is_guided = self.method.get("photo") == "guide"
        return self.images if is_guided or self.task_keys.draws_from_images else None

    def changed(self) -> dict[str, Any]:
        """The keys whose values are not the defaults."""
        values = dict(self)
        return {name: values[name] for name, x in KEYS.items() if values[name] != x.default}

    def check_all_have_effect(self, typed: Collection[str], own_method: bool) -> None:
        """Refuse keys that are set and would be ignored.

        The tasks that only list or rebuild may be run on an experiment's file as it is, so there
        only the keys that are `typed` on the command line count.
        """
        changed, task = self.changed(), self.task_keys
        needs = {"k": "sae=", "photo": "box=", **task.needs}
        lacking = {name: x for name, x in needs.items() if x.partition("=")[0] not in changed}
        sums = [str(x) for name, x in changed.items() if SUM in KEYS[name].metadata]
        if not (self.directions or "direction(" in "".join(sums)):
            lacking["power"] = "directions="
        if own_method and not task.reads("method"):
            lacking["method"] = f"task={KEYS['task'].default}, or another that draws"
        for name in (x for x in changed if x in typed or task.shared >= STORING):
            # The other tasks compute in the model's own precision, which is usually this.
            if not task.reads(name) and name != "method" and changed[name] != "fp32":
                fault = (
                    f"is a key of task={', '.join(tasks_reading(name))}, not of task={self.task}"
                )
            elif name in lacking:
                fault = f"has no effect here without {lacking[name]}"
            else:
                continue
            advice = "Leave it out." if name in typed else "Take it out of the config file."
            raise FeatvizError(f"{name}= {fault}.", advice)


def tasks_reading(name: str) -> list[str]:
    return [task.name for task in TASKS.values() if task.reads(name)]


def defaults() -> dict[str, Any]:
    """As Hydra's config starts out. The method is added by its group."""
    values = {name: field.default for name, field in KEYS.items() if name != "method"}
    return values | {"input": dict(Input())}


def _keys_in_order() -> dict[str, FieldInfo]:
    own = [schema.model_fields for schema in _OWN_KEYS]
    names = [name for name in Settings.model_fields if not any(name in x for x in own)]
    for fields in own:
        place = names.index("sheet")
        for name, field in fields.items():
            marks = (names.index(x.key) + 1 for x in field.metadata if isinstance(x, After))
            place = next(marks, place)
            names.insert(place, name)
            place += 1
    return {name: Settings.model_fields[name] for name in names}


KEYS = _keys_in_order()
TEXT_KEYS = {name for name, field in KEYS.items() if TEXT in field.metadata}
