"""Writes the model that `export=` asks for."""

from __future__ import annotations

import os
from pathlib import Path

from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.network import Network
from featviz.network.exporting import exported, holds
from featviz.store.files import write_all


def export(keys: Settings, net: Network) -> None:
    if keys.export is None or keys.shard:
        return
    path = Path(keys.export).expanduser()
    if path.suffix != ".pt2":
        raise FeatvizError("an exported model is a .pt2 file.", f"Give export={path.stem}.pt2")
    if keys.dry_run and not os.path.lexists(path):
        return
    content = exported(net)
    if not os.path.lexists(path):
        write_all({path: content}, path.parent)
    elif not holds(path, content):
        raise FeatvizError(
            f"'{path}' exists and holds something else, and featviz replaces no model.",
            "Choose another export=, or leave it out.",
        )
    log.info(f"exported the model. Load it with: torch.export.load({str(path)!r}).module()")
