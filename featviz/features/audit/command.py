"""Builds `task=evaluate` and `task=audit` from their keys, and the command that applies a fix."""

from __future__ import annotations

import functools

from featviz.cli.job import Job
from featviz.cli.reproduce import whole_command
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError
from featviz.features.audit.analysis import class_numbers
from featviz.features.audit.export import export
from featviz.features.audit.keys import AuditKeys
from featviz.features.audit.scope import Scope
from featviz.features.audit.task import AuditTask, EvaluateTask
from featviz.network import Network
from featviz.objectives import channel
from featviz.scan.photo_scan import PhotoScan


def build(job: Job) -> list[EvaluateTask]:
    keys, net = job.settings, job.network()
    scope, command = scope_of(job, net), functools.partial(fix_command, keys, net)
    export(keys, net)
    unedited = None
    if keys.remove:
        unedited = functools.partial(job.network, keys.model_copy(update={"remove": None}))
    if keys.task == "audit":
        return [AuditTask(scope, command, unedited, job.request(net))]
    return [EvaluateTask(scope, command, unedited)]


def scope_of(job: Job, net: Network) -> Scope:
    keys = job.settings
    if keys.layer is not None and not keys.layout:
        raise FeatvizError(
            f"task={keys.task} reads the class scores, so layer= means nothing to it.",
            "To choose the layer that is split into concepts, use source=.",
        )
    scan = job.scan(net)
    validation = None
    if held_out := keys.own(AuditKeys).validation:
        validation = PhotoScan.of(
            net, held_out, None, keys.batch_size, keys.workers, first=scan.photos
        )
    named = None if keys.channel is None else class_numbers(net, channel(None, keys.channel))
    return Scope.of(scan, validation, keys.source, keys.count, named, is_audit=keys.task == "audit")


def fix_command(keys: Settings, net: Network, text: str) -> str:
    """The command that evaluates and exports the model without the unit that this text names."""
    earlier = keys.remove and keys.remove.strip().strip("[]")
    changes = {"remove": "+".join(filter(None, [earlier, text]))}
    if not net.has_own_forward:
        changes["export"] = f"without-{'-'.join(text[:-1].partition('(')[2].split(','))}.pt2"
    return whole_command(keys.for_task("evaluate").model_copy(update=changes), net)
