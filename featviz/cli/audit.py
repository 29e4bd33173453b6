"""The keys of `task=evaluate` and `task=audit`, and the command that applies a fix."""

from __future__ import annotations

from pathlib import Path

from featviz.analyses.audit.auditing import class_numbers
from featviz.analyses.audit.study import Study
from featviz.cli.reproduce import whole_command
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.network import Network
from featviz.network.exporting import exported
from featviz.objectives import channel
from featviz.scan.photo_scan import PhotoScan
from featviz.store.files import write_all


def study_of(keys: Settings, net: Network) -> Study:
    assert keys.images is not None
    if keys.layer is not None and not keys.layout:
        raise FeatvizError(
            f"task={keys.task} reads the class scores, so layer= means nothing to it.",
            "To choose the layer that is split into concepts, use source=.",
        )
    scan = PhotoScan.of(net, keys.images, None, keys.batch_size, keys.workers)
    validation = (
        PhotoScan.of(net, keys.validation, None, keys.batch_size, keys.workers)
        if keys.validation
        else None
    )
    named = None if keys.channel is None else class_numbers(net, channel(None, keys.channel))
    return Study(scan, validation, keys.source, keys.count, named, with_trials=keys.task == "audit")


def fix_command(keys: Settings, net: Network, text: str) -> str:
    """The command that evaluates and exports the model without the unit that this text names."""
    earlier = keys.remove and keys.remove.strip().strip("[]")
    changes = {"remove": "+".join(filter(None, [earlier, text]))}
    if not net.has_own_forward:
        changes["export"] = f"without-{'-'.join(text[:-1].partition('(')[2].split(','))}.pt2"
    return whole_command(keys.for_task("evaluate").model_copy(update=changes), net)


def export(keys: Settings, net: Network) -> None:
    if keys.export is None or keys.shard:
        return
    path = Path(keys.export).expanduser()
    if path.suffix != ".pt2":
        raise FeatvizError("an exported model is a .pt2 file.", f"Give export={path.stem}.pt2")
    if path.exists():
        raise FeatvizError(
            f"'{path}' exists, and featviz replaces no model.",
            "Choose another export=, or leave it out.",
        )
    if not keys.dry_run:
        write_all({path: exported(net)}, path.parent)
        log.info(f"exported the model. Load it with: torch.export.load({str(path)!r}).module()")
