"""A run: one folder of results that share their settings."""

from __future__ import annotations

import contextlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from featviz.digest import digest
from featviz.errors import FeatvizError, warn
from featviz.records.kinds import KINDS
from featviz.records.record import Record
from featviz.store.files import sweep_scratch, write_all, writing
from featviz.store.run_info import RunInfo, StoredLayer

FORMAT = 1
# What featviz keeps in a folder of runs, beside the runs themselves.
PAGES, ASSETS, READINGS = "_pages", "_assets", "_readings"
LOCK, LEASE, REPORT = ".gallery.lock", ".gallery.lease", "report.html"
_BESIDE_RUNS = {PAGES, ASSETS, READINGS, LOCK, LEASE, REPORT, ".nojekyll", "index.html"}
_KEPT = ("name", "command")  # by a later job that gives none
_STARTED, _END = re.compile(rb'"started": (\d+)\n}'), 32
_RUN_NAME = re.compile(r".*-[0-9a-f]{10}")


@dataclass(frozen=True)
class Run:
    path: Path
    info: RunInfo

    @classmethod
    def open(cls, path: Path) -> Run | None:
        """The run in this folder, or None if its run.json is missing or damaged."""
        content = _read_json(path / "run.json")
        version = content.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise FeatvizError(
                f"'{path}' has format version {version}, but this featviz reads up to {FORMAT}.",
                "Upgrade featviz to a newer release, or choose another out=FOLDER.",
            )
        try:
            return cls(path, RunInfo.model_validate(content))
        except ValidationError:
            return None

    @property
    def scratch(self) -> Path:
        return self.path / ".scratch"

    @property
    def pages(self) -> Path:
        """Where the gallery keeps what it can rebuild."""
        return self.path / PAGES

    @property
    def thumbnails(self) -> Path:
        return self.path / "_photos"

    @property
    def record_type(self) -> type[Record]:
        return KINDS.get(self.info.task, Record)

    @cached_property
    def layers(self) -> dict[str, StoredLayer]:
        return {layer.name: layer for layer in self.info.layers}

    def folder(self, layer: str) -> Path:
        return self._folders[layer]

    @cached_property
    def _folders(self) -> dict[str, Path]:
        return {x.name: self.path / Path(x.folder).name for x in self.info.layers}

    def file(self, record: Record, suffix: str) -> Path:
        return self.folder(record.layer) / f"{record.key}{suffix}"

    def create(self, files: Mapping[str, bytes] | None = None) -> None:
        """Make or repair the folder. Safe from many jobs at once, since each writes the same."""
        sweep_scratch(self.scratch)
        sweep_scratch(self.path)  # where checkpoints are written
        missing = {self.path / name: content for name, content in (files or {}).items()}
        missing = {path: content for path, content in missing.items() if not _holds(path, content)}
        stored = Run.open(self.path)
        others = [x for x in stored.info.layers if x.name not in self.layers] if stored else []
        kept = (
            {x: getattr(self.info, x) or getattr(stored.info, x) for x in _KEPT} if stored else {}
        )
        kept["started"] = stored.info.started if stored else self._new_number()
        known = (stored.info.facts if stored else {}) | self.info.facts
        kept["facts"] = {name: x for name, x in known.items() if x.value}  # an empty one is undone
        whole = self.info.model_copy(update={"layers": self.info.layers + others, **kept})
        if not stored or whole != stored.info.model_copy(update={"versions": whole.versions}):
            missing[self.path / "run.json"] = _encode(whole.model_dump())
        if missing:
            write_all(missing, self.scratch)

    def _new_number(self) -> int:
        """The one after its model's last run, unless its own damaged run.json still has one."""
        own = _number_in(self.path / "run.json")
        return own or 1 + max(map(_number_in, self.path.parent.glob("*/run.json")), default=0)

    def write(self, record: Record, files: Mapping[str, bytes] | None = None) -> None:
        """Store a result. `files` maps suffixes such as `.png` to contents; None keeps its own."""
        stale: set[str] = set()
        if files is not None:
            earlier = self.record(record.layer, record.key)
            stale = earlier.files.keys() - files.keys() if earlier else stale
            checksums = {suffix: zlib.crc32(content) for suffix, content in files.items()}
            image = f"{record.key}.png" if ".png" in files else None
            record = record.model_copy(update={"files": checksums, "image": image})
        contents = {**(files or {}), ".json": _encode(record.to_json())}
        write_all({self.file(record, x): data for x, data in contents.items()}, self.scratch)
        with writing(self.path):
            for suffix in stale:
                self.file(record, suffix).unlink(missing_ok=True)

    def remove(self, record: Record) -> None:
        with writing(self.path):
            for suffix in (*record.files, ".json"):
                self.file(record, suffix).unlink(missing_ok=True)

    def record(self, layer: str, key: str) -> Record | None:
        content = _read_json(os.path.join(self.folder(layer), f"{key}.json"))
        if "status" not in content:
            return None
        try:
            return self.record_type.from_json(content | {"layer": layer, "key": key})
        except ValidationError:
            return None

    def intact(self, record: Record) -> bool:
        """Whether its files match their checksums. Most must have a picture among them."""
        stem = os.path.join(self.folder(record.layer), record.key)
        with contextlib.suppress(OSError):
            return (".png" in record.files or record.may_lack_picture) and all(
                zlib.crc32(_read(stem + suffix)) == crc for suffix, crc in record.files.items()
            )
        return False

    def done(self, layer: str, key: str) -> Record | None:
        """The record of a finished unit: valid, not failed, and with its files intact."""
        record = self.record(layer, key)
        is_whole = record and record.status != "failed" and self.intact(record)
        return record if record and is_whole and self.has_thumbnails(record) else None

    def has_thumbnails(self, record: Record) -> bool:
        """Whether they are all there, and whole. A thumbnail's name ends with its digest."""
        for name in {photo.thumbnail for photo in record.shown_photos} - self._whole_thumbnails:
            file = self.thumbnails / name
            if not file.is_file() or not digest(file, length=16).startswith(
                file.stem.split("-")[-1]
            ):
                return False
            self._whole_thumbnails.add(name)
        return True

    @cached_property
    def _whole_thumbnails(self) -> set[str]:
        return set()

    def filled_layers(self) -> list[str]:
        present = set(os.listdir(self.path))
        return [name for name, layer in self.layers.items() if layer.folder in present]

    def records(self, layer: str) -> Iterator[Record]:
        """A layer's valid records whose picture is not missing: channels first, then the others."""
        files = set(os.listdir(self.folder(layer)))
        keys = [file.removesuffix(".json") for file in files if file.endswith(".json")]
        for key in sorted(
            keys, key=lambda key: (not key.isdigit(), key.isdigit() and len(key), key)
        ):
            record = self.record(layer, key)
            if record and (f"{key}.png" in files or record.may_lack_picture):
                yield record


