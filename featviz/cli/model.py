"""The model that the keys describe."""

from __future__ import annotations

import os

import hydra
import torch

from featviz.cli.launchers import COMMAND
from featviz.cli.objective import Named
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.models import load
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
