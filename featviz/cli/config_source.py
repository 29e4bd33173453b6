"""Have Hydra read config files with featviz's own YAML reader.

This leans on Hydra's internals. Hydra is pinned to 1.3, which doesn't run on Python 3.14.
"""

from __future__ import annotations

import re
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from featviz.errors import FeatvizError
from featviz.formats.yaml_files import read_yaml

_PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)\s*$", re.MULTILINE)


# Hydra keeps a registered source only if it has the name of its own.
class FileConfigSource(file_config_source.FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        written, config = read_yaml(file), OmegaConf.create()
        if not isinstance(written, dict):
            raise FeatvizError(f"'{file}' must hold lines of the form key: value.")
        if isinstance(name := written.get("method"), str):
            raise FeatvizError(
                f"'{file}' sets method to a name, but method is a group of settings.",
                f"Choose it with this line instead: defaults: [override /method: {name}]",
            )
        for key, value in written.items():
            if value is not None or key not in ("input", "model_args", "method"):
                OmegaConf.update(config, str(key), value)  # which reads input.mean as a nested key
        # The header is ASCII in each encoding that YAML allows, once the zero bytes are gone.
        package = _PACKAGE.search(file.read_bytes().decode("ascii", "ignore").replace("\0", ""))
        header = {"package": package[1] if package else None}
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


def install() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource
