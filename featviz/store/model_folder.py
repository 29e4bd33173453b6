"""Which folders a live model's results belong in."""

from __future__ import annotations

import importlib.metadata
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from featviz.digest import digest
from featviz.network import Network
from featviz.store.files import escape, folder_names, write_all
from featviz.store.fingerprint import has_readings, take_readings
from featviz.store.records import RunInfo, StoredLayer
from featviz.store.run import FORMAT, READINGS, Run


@dataclass(frozen=True)
class Subject:
    """A model as the store knows it.

    Models with the same weights and source can still differ, by a hook or a flag. Each
    `revision` is one such model, and keeps the readings by which it is known again.
    """

    net: Network
    folder: Path
    settings: dict[str, object]
    revision: int
    readings: dict[str, Tensor]

    @classmethod
    def find(cls, out: Path, net: Network) -> Subject:
        """The revision that computes what `net` does now, or a new one. Nothing is written."""
        folder, settings = out / escape(net.name.replace("/", "--")), net.settings()
        subject = cls(net, folder, settings, 0, take_readings(net))
        while (stored := subject._stored()) and not has_readings(net, subject.readings, stored):
            revision = subject.revision + 1
            subject = cls(
                net, folder, settings | {"revision": revision}, revision, subject.readings
            )
        return subject

    def remember(self, run: Run) -> None:
        if not self._stored():
            write_all({self._file: safetensors.torch.save(self.readings)}, run.scratch)

    def run(self, task: str, method: str, own: Mapping[str, object], revision: int) -> Run:
        """The run that these settings fill. A `revision` above 0 gives them another folder."""
        settings = _run_settings(own, self.settings, revision)
        layers, names = self.net.layers(), self.net.names
        parents = {layer.name.rpartition(".")[0] for layer in layers}
        first = {
            x.mark.source for x in layers if x.mark and x.fed == 0 and x.name not in parents
        } | {0}
        folders = folder_names([layer.name for layer in layers])
        aliases = {f"conv{stage}": names.stage(f"conv{stage}") for stage in (2, 3, 4, 5)}
        info = RunInfo(
            format=FORMAT,
            task=task,
            model=self.net.name,
            method=method,
            weights=str(self.settings["weights"]),
            subject=digest(self.settings),
            settings=settings,
            versions={name: _version(name) for name in ("featviz", "torch")},
            aliases={alias: real for alias, real in aliases.items() if real},
            layers=[
                StoredLayer(
                    name=x.name,
                    type=x.type,
                    channels=x.channels,
                    folder=folder,
                    reads_input=bool(x.mark and x.mark.source in first),
                    shape=[x.shape[axis] for axis in (x.layout.positions if x.layout else ())],
                )
                for x, folder in zip(layers, folders, strict=True)
            ],
        )
        return _run_in(self.folder, info)

    @property
    def _file(self) -> Path:
        return self.folder / READINGS / f"{digest(self.settings)}.safetensors"

    def _stored(self) -> dict[str, Tensor] | None:
        try:
            return safetensors.torch.load(self._file.read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None


@dataclass(frozen=True)
class StoredSubject:
    """A model that is known only from one of its runs."""

    known: Run
    revision = 0

    @property
    def folder(self) -> Path:
        return self.known.path.parent

    def remember(self, run: Run) -> None:
        """There is no live model to take readings of."""

    def run(self, task: str, method: str, own: Mapping[str, object], revision: int) -> Run:
        settings = _run_settings(own, self.known.info.settings.get("model"), revision)
        changes = {"task": task, "method": method, "settings": settings}
        return _run_in(self.folder, self.known.info.model_copy(update=changes))


def _run_settings(own: Mapping[str, object], model: object, revision: int) -> dict[str, object]:
    # Through JSON, so that a tuple and a list give the same hash.
    settings = json.loads(json.dumps({**own, "model": model}))
    return settings | {"revision": revision} if revision else settings


def _run_in(folder: Path, info: RunInfo) -> Run:
    return Run(
        folder / f"{escape(info.method)}-{digest(info.task, info.settings, length=10)}", info
    )


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