def run_files(place: Path) -> Iterator[Path]:
    """Each `run.json` in an `out` folder, in one model's folder, or in a run's own."""
    for pattern in ("run.json", "*/run.json", "*/*/run.json"):
        yield from sorted(place.glob(pattern), key=str)


def open_or_warn(path: Path) -> Run | None:
    run = Run.open(path)
    if run is None:
        warn(f"left out '{path}': its run.json is damaged. Its command repairs it.")
    return run


def runs_in(place: Path) -> list[Run]:
    return [run for file in run_files(place) if (run := open_or_warn(file.parent))]


def is_own(path: Path) -> bool:
    """Whether featviz wrote this file or folder, so that it is never taken for a user's photos."""
    if path.name in _BESIDE_RUNS:
        return any(run_files(path.parent))
    if not os.path.isfile(path / "run.json"):
        return False
    return bool(_RUN_NAME.fullmatch(path.name)) or "subject" in _read_json(path / "run.json")


def _number_in(file: Path) -> int:
    """A run's `started`, or 0. Only the file's end is read, since a model may have thousands."""
    with contextlib.suppress(OSError), file.open("rb") as opened:
        opened.seek(-_END, os.SEEK_END)
        if found := _STARTED.search(opened.read()):
            return int(found[1])
    return 0


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _encode(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1, allow_nan=False).encode()


def _read(path: str | Path) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _read_json(path: str | Path) -> dict[str, Any]:
    try:
        content = json.loads(_read(path))
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
