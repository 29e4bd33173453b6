"""Models from timm, torchvision and transformers. A cached one loads without the network."""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from featviz.errors import FeatvizError, brief, closest, warn
from featviz.images.photos import Preparation
from featviz.models.built import Built
from featviz.models.processors import measure_processor, unprocessed
from featviz.network.text import HF_EXTRA

T = TypeVar("T")
_RESCALING = ("googlenet", "inception_v3")


def from_timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not timm.is_model(name):
        raise FeatvizError(f"timm has no model '{name}'.", closest(name, timm.list_models()))
    options = dict(arguments)
    if pretrained and timm.is_model(name):
        known = timm.models.get_pretrained_cfg(name)
        if not known.has_weights:
            raise FeatvizError(
                f"timm has no weights for '{name}'.", "Add weights=FILE or weights=none."
            )
        if file := _cached(known.hf_hub_id, "model.safetensors"):
            options.setdefault("pretrained_cfg_overlay", {"file": file, "custom_load": False})

    def create() -> Any:
        return timm.create_model(name, pretrained=pretrained, **options)

    cached = not pretrained or "pretrained_cfg_overlay" in options
    model = create() if cached else _download(name, create)
    config = model.pretrained_cfg
    if pretrained and 0 < arguments.get("num_classes", 0) != config["num_classes"]:
        warn(f"with another num_classes, the head of {name} has random weights.")
    channels, *space = config["input_size"]
    size = arguments.get("img_size", space)
    shape = (arguments.get("in_chans", channels), *([size] * 2 if isinstance(size, int) else size))
    labels = config.get("label_names")
    if not isinstance(labels, list):
        subset = (
            infer_imagenet_subset(model) if model.num_classes == config["num_classes"] else None
        )
        labels = None
        if subset:
            info = ImageNetInfo(subset)
            labels = [
                info.index_to_description(i, detailed=True) for i in range(info.num_classes())
            ]
            # The detailed form is "synonyms: definition".
            labels = [label.split(":")[0] for label in labels]
    mean, std = (
        v if len(v) == shape[0] else sum(v) / len(v) for v in (config["mean"], config["std"])
    )
    squash = config.get("crop_mode") == "squash"
    preparation = Preparation(config.get("crop_pct", 0.875), config["interpolation"], squash)
    return Built(model, name, f"timm:{name}", shape, (0, 1), mean, std, labels, preparation)


