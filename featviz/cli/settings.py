"""Every key of the command line: its type, default and meaning, and the tasks that read it.

Hydra's defaults, `--help` and the manual's table of keys are all made from this file.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from featviz import limits
from featviz.errors import FeatvizError
from featviz.schema import ONE_OR_MORE, OR_AUTO, Flag, Real, Schema, Text, checked, choice, one_of

Precision = Literal["auto", "fp32", "bf16", "fp16"]
# The tasks, by the groups of keys that they read.
_DRAWING = ("render", "circuits", "compare", "atlas", "concepts", "audit", "tuning")
_SCANNING = ("exemplars", "circuits")
_STUDYING = ("evaluate", "audit")
_JUDGING = ("triggers", *_STUDYING)  # a classifier, on photos
_RUNNING = tuple(dict.fromkeys((*_DRAWING, "gradients", *_SCANNING, *_JUDGING)))
_STORING, _WITH_MODEL = (*_RUNNING, "describe"), (*_RUNNING, "layers")
TASKS = (*_STORING, "layers", "gallery", "report")

# The keys that make the units something else than plain channels.
UNIT_KEYS: tuple[str, ...] = (
    "objective",
    "at",
    "directions",
    "token",
    "pool",
    "head",
    "text",
    "sae",
    "k",
)
UNIT_KEYS += ("box", "photo")


@dataclass(frozen=True)
class ReadBy:
    """The tasks that read a key, where not all do. Set for another, it is an error."""

    tasks: tuple[str, ...]
    needs: str | None = None  # it has no effect unless this key is set too


_TEXT = "text"  # marks a key whose value reaches featviz as it was typed
_MODEL, _STORE = ReadBy(_WITH_MODEL), ReadBy(_STORING)
_DRAW, _WHAT = ReadBy((*_DRAWING, "triggers")), ReadBy(("render",))
_UNITS = ReadBy(("render", *_SCANNING, "concepts", "tuning"))


def _key(default: Any, description: str) -> Any:
    return Field(default, description=description)


def _names(key: str) -> BeforeValidator:
    """For a key that takes one name, or a list of them."""

    def check(value: object) -> object:
        for name in value if isinstance(value, list) else [value] * (value is not None):
            checked(key, name, Text)
        return value

    return BeforeValidator(check)


def _label_texts(value: object) -> object:
    if isinstance(value, list):
        return [str(label) for label in value]
    return checked("labels", value, Text | None)


class Input(Schema):
    shape: Any = _key(None, "One input's shape, such as `[1,64,64]`")
    range: Any = _key(None, "The values of black and white, such as `[0,255]`")
    mean: Any = _key(None, "Subtracted next: a number, one for each channel, or a `.npy` image")
    std: Any = _key(None, "What the input is then divided by, in the same forms")
    crop: Any = _key(
        None, "The share of a resized photo that is kept, such as `0.875`, or `squash`"
    )
    interpolation: Any = _key(
        None, "How photos are resized: `bilinear`, `bicubic`, `lanczos` or `nearest`"
    )


class Settings(Schema):
    task: Annotated[str, BeforeValidator(lambda name: choice("task", name, TASKS))] = _key(
        "render", ", ".join(f"`{name}`" for name in TASKS)
    )

    model: Annotated[Text, _MODEL, _TEXT] = _key(
        "resnet18",
        "`resnet18`, `resnet50`, `vit`, `glyphs` (no download), `timm:NAME`, `torchvision:NAME`, "
        "`hf:REPO`, `file.py:Name` or `package.module:Name`",
    )
    weights: Annotated[str | list[str] | None, _names("weights"), _MODEL, _TEXT] = _key(
        None, "A checkpoint file, `none` for random weights, or `[a.pt,b.pt]` for their ensemble"
    )
    weights_key: Annotated[Text | None, _MODEL, _TEXT] = _key(
        None, "Which of the checkpoint's networks to load, such as `teacher` or `ema`"
    )
    weights_skip: Annotated[tuple[Text, ...], ONE_OR_MORE, _MODEL] = _key(
        (), "Modules in the checkpoint that the model does without, such as `[projector]`"
    )
    model_args: Annotated[dict[str, Any], _MODEL] = _key(
        {}, "The constructor's arguments, as `model_args.NAME=VALUE`"
    )
    trust_pickle: Annotated[Flag, _MODEL] = _key(
        False, "Let the checkpoint run code, as a whole pickled model must"
    )
    labels: Annotated[str | list[str] | None, BeforeValidator(_label_texts), _MODEL, _TEXT] = _key(
        None, "The classes' names: a file, a list, or a folder with a subfolder for each"
    )
    label_order: Annotated[Text | None, _MODEL] = _key(
        None, "How labels with numbers are sorted: `numbers`, `text` or `lines`"
    )
    forward: Annotated[Text | None, _MODEL, _TEXT] = _key(
        None, "A method's name, `channels_last`, or `file.py:function(model, inputs)`"
    )
    layout: Annotated[Text | None, _MODEL, _TEXT] = _key(
        None, "The chosen layers' axes, such as `BTC`, where they can't be told"
    )
    remove: Annotated[Text | None, ReadBy((*_WITH_MODEL, "describe")), _TEXT] = _key(
        None, "Units to switch off first, such as `channel(conv4,3)+head(blocks.2.attn,0-1)`"
    )
    input: Annotated[Input, _MODEL] = Input()

    layer: Annotated[str | list[str] | None, _names("layer")] = _key(
        None, "A name, `relu@1` for a second call, `output`, a list, a glob, or `all`"
    )
    channel: Annotated[Any, ReadBy(tuple(x for x in TASKS if x not in ("atlas", "layers")))] = _key(
        None, "`7`, `0-15`, `0,3,9`, `all`, or a class label"
    )
    objective: Annotated[Text | None, _UNITS, _TEXT] = _key(
        None,
        "`channel`, `neuron`, `layer`, `direction`, or a sum such as "
        "`channel(conv4,3) - 0.5*neuron(conv3,7)`",
    )
    at: Annotated[Any, _UNITS] = _key(None, "A neuron's position, in place of the centre")
    directions: Annotated[Text | None, _UNITS, _TEXT] = _key(
        None, "A `.npy`, `.pt` or `.safetensors` file of vectors. `channel` picks its rows"
    )
    power: Annotated[Real, _UNITS] = _key(0, "The power of the cosine in a direction's score")
    token: Annotated[Text | None, _UNITS] = _key(None, "`cls` reads the class token alone")
    pool: Annotated[Text | None, _UNITS] = _key(None, "`max` reads the strongest position or query")
    head: Annotated[Any, _UNITS] = _key(
        None, "Heads of the attention module `layer`: `2`, `0-5` or `all`"
    )
    text: Annotated[Text | None, _UNITS, _TEXT] = _key(None, "A prompt, for a CLIP-like model")
    sae: Annotated[Text | None, _UNITS, _TEXT] = _key(
        None, "A sparse autoencoder's file or folder. `channel` picks its features"
    )
    k: Annotated[limits.Count | None, ReadBy(_UNITS.tasks, "sae")] = _key(
        None, "How many features its TopK keeps, where the file doesn't say"
    )
    box: Annotated[Any, _UNITS] = _key(
        None, "A part of one photo to search by: `[top,left,bottom,right]`, from 0 to 1"
    )
    photo: Annotated[Text | None, ReadBy(_UNITS.tasks, "box"), _TEXT] = _key(
        None, "The photo of that `box`, where `images` are the photos to search"
    )
    variants: Annotated[limits.SeriesLength, _WHAT] = _key(1, "Different pictures of each unit")
    diversity: Annotated[Real, ReadBy(("render",), "variants")] = _key(
        1.0, "How hard the variants are pushed apart"
    )
    towards: Annotated[Text | None, _WHAT, _TEXT] = _key(
        None, "An objective to interpolate to, such as `channel(conv4,9)`"
    )
    frames: Annotated[limits.SeriesLength, ReadBy(("render",), "towards")] = _key(
        5, "The length of that series"
    )
    minimize: Annotated[Flag, _WHAT] = _key(False, "Draw what lowers the score")

    method: dict[str, Any] = _key(
        {},
        "`pyramid` (the default), `natural`, `cppn`, `mei`, `classic`, `fourier`, `maco`, "
        "`maco_light`; guided by photos, `lifelike`; from a photo, `dream`, `accentuate`, "
        "`caricature`, `invert`. Change one with `method.KEY=VALUE`",
    )
    size: Annotated[Any, ReadBy(tuple(x for x in _RUNNING if x != "evaluate"))] = _key(
        None, "The size of a picture or a patch: `224` or `[height,width]`"
    )
    steps: Annotated[limits.Steps | None, _DRAW] = _key(
        None, "Steps in total, shared out over the stages"
    )
    seed: Annotated[limits.Seed, ReadBy((*_DRAW.tasks, "gradients"))] = _key(
        0, "Chooses the random numbers"
    )
    norm: Annotated[Real | None, _WHAT] = _key(
        None, "The budget of `method=mei`: its distance from mid-gray, in the model's units"
    )
    mask: Annotated[Text | None, _WHAT, _TEXT] = _key(
        None, "For `method=mei`: a `.npy` file or an image, with 0 where it stays gray"
    )
    gray: Annotated[Flag, _WHAT] = _key(False, "Draw without colour")
    transparency: Annotated[Flag, _WHAT] = _key(
        False, "Also save each picture with the parts that don't matter faded out"
    )
    animate: Annotated[Flag, _WHAT] = _key(False, "Also save each optimization as a GIF")
    images: Annotated[Text | None, ReadBy(tuple(x for x in _STORING if x != "tuning")), _TEXT] = (
        _key(None, "A photo, a folder of them, or a CSV file of their names and labels")
    )

    validation: Annotated[Text | None, ReadBy(_STUDYING), _TEXT] = _key(
        None, "Photos to evaluate and to test fixes on, which take no part in finding anything"
    )
    export: Annotated[Text | None, ReadBy(("evaluate", "report")), _TEXT] = _key(
        None, "A file to write: the model with its edits as `.pt2`, or the report as `.html`"
    )
    guided: Annotated[Flag, ReadBy(("gradients",))] = _key(False, "Guided backprop")
    smooth: Annotated[limits.Samples, ReadBy(("gradients",))] = _key(0, "SmoothGrad samples")
    top: Annotated[limits.Top, ReadBy((*_SCANNING, "compare"))] = _key(
        8, "Photos kept at each end, photos behind a circuit, or changed units to draw"
    )
    source: Annotated[Text | None, ReadBy(("circuits", "concepts", *_STUDYING)), _TEXT] = _key(
        None, "The earlier layer that a circuit comes from, or that is split into concepts"
    )
    count: Annotated[limits.ConceptCount, ReadBy(("concepts", *_STUDYING))] = _key(
        8, "Concepts for each class, unit or layer"
    )
    workers: Annotated[
        limits.Workers, OR_AUTO, ReadBy((*_SCANNING, "atlas", "concepts", *_JUDGING))
    ] = _key("auto", "Threads that decode photos")
    words: Annotated[Text | None, ReadBy(("describe",)), _TEXT] = _key(
        None, "A file of words, one a line, in place of featviz's own"
    )
    describer: Annotated[Text | None, ReadBy(("describe",)), _TEXT] = _key(
        None, "A CLIP-like model of transformers, in place of `google/siglip-base-patch16-224`"
    )
    against: Annotated[Text | None, ReadBy(("compare",)), _TEXT] = _key(
        None, "A checkpoint of the same model, `pretrained`, or another model string"
    )
    against_weights: Annotated[Text | None, ReadBy(("compare",), "against"), _TEXT] = _key(
        None, "The checkpoint of that other model"
    )
    grid: Annotated[limits.Grid, ReadBy(("atlas",))] = _key(10, "Cells along each side of an atlas")
    sheet: Annotated[Flag, ReadBy(("gallery",))] = _key(
        False, "Also export a contact sheet of each chosen layer"
    )

    device: Annotated[Text, ReadBy((*_WITH_MODEL, "describe"))] = _key(
        "auto", "`cuda`, `cuda:N`, `mps` or `cpu`"
    )
    precision: Annotated[Precision, one_of(Precision), _DRAW] = _key(
        "auto", "What the steps run in: `fp32`, `bf16` or `fp16`"
    )
    batch_size: Annotated[
        limits.BatchSize, OR_AUTO, ReadBy(tuple(dict.fromkeys((*_DRAWING, *_SCANNING, *_JUDGING))))
    ] = _key("auto", "Pictures or photos that pass through the model at once")
    out: Annotated[Text, ReadBy((*_STORING, "gallery", "report")), _TEXT] = _key(
        "outputs", "The gallery's folder. Open its `index.html`"
    )
    name: Annotated[Text | None, _STORE, _TEXT] = _key(
        None, "What the gallery calls this run's model. It changes no folder"
    )
    only: Annotated[Text | None, _STORE, _TEXT] = _key(
        None, "`LAYER/KEY`: one stored unit of the selection, as in the commands on its pages"
    )
    shard: Annotated[limits.Count, _STORE] = _key(0, "Which of the `shards` this job does")
    shards: Annotated[limits.Shards, _STORE] = _key(1, "How many jobs share the selection")
    redo: Annotated[Flag, _STORE] = _key(False, "Do finished units again")
    dry_run: Annotated[Flag, _STORE] = _key(False, "Only print the plan")
    verbose: Flag = _key(
        False, "Say which fast paths were taken or dropped, and show other libraries' logs"
    )

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, config: Mapping[str, object]) -> dict[str, object]:
        """Keys that start with _ are the user's own, for interpolation. A group may be empty."""
        empty = {key for key in ("input", "model_args") if config.get(key) is None}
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
    def draws(self) -> bool:
        return self.task in _DRAWING

    def for_task(self, task: str) -> Settings:
        """These settings as another task reads them, for work that this one hands on to it."""
        unread = [key for key, _ in self if (use := read_by(key)) and task not in use.tasks]
        is_guided = self.method.get("photo") == "guide"
        unread += ["images"] * (task == "render" and self.task != "render" and not is_guided)
        usual = {key: Settings.model_fields[key].default for key in unread}
        return self.model_copy(update=usual | {"task": task})

    def changed(self) -> dict[str, Any]:
        """The keys whose values are not the defaults."""
        return {k: v for k, v in self if v != Settings.model_fields[k].default}

    def check_all_have_effect(self, typed: Collection[str], own_method: bool) -> None:
        """Refuse keys that are set and would be ignored.

        The tasks that only list or rebuild may be run on an experiment's file as it is, so there
        only the keys that are `typed` on the command line count.
        """
        changed = self.changed()
        has_direction = self.directions or "direction(" in f"{self.objective}{self.towards}"
        lacking = {
            "method": own_method and not self.draws and "task=render, or another that draws",
            "power": not has_direction and "directions=",
            "seed": self.task == "gradients" and not self.smooth and "smooth=",
            "layer": self.task == "gallery" and not self.sheet and "sheet=true",
            "channel": self.task == "gallery" and not self.sheet and "sheet=true",
        }
        for key in (x for x in changed if x in typed or self.task in _STORING):
            use, needs = read_by(key), lacking.get(key)
            if use and use.needs and use.needs not in changed:
                needs = f"{use.needs}="
            # The other tasks compute in the model's own precision, which is usually this.
            if use and self.task not in use.tasks and changed[key] != "fp32":
                fault = f"is a key of task={', '.join(use.tasks)}, not of task={self.task}"
            elif needs:
                fault = f"has no effect here without {needs}"
            else:
                continue
            advice = "Leave it out." if key in typed else "Take it out of the config file."
            raise FeatvizError(f"{key}= {fault}.", advice)


def read_by(key: str) -> ReadBy | None:
    return next((x for x in Settings.model_fields[key].metadata if isinstance(x, ReadBy)), None)


def defaults() -> dict[str, Any]:
    """As Hydra's config starts out. The method is added by its group."""
    values = {key: field.default for key, field in Settings.model_fields.items() if key != "method"}
    return values | {"input": dict(Input())}


TEXT_KEYS = {key for key, field in Settings.model_fields.items() if _TEXT in field.metadata}
