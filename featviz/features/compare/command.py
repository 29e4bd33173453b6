"""Builds `task=compare` from its keys, with the model that `against=` names."""

from __future__ import annotations

from pathlib import Path

from featviz.cli.job import Job
from featviz.cli.settings import Input, Settings
from featviz.errors import FeatvizError
from featviz.features.compare.analysis import shared_scan
from featviz.features.compare.keys import CompareKeys
from featviz.features.compare.task import CompareTask
from featviz.models.origin import PRESETS
from featviz.objectives import channel


def build(job: Job) -> list[CompareTask]:
    keys, against = job.settings, _other_settings(job.settings)
    try:
        other = job.network(against)
    except FeatvizError as error:
        advice = "Where that model is another class, against_weights= takes the place of weights=."
        raise FeatvizError(f"against={keys.own(CompareKeys).against}: {error}", advice) from error
    net = job.network()
    shared = [x.name for x in net.catalog.select("all") if x.name in other.probe.layers]
    if not (keys.layer or shared):
        raise FeatvizError(
            "the two models have no layer's name in common.", "Name one with layer=."
        )
    objective = channel(keys.layer or shared, "all" if keys.channel is None else keys.channel)
    scan = shared_scan(net, other, keys.images, keys.batch_size, False)
    requests = job.request(net), job.request(other)
    return [CompareTask(list(objective.units(net)), scan, *requests, keys.top)]


def _other_settings(settings: Settings) -> Settings:
    """The keys of the model that `against=` names."""
    keys = settings.own(CompareKeys)
    against = keys.against
    own = dict.fromkeys(["weights", "weights_key", "name", "label_order", "labels", "remove"])
    if against is None:
        raise FeatvizError(
            "task=compare needs a model to compare with.",
            "Add against=CHECKPOINT, against=pretrained, or another model, as in against=resnet50.",
        )
    changes: dict[str, object]
    if against == "pretrained":
        if not _is_from_hub(settings.model):
            raise FeatvizError(
                f"{settings.model} has no pretrained weights.", "Give against=CHECKPOINT."
            )
        arguments = {
            k: x for k, x in settings.model_args.items() if k not in ("num_classes", "num_labels")
        }
        changes = {"model_args": arguments}
    elif Path(against).expanduser().is_file() or not (against in PRESETS or ":" in against):
        is_whole = Path(settings.model).is_file() and not settings.model.endswith(".py")
        changes = {"model" if is_whole else "weights": against}
    else:
        changes = {"model": against, "model_args": {}, "forward": None, "layout": None}
        changes["input"] = Input() if _is_from_hub(against) else settings.input
        untrained = not _is_from_hub(against) and settings.weights == "none"
        changes["weights"] = keys.against_weights or ("none" if untrained else None)
    if keys.against_weights and changes.get("weights") != keys.against_weights:
        raise FeatvizError("against_weights= is for another model string.", "Leave it out.")
    skipped = settings.weights_skip if changes.get("weights") == against else ()
    return settings.model_copy(update=own | changes | {"weights_skip": skipped})


def _is_from_hub(model: str) -> bool:
    """Such a model brings its own weights and input."""
    return model in PRESETS or model.startswith(("timm:", "torchvision:", "hf:"))
