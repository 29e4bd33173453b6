"""The constructor's arguments that a checkpoint of Lightning has recorded."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from featviz.formats.unpickling import StandIn
from featviz.network import questions

_ALL_IN_ONE = "hparams_name"  # the argument that took them all, or "kwargs"


def recorded_arguments(content: Any) -> dict[str, Any]:
    if not isinstance(content, Mapping) or "hyper_parameters" not in content:
        return {}
    recorded, name = _plain(content["hyper_parameters"]), content.get(_ALL_IN_ONE)
    own = recorded if isinstance(recorded, dict) else {}
    # What took them all was a dict, a namespace or a config, and the file doesn't say which.
    return own | ({name: StandIn()} if name not in (None, "kwargs") else {})


def arguments_for(
    maker: Any, recorded: Mapping[str, Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that this class takes, and that the user hasn't given."""
    declared = inspect.signature(maker).parameters
    has_kwargs = any(x.kind is x.VAR_KEYWORD for x in declared.values())
    takes_all = has_kwargs and hasattr(maker, "save_hyperparameters")
    found = {
        name: value
        for name, value in recorded.items()
        if name not in given and (name in declared or (takes_all and name[:1] != "_"))
        if name not in declared or repr(declared[name].default) != repr(value)
    }
    if lost := [name for name, value in found.items() if _has_stand_in(value)]:
        questions.ask(
            f"the checkpoint's hyper_parameters set {', '.join(lost)} to an object that featviz "
            "can't rebuild.",
            f"Give it as it was in training, as in model_args.{lost[0]}=VALUE, or name a function",
            "that builds the model.",
        )
    return {name: value for name, value in found.items() if name not in lost}


def _plain(value: Any) -> Any:
    """With OmegaConf's nodes and the stand-ins for dictionaries as plain values."""
    while isinstance(value, StandIn) and vars(value).keys() & {"_content", "_val"}:
        value = vars(value).get("_content", vars(value).get("_val"))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _has_stand_in(value: Any) -> bool:
    items = list(value.values()) if isinstance(value, dict) else value
    if type(items) in (list, tuple):
        return any(map(_has_stand_in, items))
    return isinstance(value, StandIn)
