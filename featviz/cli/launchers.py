"""What featviz adds to Hydra's launchers: a place for their logs, GPUs, and an honest Ctrl-C."""

from __future__ import annotations

import json
import math
import os
import re
import time
import uuid
from pathlib import Path
from typing import Any

import platformdirs
from hydra.conf import HydraConf
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

_GPUS = "CUDA_VISIBLE_DEVICES"
# A launcher's jobs inherit these from the command that started them.
COMMAND, LOGS, _USERS_GPUS = "FEATVIZ_COMMAND", "FEATVIZ_SWEEP_LOGS", "FEATVIZ_USERS_GPUS"
_SWEPT = "FEATVIZ_SWEPT"  # how many values each swept key has


def start_command() -> None:
    """Hydra writes every override and the working folder into a sweep's logs, so they lie apart."""
    os.environ[COMMAND] = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:8]}"
    os.environ[LOGS] = str(platformdirs.user_log_path("featviz") / os.environ[COMMAND])
    os.environ[_USERS_GPUS] = json.dumps(os.environ.get(_GPUS))
    SlurmJobs.folder = None


def restore_gpus(hydra: HydraConf) -> None:
    """Submitit's local executor shows each job no GPU, or the first. Show it those of the user."""
    if hydra.runtime.choices.get("hydra/launcher") == "submitit_local":
        os.environ.pop(_GPUS, None)
        if (visible := json.loads(os.environ[_USERS_GPUS])) is not None:
            os.environ[_GPUS] = visible


def job_line(hydra: HydraConf) -> str | None:
    """Which job of a sweep this is, and its own values of the swept keys."""
    if hydra.mode is not RunMode.MULTIRUN or _SWEPT not in os.environ:
        return None
    swept = json.loads(os.environ[_SWEPT])
    own = (x.lstrip("+") for x in hydra.overrides.task)
    values = " ".join(x for x in own if x.partition("=")[0] in swept)
    return f"job {hydra.job.num + 1} of {math.prod(swept.values())}: {values}".rstrip(": ")


def _count_jobs(config: DictConfig) -> None:
    listed = (f"{key}={x}" for key, x in (config.hydra.sweeper.get("params") or {}).items())
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    last = {
        x.key_or_group: x for x in parser.parse_overrides([*listed, *config.hydra.overrides.task])
    }
    swept = {key: len([*x.sweep_iterator()]) for key, x in last.items() if x.is_discrete_sweep()}
    os.environ[_SWEPT] = json.dumps(swept)


class SlurmJobs(Callback):
    """Counts a sweep's jobs, and remembers where Submitit keeps the files of Slurm's."""

    folder: Path | None = None
    earlier: frozenset[str] = frozenset()

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        _count_jobs(config)
        if config.hydra.launcher["_target_"].endswith("SlurmLauncher"):
            SlurmJobs.folder = Path(config.hydra.launcher.submitit_folder.partition("%")[0])
            SlurmJobs.earlier = SlurmJobs._numbers()
            print(f"the jobs' logs: {SlurmJobs.folder}")

    @classmethod
    def still_queued(cls) -> list[str]:
        """The numbers of this command's jobs or arrays, which go on when it is stopped."""
        return sorted(cls._numbers() - cls.earlier)

    @classmethod
    def _numbers(cls) -> frozenset[str]:
        files = cls.folder.rglob("*_submitted.pkl") if cls.folder else ()
        return frozenset(found[0] for file in files if (found := re.match(r"\d+", file.name)))
