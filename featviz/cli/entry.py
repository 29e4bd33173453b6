"""Start Hydra, and turn whatever goes wrong into a message and an exit code."""

from __future__ import annotations

import os
import re
import signal
import sys
import traceback
from pathlib import Path

from featviz.errors import FeatvizError, Terminated, brief, closest


def main() -> None:
    if {"--help", "-h"} & set(sys.argv[1:]):
        print(Path(__file__).with_name("help.txt").read_text(encoding="utf-8"), end="")
        return
    full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        _launch()
    except (KeyboardInterrupt, Terminated) as stop:
        from featviz.cli.launchers import SlurmJobs

        said = "stopped. Finished work is saved: run the same command again to go on."
        if jobs := " ".join(SlurmJobs.still_queued()):
            said = f"no longer waiting, but the Slurm jobs go on. To stop them: scancel {jobs}"
        print(f"\n{said}", file=sys.stderr)
        sys.exit(stop.code if isinstance(stop, Terminated) else 128 + signal.SIGINT)
    except Exception as error:
        mistakes = _mistakes(error)
        if full_errors or not mistakes:
            raise
        for message in dict.fromkeys(map(str, mistakes)):
            print(f"error: {message}", file=sys.stderr)
        sys.exit(1)


def _launch() -> None:
    import hydra
    from hydra.core.config_store import ConfigStore

    from featviz.cli import arguments, config_source, console, hydra_job, launchers, settings
    from featviz.formats.config_files import CONF

    config_source.install()
    ConfigStore.instance().store("featviz_keys", settings.defaults())
    launchers.start_command()
    hydra_job.errors_so_far.clear()
    sys.argv[1:] = arguments.rewrite(sys.argv[1:])
    before = os.environ.get("HYDRA_FULL_ERROR", "0")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and the words are ours
    try:
        with console.forgiving_streams():
            hydra.main(str(CONF), "config", version_base="1.3")(hydra_job.run)()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = before


def _mistakes(error: Exception) -> list[FeatvizError]:
    """What the user got wrong, or nothing if this is a fault of featviz's own."""
    from hydra.errors import HydraException, MissingConfigException
    from omegaconf.errors import OmegaConfBaseException

    from featviz.cli import hydra_job
    from featviz.cli.settings import Settings
    from featviz.schema import unknown_key

    if isinstance(error, FeatvizError):
        return hydra_job.errors_so_far or [error]
    is_hydras = any(
        "hydra/_internal/defaults_list" in Path(x.filename).as_posix()
        for x in traceback.extract_tb(error.__traceback__)
    )
    if isinstance(error, RecursionError) and is_hydras:
        return [FeatvizError("a config includes itself.", "Take it out of its own defaults.")]
    text = str(error).split("Config search path")[0].strip()
    if isinstance(error, MissingConfigException):
        if error.missing_cfg_file is None or "primary config" in text.lower():
            return [FeatvizError(*text.splitlines())]
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher":
            extra = name.split("_")[0]
            return [
                FeatvizError(
                    f"the launcher '{name}' isn't installed.",
                    f"In featviz's folder, run: pip install '.[{extra}]'",
                )
            ]
        options = list(error.options or ())
        choices = f"Choose from: {', '.join(options)}" if options else "Is --config-dir missing?"
        return [
            FeatvizError(f"unknown {group or 'config'} '{name}'.", closest(name, options), choices)
        ]
    if isinstance(error, HydraException | OmegaConfBaseException):
        key = re.search(r"Could not override '([^']*)'\.\s+To append", text)
        if key:
            return [unknown_key(key[1], [*Settings.all_keys(), "launcher"])]
        sweeps_only = "Only the jobs of a sweep have a number: add -m." if "job.num" in text else ""
        return [FeatvizError(*text.splitlines(), sweeps_only)]
    if isinstance(error, OSError):  # Hydra makes the folder of a sweep's logs before any job
        return [
            FeatvizError(
                f"can't read or write a file ({brief(error)}).",
                "Check out= and the other paths. hydra.sweep.dir= moves a sweep's logs.",
            )
        ]
    return []
