"""The commands on a unit's page, from the settings that differ from the defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from featviz import methods
from featviz.cli.arguments import spelled
from featviz.cli.keys import MODEL, UNIT_KEYS
from featviz.cli.objective import is_expression
from featviz.cli.settings import Settings
from featviz.formats import shell
from featviz.network import Network
from featviz.records.privacy import publishable
from featviz.runner.destination import Commands
from featviz.runner.task import Target, Task

_LEFT_OUT = {"layer", "channel", "method", "shard", "shards", "redo", "dry_run", "device", "only"}
_LEFT_OUT |= {"batch_size", "workers", "verbose"}


def commands_for(settings: Settings, task: Task[Any], own: Sequence[Task[Any]]) -> Commands:
    """The commands of the run that a task fills. `own` are the tasks that the user asked for."""
    net = task.live_net
    if task not in own:
        settings = settings.model_copy(update={"source": None})
    of_model = _model_command(settings, net) if net else None
    if task.kind.has_own_page:
        whole = whole_command(settings.model_copy(update={"export": None}), net)
        return Commands(lambda target: whole, of_model)
    if task not in own and any(x.finds_units for x in own):
        return Commands(functools.partial(_command_by_title, settings, task), of_model)
    # A run that is handed work holds plain channels too, whatever objective the keys describe.
    plain = settings if task in own else settings.model_copy(update=dict.fromkeys(UNIT_KEYS))
    of_unit, of_channel = (_command_maker(x, task) for x in (settings, plain))
    return Commands(lambda x: of_channel(x) if x.key.isdigit() else of_unit(x), of_model)


def whole_command(settings: Settings, net: Network | None) -> str:
    """For a task whose one record is all that it makes."""
    selection = (f"{key}={publishable(key, x)}" for key, x in _selection(settings).items())
    return shell.command([*_words(settings, net), *selection])


def _command_by_title(settings: Settings, task: Task[Any], target: Target) -> str:
    changes = dict.fromkeys(["channel", *UNIT_KEYS]) | {"objective": target.title.replace(" ", "")}
    if not settings.layout:
        changes["layer"] = None
    return _command_maker(settings.model_copy(update=changes), task)(target)


def _command_maker(settings: Settings, task: Task[Any]) -> Callable[[Target], str]:
    """A function that gives the command that makes one unit again, in the same folder."""
    words, as_typed = _words(settings, task.live_net), _selection(settings)
    # A layout is part of the folder's hash, together with the names that it was given for.
    pinned = settings.layout is not None and as_typed.get("layer")

    def command(target: Target) -> str:
        chosen: dict[str, object] = {"layer": target.layer, "channel": target.index}
        is_channel = target.key.isdigit()
        if not is_channel:
            chosen = dict(as_typed)
        elif is_expression(settings.objective):
            chosen = {}
        chosen |= task.command_keys(target)
        if pinned:
            chosen["layer"] = pinned
        if not is_channel or pinned not in (False, None, target.layer) or not chosen:
            chosen["only"] = f"{target.layer}/{target.key}"
        given = (key for key in ("layer", "channel", "only") if chosen.get(key) is not None)
        return shell.command([*words, *(f"{key}={publishable(key, chosen[key])}" for key in given)])

    return command


def _model_command(settings: Settings, net: Network) -> str:
    """The start of a command for the same model and folder, to which a page adds a task."""
    kept = {key: value for key, value in settings if key in {*MODEL, "out", "name"} - {"layout"}}
    return shell.command(_words(Settings(**kept), net, with_method=False))


def _words(settings: Settings, net: Network | None, *, with_method: bool = True) -> list[str]:
    changed = {key: value for key, value in settings.changed().items() if key not in _LEFT_OUT}
    for group in ("input", "model_args"):
        changed |= {
            f"{group}.{k}": v for k, v in dict(changed.pop(group, {})).items() if v is not None
        }
    if with_method and settings.task_keys.reads("method"):
        changed |= _method_overrides(settings.method)
    in_code = net.has_in_code if net else lambda _: False
    return [f"{k}={spelled(k, publishable(k, x, in_code))}" for k, x in changed.items()]


def _selection(settings: Settings) -> dict[str, str]:
    given = {"layer": settings.layer, "channel": settings.channel}
    return {
        key: f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
        for key, value in given.items()
        if value is not None
    }


def _method_overrides(method: dict[str, Any]) -> dict[str, Any]:
    """A user's own method is spelled out over the default, so the command needs no config file."""
    name = method["name"] if method["name"] in methods.names() else "pyramid"
    base = methods.read(name)
    overrides = {} if name == "pyramid" else {"method": name}
    for key in base | method:
        if key == "when" and method.get(key) and base.get(key):
            for case in base[key] | method[key]:
                old, new = base[key].get(case, {}), method[key].get(case, {})
                differing = [x for x in old | new if old.get(x) != new.get(x)]
                overrides |= {f"method.when.{case}.{x}": new.get(x) for x in differing}
        elif method.get(key) != base.get(key):
            overrides[f"method.{key}"] = method.get(key)
    return overrides
