"""One job of Hydra's: the whole of a plain run, or one point of a sweep."""

from __future__ import annotations

import os
import re
from typing import Any

from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from featviz.cli import console, gallery_tasks, launchers
from featviz.cli.settings import Settings
from featviz.errors import FeatvizError, log
from featviz.formats.config_files import CONF
from featviz.formats.yaml_files import read_yaml
from featviz.records.privacy import SOME_TEXT, hiding

errors_so_far: list[FeatvizError] = []  # Hydra reports only the first failed job of a sweep


def run(config: DictConfig) -> None:
    try:
        with console.connected(config.get("verbose") is True), hiding(_private(config)):
            _run(config, HydraConfig.get())
    except FeatvizError as error:
        errors_so_far.append(error)
        raise


def _private(config: DictConfig) -> dict[str, str]:
    """The texts that a message may quote and a page must not, each with its stand-in."""

    def texts(value: object) -> list[str]:
        inner = list(value.values()) if isinstance(value, dict) else value
        if isinstance(inner, list):
            return [text for item in inner for text in texts(item)]
        return [value] if isinstance(value, str) else []

    written: Any = OmegaConf.to_container(config, resolve=False)
    names = re.findall(r"\$\{\s*oc\.env:[\s'\"]*(\w+)", " ".join(texts(written)))
    arguments = texts([x for key in ("model", "model_args") if type(x := written.get(key)) is dict])
    variables = {os.environ[name]: f"${{oc.env:{name}}}" for name in names if name in os.environ}
    return dict.fromkeys(arguments, SOME_TEXT) | variables


def _run(config: DictConfig, hydra: HydraConf) -> None:
    os.chdir(hydra.runtime.cwd)  # where the user's relative paths start, under any launcher
    launchers.restore_gpus(hydra)
    if line := launchers.job_line(hydra):
        log.info(line)
    settings = _settings(config, hydra)
    if settings.task in ("gallery", "report"):
        return gallery_tasks.run(settings)

    from featviz.accelerate.machine import respect_cpu_quota
    from featviz.cli import job
    from featviz.network.devices.choice import share_gpus

    respect_cpu_quota()
    if settings.device == "auto" and hydra.runtime.choices.get("hydra/launcher") != "basic":
        settings = settings.model_copy(update={"device": share_gpus(hydra.job.num)})
    job.run(settings)


def _settings(config: DictConfig, hydra: HydraConf) -> Settings:
    values: Any = OmegaConf.to_container(config, resolve=True)
    chosen, method = hydra.runtime.choices.get("method"), values.get("method") or {}
    if chosen is None and isinstance(method, dict):  # the user's own primary config names none
        default = read_yaml(CONF / "method" / "pyramid.yaml")
        chosen, method = "pyramid", method if "steps" in method else default | method
    values["method"] = {"name": chosen, **method} if isinstance(method, dict) else method
    if isinstance(values.get("model"), dict) and "_target_" in values["model"]:
        arguments = values["model"] | (values.get("model_args") or {})
        values |= {"model": _model_string(arguments.pop("_target_")), "model_args": arguments}
    for group in hydra.runtime.choices.keys() & values.keys() - Settings.model_fields.keys():
        raise FeatvizError(
            f"the file for {group}={hydra.runtime.choices[group]} sets keys under '{group}'.",
            "Give it this first line: # @package _global_",
        )
    if isinstance(name := values.get("experiment"), str):
        raise FeatvizError(
            f"+experiment={name} names the file experiment/{name}.yaml, which is looked for in the "
            "folder that --config-dir names.",
            "Add --config-dir FOLDER, where FOLDER holds the folder experiment.",
        )
    if hydra.run.dir != ".":
        raise FeatvizError("hydra.run.dir has no effect on where results go.", "Use out=FOLDER.")
    settings = Settings.of(values)
    typed = {re.split("[.=]", text.lstrip("+"))[0] for text in hydra.overrides.task}
    settings.check_all_have_effect(typed, own_method="method" in typed or chosen != "pyramid")
    return settings


def _model_string(target: str) -> str:
    """Hydra's `package.module.Name` as featviz's `package.module:Name`."""
    from hydra.utils import get_object

    try:
        found = get_object(target)
        owner = getattr(found, "__self__", None)  # the class, if this is a class method
        if isinstance(owner, type):
            return f"{owner.__module__}:{owner.__qualname__}.{found.__name__}"
    except (ImportError, ValueError) as error:
        raise FeatvizError(f"model._target_: {str(error).splitlines()[0]}") from error
    return ":".join(target.rsplit(".", 1))
