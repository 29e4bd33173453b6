"""Builds `task=exemplars` from its keys. It lies apart so that `fv.exemplars` needs no Hydra."""

from __future__ import annotations

from featviz.cli.job import Job
from featviz.features.exemplars.analysis import ExemplarScan
from featviz.features.exemplars.task import ExemplarsTask
from featviz.network import Network
from featviz.objectives import Objective


def build(job: Job) -> list[ExemplarsTask]:
    net = job.network()
    return [ExemplarsTask(search_of(job, net, job.objective(net, "all")))]


def search_of(job: Job, net: Network, objective: Objective) -> ExemplarScan:
    keys = job.settings
    options = keys.top, keys.size, keys.batch_size, keys.workers
    return ExemplarScan.of(net, objective, job.images, *options)
