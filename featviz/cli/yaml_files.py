"""Read the user's YAML files as they were meant, where Hydra's own reader would not."""

from __future__ import annotations

import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from featviz.config_files import CONF
from featviz.errors import FeatvizError, brief

_PACKAGE = re.compile(r"^\s*#\s*@package\s+(\S+)\s*$", re.MULTILINE)


# Hydra keeps a registered source only if it has the name of its own.
class FileConfigSource(file_config_source.FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        if Path(self.path) == CONF or not file.is_file():
            return super().load_config(config_path)
        config, package = _read(file)
        return ConfigResult(self.provider, f"file://{self.path}", config, {"package": package})


def install() -> None:
    SourcesRegistry.instance().types["file"] = FileConfigSource


def _read(file: Path) -> tuple[DictConfig, str | None]:
    """The file's settings, and the package that its header names."""
    content = file.read_bytes()
    try:
        loader = yaml.SafeLoader(content)
        root = loader.get_single_node() or yaml.compose("{}")
    except yaml.YAMLError as error:
        raise FeatvizError(
            f"'{file}' can't be read.", *str(error).splitlines(), "It must be YAML, saved as UTF-8."
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise FeatvizError(f"'{file}' must hold lines of the form key: value.")
    for key, value in root.value:
        _keep_as_typed(value, is_names=key.value in ("labels", "channel"))
    try:
        written = OmegaConf.to_container(OmegaConf.create(yaml.serialize(root)))
    except yaml.YAMLError as error:
        raise FeatvizError(f"'{file}' can't be read ({brief(error)}).") from error
    assert isinstance(written, dict)
    if isinstance(written.get("method"), str):
        raise FeatvizError(
            f"'{file}' sets method to a name, but method is a group of settings.",
            f"Choose it with this line instead: defaults: [override /method: {written['method']}]",
        )
    config = OmegaConf.create()
    for key, value in written.items():
        if value is not None or key not in ("input", "model_args", "method"):
            OmegaConf.update(config, str(key), value)  # which reads input.mean as a nested key
    package = _PACKAGE.search(content.decode(loader.encoding or "utf-8").lstrip("\ufeff"))
    return config, package[1] if package else None


def _keep_as_typed(node: yaml.Node, is_names: bool) -> None:
    """YAML reads 0010 as eight and `no` as false. A number is decimal, and a name stays text."""
    if isinstance(node, yaml.SequenceNode | yaml.MappingNode):
        for child in node.value:
            _keep_as_typed(child[1] if isinstance(child, tuple) else child, is_names)
    elif isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
        if is_names and not re.fullmatch(r"0|[1-9]\d*", node.value):
            node.tag, node.style = "tag:yaml.org,2002:str", '"'
        elif node.value.isascii() and node.value.isdigit() and not node.style:
            node.tag, node.value = "tag:yaml.org,2002:int", str(int(node.value))
