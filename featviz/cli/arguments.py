"""Rewrite the arguments so that Hydra reads what the user meant.

Unquoted, Hydra reads `layer=0.10` as 0.1 and `out=2024_01` as 202401, and can't parse
`weights=epoch=3.ckpt` or `layer=layer[12].*` at all.
"""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString

from featviz import limits
from featviz.cli.settings import TEXT_KEYS, Settings
from featviz.errors import FeatvizError
from featviz.formats.config_files import CONF
from featviz.records.privacy import SOME_TEXT

_TEXT_KEYS = TEXT_KEYS | {"method.preserve_layer", "method.name"}
_NAME_LISTS = ("labels", "weights", "weights_skip")
_INTERPOLATION = re.compile(r"(\\*)\$\{([\w.]*)([:}]?)")
_OPEN_GROUPS = ("method.", "model.", "model_args", "input.")  # their keys needn't exist yet
# For a config of the user's own, which lacks what conf/config.yaml sets.
_OWN_CONFIG = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
_OWN_CONFIG += ["hydra.run.dir=.", "hydra.sweep.dir=${oc.env:FEATVIZ_SWEEP_LOGS}"]
_OWN_CONFIG += ["++hydra.callbacks.slurm_jobs._target_=featviz.cli.launchers.SlurmJobs"]
_FLAGS_WITH_VALUE = {"--config-dir", "-cd", "--config-path", "-cp", "--config-name", "-cn"}
_FLAGS_WITH_VALUE |= {"--cfg", "-c", "--package", "-p", "--info", "-i", "--experimental-rerun"}
_NUMERIC = re.compile(r"\[.*\]|[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(,.*)?", re.IGNORECASE)
_MOST_JOBS = 10_000


def rewrite(arguments: Sequence[str]) -> list[str]:
    # cmd.exe passes single quotes on.
    flags, overrides, rest = [], [], (re.sub(r"^'(.*=.*)'$", r"\1", x) for x in arguments)
    for argument in rest:
        if argument.startswith("--") and "=" in argument:
            flags += argument.split("=", 1)
            continue
        if not argument.startswith("-"):
            overrides.append(argument)
            continue
        flags.append(argument)
        if argument in _FLAGS_WITH_VALUE and (value := next(rest, None)) is not None:
            (overrides if argument in ("--info", "-i") and "=" in value else flags).append(value)
    launches = any(re.match(r"\+*(hydra/)?launcher=(?!basic|null)", x) for x in overrides)
    if launches and not {"-m", "--multirun", "--cfg", "-c"} & set(flags):
        flags.append("-m")
    sweeps = bool({"-m", "--multirun"} & set(flags))
    rewritten = [_override(text, sweeps, launches) for text in overrides]
    _check_sweeps(rewritten)
    for index, flag in enumerate(flags[:-1]):
        if flag in ("--config-path", "-cp"):
            # Hydra would look for a relative path beside featviz's own code.
            flags[index + 1] = os.path.abspath(flags[index + 1])
            rewritten = _over_own_config(rewritten)
    return flags + rewritten


def _over_own_config(overrides: list[str]) -> list[str]:
    """The user's own primary config needs to hold only the keys that it changes."""
    known = set(Settings.all_keys()) - {"method"}
    added = [f"++{x}" if x.partition("=")[0] in known else x for x in overrides]
    return [*_OWN_CONFIG, f"hydra.searchpath=[{_quoted(f'file://{CONF}')}]", *added]


def _override(text: str, sweeps: bool, launches: bool) -> str:
    left, equals, value = text.partition("=")
    key = left.lstrip("+")
    if left.startswith("~"):
        return text
    if not equals:
        raise FeatvizError(
            f"'{text}' is not of the form key=value.",
            "Quote a value that has spaces in it. For examples: python -m featviz --help",
        )
    depths = itertools.accumulate((x in "([{") - (x in ")]}") for x in value)
    if max(depths, default=0) + key.count(".") > limits.MAX_DEPTH:
        raise limits.too_deep(key[:60])
    left = f"++{key}" if key.startswith(_OPEN_GROUPS) else left
    if value == "null":
        return f"{left}={value}"
    if re.search(rf"\b{SOME_TEXT}\b", value) and key.startswith("model_args"):
        raise FeatvizError(f"a gallery doesn't keep the text of {key}.", f"Replace {SOME_TEXT}.")
    if key.startswith("model_args"):  # Hydra would read 1_0 as ten
        value = re.sub(r"(?<![^\[,:])\s*(\d+(_\d+)+)(?![^\],}])", r"'\1'", value)
    if key in _NAME_LISTS and re.fullmatch(r"\[.*\]", value):
        lists = (_split(names[1:-1]) for names in _split(value))
        return f"{left}=" + ",".join(f"[{','.join(map(_quoted, names))}]" for names in lists)
    if key in ("head", "weights_skip"):
        return f"{left}={_quoted(value)}"
    if key in ("layer", "channel"):
        value = re.sub(r"^choice\((.*)\)$", r"\1", value)
        # On one machine, a list is one job: it is checked before any work, and drawn in batches.
        if launches and key == "channel" and re.fullmatch(r"range\([^()]*\)", value):
            return text
        if launches:
            return f"{left}={','.join(_selection(key, part) for part in _split(value))}"
        return f"{left}={_selection(key, value)}"
    is_file = key in ("input.mean", "input.std") and not _NUMERIC.fullmatch(value)
    is_path = key.startswith("model_args.") and (
        not value.isascii() or re.search(r"=|^\$\{|^'.*\$\{", value)
    )
    if key == "model" and value.startswith("{"):  # a mapping with a _target_
        return f"{left}={value}"
    if key in _TEXT_KEYS or is_file or (is_path and value[0] not in "[{"):
        parts = _split(value) if sweeps and not os.path.exists(value) else [value]
        return f"{left}={','.join(map(_quoted, parts))}"
    return f"{left}={value}"