def from_torchvision(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise FeatvizError(
            f"torchvision has no model '{name}'.", closest(name, models.list_models())
        )
    options, versions = dict(arguments), models.get_model_weights(name)
    known = versions[options.pop("weights", "DEFAULT")]
    builder = models.get_model_builder(name)
    if name in _RESCALING and not pretrained:
        options.setdefault("init_weights", True)
    if not pretrained and "weights_backbone" in inspect.signature(builder).parameters:
        options.setdefault("weights_backbone", None)
    if pretrained:
        model = _download(name, lambda: builder(weights=known, **options))
    else:
        model = builder(weights=None, **options)
    steps = known.transforms()
    crop, resized = getattr(steps, "crop_size", None), getattr(steps, "resize_size", None)
    side = (crop or resized or [224])[0]
    interpolation = getattr(getattr(steps, "interpolation", None), "value", "bilinear")
    # The margin keeps int(side / share) from landing just under the resize size.
    preparation = Preparation(side / (resized[0] + 1e-6) if resized else 1.0, interpolation)
    shape = (3, 16, *crop) if crop and len(crop) == 2 else (3, side, side)
    if transform := getattr(model, "transform", None):  # a detector resizes its input itself
        side = (getattr(transform, "fixed_size", None) or getattr(transform, "min_size", [side]))[
            -1
        ]
        shape = (3, side, side)
    mean, std = getattr(steps, "mean", 0.0), getattr(steps, "std", 1.0)
    labels = None if "num_classes" in arguments else known.meta.get("categories")
    return Built(model, name, f"torchvision:{name}", shape, (0, 1), mean, std, labels, preparation)


def from_transformers(repo: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    try:
        import transformers
    except ImportError as error:
        raise FeatvizError("hf: models need transformers.", HF_EXTRA) from error

    def create(offline: bool) -> Any:
        config = transformers.AutoConfig.from_pretrained(
            repo, local_files_only=offline, **arguments
        )
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        if not pretrained:
            return kind(config) if kind else transformers.AutoModel.from_config(config)
        model, report = (kind or transformers.AutoModel).from_pretrained(
            repo, config=config, local_files_only=offline, output_loading_info=True
        )
        if missing := sorted(report["missing_keys"]):
            warn(f"{repo} lacks weights for {', '.join(missing[:4])}; those layers are random.")
        return model

    with _quiet(transformers):
        try:
            model = create(offline=True)
        except (OSError, AttributeError):
            model = _download(repo, lambda: create(offline=False))
        config = getattr(model.config, "vision_config", model.config)
        processor = _processor(transformers, repo)
        inputs = measure_processor(processor, config) if processor else unprocessed(config)
    named = getattr(model.config, "id2label", None) or {}
    labels = [named[i] for i in sorted(named)] if named.get(0, "LABEL_0") != "LABEL_0" else None
    name = Path(repo).resolve().name if Path(repo).is_dir() else repo
    stable = {k: v for k, v in model.config.to_dict().items() if "version" not in k and k[0] != "_"}
    forward: Any = _image_tower if hasattr(model, "get_image_features") else None
    if hasattr(model, "get_image_embeddings"):
        forward = _image_embeddings
    if isinstance(getattr(config, "num_frames", None), int):
        channels, *space = inputs["shape"]
        inputs["shape"], forward = (channels, config.num_frames, *space), _frames_first
    return Built(
        model,
        name,
        stable,
        labels=labels,
        forward=forward,
        class_arguments=["num_labels"],
        **inputs,
    )


def for_fine_tune(spec: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments, with what a hub's pretrained weights set but a state dict doesn't keep."""
    kind, _, name = spec.partition(":")
    if kind != "torchvision" or name not in _RESCALING or "transform_input" in arguments:
        return arguments
    warn(
        f"{name} is built with transform_input=true, as its pretrained weights and their "
        "fine-tunes need. If it was trained from scratch, set model_args.transform_input=false."
    )
    return arguments | {"transform_input": True}


def _processor(transformers: Any, repo: str) -> Any:
    for offline in (True, False):
        try:
            return transformers.AutoImageProcessor.from_pretrained(repo, local_files_only=offline)
        except (OSError, ValueError) as error:
            reason = brief(error)
    warn(
        f"{repo} has no image processor ({reason}); set input.mean and input.std if it needs them."
    )
    return None


def _frames_first(model: Any, inputs: Any) -> Any:
    return model(inputs.transpose(1, 2))


def _image_embeddings(model: Any, inputs: Any) -> Any:
    return model.get_image_embeddings(inputs)


def _image_tower(model: Any, inputs: Any) -> Any:
    return model.get_image_features(pixel_values=inputs)


def _cached(repo: str | None, file: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo, file) if repo else None
    return path if isinstance(path, str) else None


def _download(name: str, create: Callable[[], T]) -> T:
    try:
        return create()
    except TypeError:
        raise
    except Exception as error:
        raise FeatvizError(
            f"can't download or load '{name}' ({brief(error)}).",
            "Check its name and your connection, or give a local checkpoint with weights=FILE.",
            "To try featviz with no download: python -m featviz model=glyphs channel=A,B,C",
        ) from error


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    switches = transformers.utils.logging
    level, bars = switches.get_verbosity(), switches.is_progress_bar_enabled()
    switches.set_verbosity(logging.ERROR)
    switches.disable_progress_bar()
    try:
        yield
    finally:
        switches.set_verbosity(level)
        if bars:
            switches.enable_progress_bar()
