"""The commands on a unit's page, from the settings that differ from the defaults."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from featviz import methods
from featviz.cli.arguments import spelled
from featviz.cli.objective import is_expression
from featviz.cli.settings import UNIT_KEYS, Settings, read_by
from featviz.formats import shell
from featviz.network import Network
from featviz.records.privacy import publishable
from featviz.runner.destination import Commands
from featviz.runner.task import Target

_LEFT_OUT = {"layer", "channel", "method", "shard", "shards", "redo", "dry_run", "device", "only"}
_LEFT_OUT |= {"batch_size", "workers", "verbose"}


def commands_for(settings: Settings, net: Network | None, *, is_own: bool, alone: bool) -> Commands:
    """The commands of a run that these settings fill.

    A run that `is_own` is the user's task. Any other holds plain channels too, whatever objective
    the keys describe. `alone` is for circuits without a graph, which one unit would get.
    """
    plain = settings if is_own else settings.model_copy(update=dict.fromkeys(UNIT_KEYS))
    of_unit, of_channel = (_command_maker(x, net, alone) for x in (settings, plain))
    return Commands(
        lambda target: (of_channel if target.key.isdigit() else of_unit)(target),
        None if net is None else _model_command(settings, net),
    )


def whole_command(settings: Settings, net: Network | None) -> str:
    """For a task whose one record is all that it makes."""
    selection = (f"{key}={publishable(key, x)}" for key, x in _selection(settings).items())
    return shell.command([*_words(settings, net), *selection])


def run_commands(settings: Settings, net: Network | None) -> Commands:
    """The commands of such a task's run."""
    command = whole_command(settings.model_copy(update={"export": None}), net)
    return Commands(lambda target: command, _model_command(settings, net))


def concept_commands(settings: Settings, net: Network | None) -> Commands:
    """The commands of a run that `task=concepts` fills. A concept's title is its objective."""
    unset = dict.fromkeys(["channel", *UNIT_KEYS] + ["layer"] * (not settings.layout))

    def command(target: Target) -> str:
        own = settings.model_copy(update=unset | {"objective": target.title.replace(" ", "")})
        return _command_maker(own, net, False)(target)

    return Commands(command, _model_command(settings, net))


def _command_maker(settings: Settings, net: Network | None, alone: bool) -> Callable[[Target], str]:
    """A function that gives the command that makes one unit again, in the same folder."""
    words, as_typed = _words(settings, net), _selection(settings)
    # A layout is part of the folder's hash, together with the names that it was given for.
    pinned = settings.layout is not None and as_typed.get("layer")

    def command(target: Target) -> str:
        chosen: dict[str, object] = {"layer": target.layer, "channel": target.index}
        is_channel = target.key.isdigit()
        if not is_channel and settings.task != "gradients":
            chosen = dict(as_typed)
        elif is_expression(settings.objective):
            chosen = {}
        if pinned:
            chosen["layer"] = pinned
        if settings.task == "gradients" and settings.channel is None:
            del chosen["channel"]
        if alone or not is_channel or pinned not in (False, None, target.layer) or not chosen:
            chosen["only"] = f"{target.layer}/{target.key}"
        selection = [f"{key}={publishable(key, x)}" for key, x in chosen.items() if x is not None]
        return shell.command([*words, *selection])

    return command


def _model_command(settings: Settings, net: Network | None) -> str:
    """The start of a command for the same model and folder, to which a page adds a task."""
    shared = {
        key for key in Settings.model_fields if (use := read_by(key)) and "layers" in use.tasks
    }
    kept = {key: value for key, value in settings if key in {*shared, "out", "name"} - {"layout"}}
    return shell.command(_words(Settings(**kept), net, with_method=False))


def _words(settings: Settings, net: Network | None, *, with_method: bool = True) -> list[str]:
    changed = {key: value for key, value in settings.changed().items() if key not in _LEFT_OUT}
    for group in ("input", "model_args"):
        changed |= {
            f"{group}.{k}": v for k, v in dict(changed.pop(group, {})).items() if v is not None
        }
    if with_method and settings.draws:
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
