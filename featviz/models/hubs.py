"""Models from timm, torchvision and transformers. A cached one loads without the network."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import json
import logging
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError

from featviz.errors import FeatvizError, brief, causes_of, closest
from featviz.images.preparation import Preparation
from featviz.models.built import Built
from featviz.models.processors import measure_processor, unprocessed
from featviz.network import questions
from featviz.objectives.text_tower import HF_EXTRA, keep_origin

T = TypeVar("T")
_RESCALING = ("googlenet", "inception_v3")
_WHICH_FILES = ("revision", "subfolder", "cache_dir", "token")  # for every part of an hf: model


def from_timm(name: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    import timm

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

    model = _fetched(name, create) if pretrained else create()
    config, random = model.pretrained_cfg, []
    if pretrained and 0 < model.num_classes != config["num_classes"]:
        heads = config["classifier"]
        heads = [heads] if isinstance(heads, str) else heads
        random = [key for key in model.state_dict() if key.rpartition(".")[0] in heads]
    channels, *space = config["input_size"]
    size = arguments.get("img_size", space)
    shape = (arguments.get("in_chans", channels), *([size] * 2 if isinstance(size, int) else size))
    preparation, labels = Preparation.of_timm(config), _timms_labels(model)
    shown = config.get("architecture", "timm") if name.startswith("local-dir:") else name
    inputs = shape, (0, 1), config["mean"], config["std"]
    return Built(model, shown, f"timm:{name}", *inputs, labels, preparation, random=random)


def _timms_labels(model: Any) -> list[str] | None:
    from timm.data import ImageNetInfo, infer_imagenet_subset

    config = model.pretrained_cfg
    if isinstance(config.get("label_names"), list):
        return config["label_names"]
    if model.num_classes != config["num_classes"] or not (subset := infer_imagenet_subset(model)):
        return None
    info = ImageNetInfo(subset)
    detailed = (info.index_to_description(i, detailed=True) for i in range(info.num_classes()))
    return [label.split(":")[0] for label in detailed]  # each is "synonyms: definition"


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
        model = _fetched(name, lambda: builder(weights=known, **options))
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
        sides = getattr(transform, "fixed_size", None) or getattr(transform, "min_size", [side])
        shape = (3, sides[-1], sides[-1])
    mean, std = getattr(steps, "mean", 0.0), getattr(steps, "std", 1.0)
    labels = None if "num_classes" in arguments else known.meta.get("categories")
    return Built(model, name, f"torchvision:{name}", shape, (0, 1), mean, std, labels, preparation)


def from_transformers(repo: str, pretrained: bool, arguments: dict[str, Any]) -> Built:
    try:
        import transformers
    except ImportError as error:
        raise FeatvizError("hf: models need transformers.", HF_EXTRA) from error

    place = {key: x for key, x in arguments.items() if key in _WHICH_FILES}
    variant = {key: x for key, x in arguments.items() if key == "variant"}
    own = {key: x for key, x in arguments.items() if key not in place | variant}

    def create(offline: bool) -> tuple[Any, list[str]]:
        files = place | {"local_files_only": offline}
        config, unknown = transformers.AutoConfig.from_pretrained(
            repo, return_unused_kwargs=True, **files, **own
        )
        for key in (key for key in own if key in unknown):
            raise FeatvizError(f"the config of {repo} has no '{key}'.", closest(key, vars(config)))
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        if not pretrained:
            return kind(config) if kind else transformers.AutoModel.from_config(config), []
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = (kind or transformers.AutoModel).from_pretrained(
            repo, config=config, **options, **files, **variant
        )
        mismatched = (x if isinstance(x, str) else x[0] for x in report["mismatched_keys"])
        random = sorted([*report["missing_keys"], *mismatched])
        if any(key.startswith("pooler.") for key in random):  # it was saved without one
            model.pooler = None
        return model, random

    with _quiet(transformers):
        try:
            model, random = create(offline=True)
        except (OSError, AttributeError, ValueError, SafetensorError):
            model, random = _fetched(repo, lambda: create(offline=False))
        # transformers 5 keeps a file's 16 bits. precision= says what the steps run in.
        keep_origin(model.float(), place)
        config = getattr(model.config, "vision_config", model.config)
        processor = _processor(transformers, repo, place)
        inputs = measure_processor(processor, config) if processor else unprocessed(config)
    named = getattr(model.config, "id2label", None) or {}
    labels = [named[i] for i in sorted(named)] if named.get(0, "LABEL_0") != "LABEL_0" else None
    name = Path(repo).resolve().name if Path(repo).is_dir() else repo
    stable = {k: v for k, v in model.config.to_dict().items() if "version" not in k and k[0] != "_"}
    forward: Any = _image_tower if hasattr(model, "get_image_features") else None
    if hasattr(model, "get_image_embeddings"):
        forward = _image_embeddings
    if isinstance(getattr(config, "num_frames", None), int) and inputs["shape"]:
        channels, *space = inputs["shape"]
        inputs["shape"], forward = (channels, config.num_frames, *space), _frames_first
    return Built(
        model,
        name,
        stable,
        labels=labels,
        forward=forward,
        class_arguments=["num_labels"],
        random=random,
        has_processor=processor is not None,
        **inputs,
    )


def ask_about_rescaling(spec: str, arguments: dict[str, Any]) -> None:
    """Two of torchvision's models may rescale their input, and a state dict doesn't record it."""
    kind, _, name = spec.partition(":")
    if kind == "torchvision" and name.lower() in _RESCALING and "transform_input" not in arguments:
        questions.ask(
            f"a checkpoint doesn't record whether {name} rescales its input. Choose one:",
            "model_args.transform_input=true  (it was fine-tuned from torchvision's weights)",
            "model_args.transform_input=false  (it was trained from scratch)",
        )


def _processor(transformers: Any, repo: str, place: dict[str, Any]) -> Any:
    """The repository's image processor, which may lie beside its subfolders, or None."""
    places = [place, place | {"subfolder": ""}] if place.get("subfolder") else [place]
    for files, offline in itertools.product(places, (True, False)):
        with contextlib.suppress(OSError, ValueError):
            load = transformers.AutoImageProcessor.from_pretrained
            return load(repo, local_files_only=offline, **files)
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


def _fetched(name: str, create: Callable[[], T]) -> T:
    """Build a model from a hub's files or their cached copies, or say what stands in the way."""
    from huggingface_hub import constants, errors

    try:
        return create()
    except (TypeError, FeatvizError):
        raise
    except Exception as error:
        causes, failure = causes_of(error), f"can't download or load '{name}' ({brief(error)})."
        if any(isinstance(x, errors.GatedRepoError) for x in causes):
            raise FeatvizError(
                f"'{name}' is a gated repository.",
                "Ask for access on its page at huggingface.co, and log in: hf auth login",
            ) from error
        if any(isinstance(x, errors.RevisionNotFoundError) for x in causes):
            raise FeatvizError(failure, "Check model_args.revision.") from error
        damaged = SafetensorError, pickle.UnpicklingError, EOFError, json.JSONDecodeError
        if any(isinstance(x, damaged) or "PytorchStreamReader" in str(x) for x in causes):
            raise FeatvizError(
                f"a file of '{name}' is cut off or damaged ({brief(error)}).",
                "Copy it again, or delete the model's cached copy so that it is downloaded again.",
                f"The caches are {constants.HF_HUB_CACHE} and {torch.hub.get_dir()}.",
            ) from error
        raise FeatvizError(
            failure,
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
