"""The model that the keys describe, and the one that it is compared with."""

from __future__ import annotations

import os
from pathlib import Path

import hydra
import torch

from featviz.cli.launchers import COMMAND
from featviz.cli.objective import Named
from featviz.cli.settings import Input, Settings
from featviz.errors import FeatvizError, log
from featviz.models import load
from featviz.models.origin import PRESETS
from featviz.network import Network, questions
from featviz.objectives import expressions
from featviz.objectives.removal import remove_terms
from featviz.records import facts
from featviz.store import is_own

_loaded: dict[str, Network] = {}  # the last model, for the next job of a sweep


def network_of(settings: Settings) -> Network:
    layouts = dict.fromkeys(settings.layers, settings.layout) if settings.layout else None
    if settings.layout and not layouts:
        raise FeatvizError("layout= describes a layer.", "Name it with layer=.")
    names = ["weights", "weights_key", "weights_skip", "model_args", "trust_pickle"]
    names += ["device", "precision", "labels", "label_order", "forward"]
    options = {name: getattr(settings, name) for name in names} | dict(settings.input)
    key = repr((os.environ.get(COMMAND), settings.model, options, layouts))
    if key not in _loaded:
        _loaded.clear()
        if "_target_" in repr(settings.model_args):
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(0)  # the same random weights at every run
                options["model_args"] = hydra.utils.instantiate(
                    settings.model_args, _convert_="all"
                )
        with questions.gathering():
            net = load(settings.model, layouts=layouts, **options)
            if questions.are_open() and settings.images:  # the photos may raise more
                net.check_input(net.photos(settings.images, is_own))
        _loaded[key] = net
        log.info(f"loaded {net.name} on {net.device}")
    net = _loaded[key]
    if settings.remove is None:
        return net
    listed = expressions.parse_list(settings.remove, Named(settings.out))
    with net.borrow():
        terms = [x for objective in listed for unit in objective.units(net) for x in unit.terms]
    edited = remove_terms(net, terms)
    log.info(f"removed: {edited.facts[facts.REMOVED].value}")
    return edited


def other_settings(settings: Settings) -> Settings:
    """The keys of the model that `against=` names."""
    against = settings.against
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
        changes["weights"] = settings.against_weights or ("none" if untrained else None)
    if settings.against_weights and changes.get("weights") != settings.against_weights:
        raise FeatvizError("against_weights= is for another model string.", "Leave it out.")
    skipped = settings.weights_skip if changes.get("weights") == against else ()
    return settings.model_copy(update=own | changes | {"weights_skip": skipped})


def _is_from_hub(model: str) -> bool:
    """Such a model brings its own weights and input."""
    return model in PRESETS or model.startswith(("timm:", "torchvision:", "hf:"))
