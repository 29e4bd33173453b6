"""`load`: build the model, apply the user's overrides, and ask about what stays unknown."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from featviz import limits
from featviz.errors import FeatvizError, log
from featviz.images.preparation import Preparation
from featviz.models import user_code
from featviz.models.built import Built
from featviz.models.folder_order import few_of_each, order_folders
from featviz.models.labels import ORDERS, Numbered, in_order, read_numbered
from featviz.models.origin import Origin
from featviz.models.random_weights import ask_if_used
from featviz.network import Network, questions
from featviz.network.borrow import plain_torch, set_mode, unwrap
from featviz.network.devices.choice import PRECISIONS, choose_device
from featviz.network.ensembles import ensemble
from featviz.network.inputs import PerInput
from featviz.records import facts
from featviz.records.facts import ASSUMED, GIVEN, MEASURED, STATED, Fact
from featviz.records.privacy import publishable
from featviz.schema import choice


def load(
    model: str | os.PathLike[str] = "resnet18",
    *,
    weights: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    model_args: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    shape: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    mean: PerInput | None = None,
    std: PerInput | None = None,
    crop: float | str | None = None,
    interpolation: str | None = None,
    labels: str | os.PathLike[str] | Sequence[str] | None = None,
    forward: str | Callable[..., Any] | None = None,
    layouts: Mapping[str, str] | None = None,
    trust_pickle: bool = False,
    weights_key: str | None = None,
    weights_skip: str | Sequence[str] = (),
    label_order: str | None = None,
) -> Network:
    """Build a model by its name, with its own preprocessing and labels where it has some.

    Whatever can't be told from the model is asked, all in one error. In a notebook, the result
    shows what is known, and on what basis.

    Args:
        model: A preset (`resnet18`, `resnet50`, `vit`, `glyphs`), `timm:NAME`,
            `torchvision:NAME`, `hf:REPO`, `file.py:Name` or `package.module:Name`.
        weights: A checkpoint file, or `"none"` for random weights. By default, the model's own.
            A list of files gives their `ensemble`.
        model_args: Arguments for the model's constructor.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: What the steps run in: `auto`, `fp32`, `bf16` or `fp16`.
        shape: One input's shape, `(channels, *space)`, in place of the model's own.
        range: The values of black and white, in place of the model's own.
        mean: What is subtracted from the input, in place of the model's own.
        std: What the input is then divided by, in place of the model's own.
        crop: The share of a resized photo that is kept, or `"squash"`, in place of the model's own.
        interpolation: How photos are resized: `bilinear`, `bicubic`, `lanczos` or `nearest`.
        labels: The classes' names in order, a file of them, or a folder with one for each.
        forward: A method's name, a function `(module, inputs)`, `file.py:function`, or
            `channels_last`.
        layouts: Maps layer names or globs to layouts such as `"BTC:1"`.
        trust_pickle: Let the checkpoint run code as it loads, which a whole pickled model needs.
        weights_key: Which of the checkpoint's networks to load, such as `"teacher"` or `"ema"`.
        weights_skip: Modules in the checkpoint that the model does without, such as `"projector"`.
        label_order: How labels with numbers are sorted: `numbers`, `text` or `lines`.
    """
    if isinstance(weights, Sequence) and not isinstance(weights, str):
        arguments = {name: x for name, x in locals().items() if name != "weights"}
        return ensemble([load(weights=one, **arguments) for one in weights])
    if not isinstance(model, str | os.PathLike):
        raise FeatvizError(
            f"load() takes a model's name, not {type(model).__name__}.",
            "Wrap a module with fv.Network(module, shape=...).",
        )
    if not isinstance(model_args or {}, Mapping):
        raise FeatvizError("model_args must map names to values, as in model_args.num_classes=10.")
    limits.nesting("model_args", model_args)
    Preparation().given(crop, interpolation)  # a mistake shows before any download
    chosen = choose_device(device)
    choice("precision", precision, ["auto", *PRECISIONS])
    numbered = read_numbered(labels) if isinstance(labels, str | os.PathLike) else None
    if label_order is not None and choice("label_order", label_order, ORDERS) and not numbered:
        raise FeatvizError("label_order sorts a file of labels.", "Add labels=FILE.")
    if isinstance(forward, str) and ":" in forward:
        forward = user_code.find(forward)[0]
    spec, is_scaled = os.fspath(model), any(x is not None for x in (range, mean, std))
    skipped = [weights_skip] if isinstance(weights_skip, str) else list(weights_skip)
    with questions.gathering():
        with plain_torch():
            origin = Origin(
                spec, weights, weights_key, skipped, trust_pickle, dict(model_args or {})
            )
            built = origin.built
            set_mode(unwrap(built.module), training=False)
        if built.mean is None and spec.startswith("hf:") and not (is_scaled or origin.is_random):
            questions.ask(
                f"{built.name} comes without an image processor, so its input is unknown.",
                "Give the normalization of its training, such as input.mean=0.5 input.std=0.5,",
                "or input.mean=0 input.std=1 for none.",
            )
        if not is_scaled and (stored := origin.stored_normalization()):
            questions.ask(
                "the checkpoint has a mean and a deviation beside the model's weights.",
                f"If its input was normalized with them, add {stored}",
                "If it wasn't, give input.mean and input.std as they were, such as 0 and 1.",
            )
        own_shape = built.shape if shape is None else shape
        net = Network(
            built.module,
            own_shape,
            range=built.range if range is None else range,
            mean=_for_channels(built.mean, own_shape) if mean is None else mean,
            std=_for_channels(built.std, own_shape) if std is None else std,
            device=chosen,
            precision=precision,
            labels=None if isinstance(labels, str | os.PathLike) else labels,
            forward=forward or built.forward,
            layouts=layouts,
        )
        with plain_torch():
            net.settle()
        origin.describe(net)
        own = dataclasses.replace(built.preparation, keeps_fitting=shape is not None)
        net.preparation = own.given(crop, interpolation, range)
        net.normalize = dataclasses.replace(
            net.normalize, reversed_channels=built.reversed_channels
        )
        given = {
            facts.SHAPE: shape is not None,
            facts.SCALE: is_scaled,
            facts.PHOTOS: crop is not None,
        }
        _describe_input(net, built, origin.file is not None, given)
        ask_if_used(net, built)
        if numbered is not None:
            _label(net, Path(str(labels)), numbered, label_order)
        if questions.are_open():
            net.check_input()
    if not questions.are_open():
        _log_facts(net, origin.file, weights)
    return net


def _log_facts(net: Network, file: Path | None, typed: object) -> None:
    for topic, fact in net.facts.items():
        line = f"{topic.lower()}: {fact.value} ({fact.basis})"
        if topic == facts.PHOTOS and fact.basis == ASSUMED:
            line += ". input.crop= changes that"
        if topic == facts.WEIGHTS and file:  # the console may name it in full
            line = line.replace(publishable("weights", file), str(typed))
        log.info(line)


def _describe_input(
    net: Network, built: Built, is_fine_tune: bool, given: Mapping[str, bool]
) -> None:
    """Note what the model's source knows of its input. A fine-tune may have been fed otherwise."""
    source = (MEASURED, "on its processor") if built.has_processor else (STATED, "")
    if is_fine_tune:
        source = ASSUMED, "as for the pretrained model"
    knows_scale = built.range is not None or built.mean is not None
    if built.shape and not given[facts.SHAPE]:
        net.facts[facts.SHAPE] = Fact(net.facts[facts.SHAPE].value, *source)
    if knows_scale and not given[facts.SCALE]:
        net.facts[facts.SCALE] = Fact(net.normalize.summary(), *source)
    if built.labels and not net.labels:
        net.facts[facts.LABELS] = Fact(f"{len(built.labels):,} names", *source)
    if len(net.shape) == 3:
        basis = (GIVEN, "") if given[facts.PHOTOS] else source if knows_scale else (ASSUMED, "")
        net.facts[facts.PHOTOS] = Fact(net.preparation.summary(net.shape[1:]), *basis)


