"""The one reader of YAML files, in which a value means what it looks like.

PyYAML follows YAML 1.1, where `010` is eight, `1_0` is ten, `1:3` is 63 and `off` is false. Here a
number is decimal, only `true` and `false` are flags, and the rest stays text.
"""

from __future__ import annotations

import copy
import functools
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from featviz import limits
from featviz.errors import FeatvizError

_NAMES = ("layer", "channel", "labels")  # keys under which even 0.10 is a name
_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+",
    "float": r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: Any = {  # noqa: RUF012 (PyYAML's own table)
        None: [(_TAG + kind, re.compile(f"({form})$")) for kind, form in _SCALARS.items()]
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"It sets '{repeated[0]}' twice.")
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


def read_yaml(file: Path, *, all_text: bool = False) -> Any:
    """The file's contents. An empty one is an empty mapping."""
    try:
        return copy.deepcopy(_parsed(limits.file_bytes(file, limits.MAX_YAML_BYTES), all_text))
    except RecursionError as error:
        raise limits.too_deep(f"'{file}'") from error
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise FeatvizError(
            f"'{file}' can't be read.", *str(error).splitlines(), "It must be YAML, saved as UTF-8."
        ) from error


@functools.lru_cache(32)  # each job of a sweep reads its method's file several times
def _parsed(content: bytes, all_text: bool) -> Any:
    loader = _Loader(content)
    root: Any = loader.get_single_node() or yaml.compose("{}")
    _checked_size(root)
    pairs = root.value if isinstance(root, yaml.MappingNode) else ()
    for node in [root] if all_text else (x for key, x in pairs if key.value in _NAMES):
        _keep_as_text(node, all_text)
    return loader.construct_document(root)


def _checked_size(node: yaml.Node, depth: int = 1) -> int:
    """How many values it has once each alias is written out. Past a limit, it is refused."""
    count = 1
    if isinstance(node, yaml.CollectionNode):
        if depth > limits.MAX_DEPTH:
            raise RecursionError
        for child in node.value:
            pair = child if isinstance(child, tuple) else [child]
            count += sum(_checked_size(part, depth + 1) for part in pair)
            if count > limits.MAX_YAML_VALUES:
                raise ValueError(f"It is past the limit of {limits.MAX_YAML_VALUES:,} values.")
    return count


def _keep_as_text(node: yaml.Node, even_null: bool) -> None:
    if not isinstance(node, yaml.ScalarNode):
        for child in node.value:
            _keep_as_text(child[1] if isinstance(child, tuple) else child, True)
    elif even_null or node.tag != _TAG + "null":
        node.tag = _TAG + "str"