def _selection(key: str, value: str) -> str:
    if key == "channel":
        return _quoted(value)
    # "[12]" alone is a list of one name; "layer[12].*" and "[12].*" are globs.
    listed = re.fullmatch(r"\[(.*)\]", value) and not re.match(r"\[[^\[\],]*\].", value)
    names = _split(value[1:-1] if listed else value)
    return f"[{','.join(map(_quoted, names))}]" if listed or len(names) > 1 else _quoted(value)


def _split(value: str) -> list[str]:
    """At the commas that lie outside brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for letter in value:
        if letter == "," and not depth and not quote:
            parts.append("")
            continue
        is_escaped = (len(parts[-1]) - len(parts[-1].rstrip("\\"))) % 2
        if (letter == quote and not is_escaped) or (
            letter in "'\"" and not quote and parts[-1].strip()[-1:] in "[,"
        ):
            quote = "" if quote else letter
        elif not quote:
            depth += (letter in "([{") - (letter in ")]}")
        parts[-1] += letter
    return [part.strip() for part in parts] if len(parts) > 1 else parts


def _quoted(value: str) -> str:
    if _is_quoted(value):  # as Hydra's own users do, with a backslash before a quote inside
        inside = value[1:-1]
        value = re.sub(rf"(\\+)({value[0]}|\Z)", lambda x: x[1][: len(x[1]) // 2] + x[2], inside)
    literal = os.path.lexists(value)

    def kept(match: re.Match[str]) -> str:
        slashes, name, _ = match.groups("")
        if literal or not _is_interpolated(match):
            return _escaped(match)
        return f"{slashes}${{hydra:runtime.choices.method}}" if name == "method" else match[0]

    return QuotedString(_INTERPOLATION.sub(kept, value), Quote.single).with_quotes()


def _is_quoted(value: str) -> bool:
    return len(value) > 1 and value[0] == value[-1] and value[0] in "'\""


def _is_interpolated(match: re.Match[str]) -> bool:
    """A key or a resolver is, and any other ${ is part of a name."""
    _, name, end = match.groups("")
    is_key = end == "}" and (name[:1] == "_" or name.split(".")[0] in Settings.model_fields)
    return is_key or (end == ":" and bool(re.fullmatch(r"now|hydra|oc\.\w+", name)))


def _escaped(match: re.Match[str]) -> str:
    return f"{2 * match[1]}\\${{{match[2]}{match[3]}"


def spelled(key: str, value: Any, *, is_inner: bool = False) -> str:
    """What to type so that the key gets this value. Variables of the environment stay live."""
    if isinstance(value, dict):
        pairs = (f"{name}:{spelled(key, x, is_inner=True)}" for name, x in value.items())
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(spelled(key, item, is_inner=True) for item in value) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    is_rewritten = key in _NAME_LISTS or not is_inner

    def escaped(match: re.Match[str]) -> str:
        is_left = match[2].startswith("oc.") or (is_rewritten and not _is_interpolated(match))
        return match[0] if is_left or (is_rewritten and os.path.lexists(value)) else _escaped(match)

    text = _INTERPOLATION.sub(escaped, value)
    is_bare = re.fullmatch(r"(?i)(?!(true|false|null|inf|nan)$)[a-z/][\w./-]*", text, re.ASCII)
    is_misread = _is_quoted(text) or text == "null" or (key in _NAME_LISTS and text[:1] == "[")
    is_text = (key in _TEXT_KEYS or key.startswith("input.")) and not is_misread
    if is_bare or (not is_inner and (is_text or text.startswith("${oc."))):
        return text
    return QuotedString(text, Quote.single).with_quotes()


def _check_sweeps(overrides: list[str]) -> None:
    """Hydra would exit 0 on an empty sweep, and would list a huge one for ever."""
    jobs = 1
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.is_discrete_sweep() and not isinstance(override.value(), Glob):
            count = sum(
                1 for _ in zip(override.sweep_iterator(), range(_MOST_JOBS + 1), strict=False)
            )
            if not count:
                raise FeatvizError(f"the sweep {override.input_line} is empty.")
            jobs *= count
    if jobs > _MOST_JOBS:
        raise FeatvizError(
            f"the sweep is past the limit of {_MOST_JOBS:,} jobs.",
            "Select many channels in one job, as in channel=0-511, and split it with shards.",
        )