def _label(net: Network, source: Path, numbered: Numbered, order: str | None) -> None:
    shown = f"names from {publishable('labels', source)}"
    if (folder := source.expanduser()).is_dir():
        net.labels, basis, evidence = order_folders(net, folder, list(numbered.values()), order)
        if any(x.basis == ASSUMED for topic, x in net.facts.items() if topic != facts.PHOTOS):
            net.training_photos = net.photos(folder, few_of_each(folder, net.labels))
    else:
        from_zero = sorted(numbered) == list(range(len(numbered)))
        with net.borrow():
            classes = None if from_zero else net.catalog.logits().channels
        numbers = in_order(numbered, classes, order)
        net.labels = [numbered.get(number, f"class {number}") for number in numbers]
        basis = ASSUMED if order is None and numbers != sorted(numbers, key=str) else GIVEN
        net.label_numbers, evidence = numbers, f"in the order of {order or 'numbers'}"
    net.facts[facts.LABELS] = Fact(f"{len(net.labels):,} {shown}", basis, evidence)


def _for_channels(values: Any, shape: Any) -> Any:
    """A hub's RGB statistics, averaged for a model that was rebuilt with other channels."""
    differs = isinstance(values, Sequence) and isinstance(shape, Sequence) and shape
    return sum(values) / len(values) if differs and len(values) != shape[0] else values
