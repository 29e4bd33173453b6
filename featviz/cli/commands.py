"""The command that makes one unit again, from the settings that differ from the defaults."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from featviz import methods
from featviz.cli.settings import PATH_KEYS, Settings

_LEFT_OUT = {"layer", "channel", "method", "out", "shard", "shards", "redo", "dry_run", "device"}
_LEFT_OUT |= {"batch_size", "workers", "verbose"}


def command_maker(settings: Settings, *, selects: bool) -> Callable[[str, int | None], str]:
    """`selects` is false where the objective names its own layers and channels."""
    changed = {key: value for key, value in settings.changed().items() if key not in _LEFT_OUT}
    for group in ("input", "model_args"):
        changed |= {
            f"{group}.{k}": v for k, v in dict(changed.pop(group, {})).items() if v is not None
        }
    if settings.task == "render":
        changed |= _method_overrides(settings.method)
    words = [f"{key}={_spelled(key, value)}" for key, value in changed.items()]

    def command(layer: str, channel: int | None) -> str:
        selection = [f"layer={layer}"] + [f"channel={channel}"] * (channel is not None)
        return shlex.join(["python", "-m", "featviz", *words, *selection * selects])

    return command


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


def _spelled(key: str, value: Any) -> str:
    if isinstance(value, str) and (key in PATH_KEYS or key.startswith("input.")):
        return _portable(value)
    if isinstance(value, str):
        value = re.sub(r"(?<=[,(])\s*(/[^,()]+)", lambda path: _portable(path[1]), value)
        if not key.startswith("model_args."):
            return value
        value = _portable(value)
    # Hydra's grammar is JSON's, but with bare keys.
    return re.sub(r'"(\w+)":', r"\1:", json.dumps(value, separators=(",", ":"), ensure_ascii=False))


def _portable(text: str) -> str:
    """Pages get shared, so a path is relative to the working folder, or else only its name."""
    path = Path(text)
    if not path.is_absolute():
        return text
    near = any(path.is_relative_to(x) and len(x.parts) > 1 for x in (Path.cwd(), Path.cwd().parent))
    return os.path.relpath(path) if near else path.name
