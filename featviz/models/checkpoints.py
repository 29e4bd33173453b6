"""Find the part of a checkpoint that fits a model's own keys and shapes, and load it strictly."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from featviz.errors import FeatvizError
from featviz.formats.shell import quoted
from featviz.formats.unpickling import read_checkpoint
from featviz.models.recorded_arguments import recorded_arguments
from featviz.network import questions

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".tar", ".safetensors")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "model_state", "module", "weights")
_WRAPPERS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_OPTIMIZER = re.compile(r"optim(?!ized|al)")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
# The first part of a key that plainly belongs to the training, or to another network.
_OUTSIDE = re.compile(
    r"(.*_)?(loss(es)?|criterion|(class|pos)_weights?|queue|metrics?|teacher|discriminator)(_.*)?",
    re.IGNORECASE,
)
_BYTES = (torch.int8, torch.uint8)
_MOST_NAMED, _MOST_CHOICES = 4, 12


@dataclass(frozen=True)
class Part:
    """The entries of a checkpoint that lie under one key and prefix, without those."""

    name: str
    state: dict[str, Any]
    others: dict[str, Any]  # the entries beside the prefix

    def misshapen(self, wanted: Mapping[str, Any]) -> dict[str, Tensor]:
        return {
            key: value
            for key, value in self.state.items()
            if isinstance(value, Tensor) and isinstance(wanted.get(key), Tensor)
            if not nn.parameter.is_lazy(wanted[key]) and value.shape != wanted[key].shape
        }

    def fit(self, wanted: Mapping[str, Any]) -> tuple[int, int]:
        """How many of the wanted weights it has, and how many of those in their shape."""
        present = sum(key in self.state and not _is_counter(key) for key in wanted)
        return present, present - len(self.misshapen(wanted))


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    states: dict[str, dict[str, Any]]  # each mapping that holds tensors, by its place in the file
    key: str | None  # the user's choice among its networks
    recorded: Mapping[str, Any]  # what Lightning keeps of the constructor's arguments

    @classmethod
    def read(cls, path: Path, module: nn.Module | None, key: str | None, trust: bool) -> Checkpoint:
        content = read_checkpoint(path, trust, module)
        states = dict(_state_dicts(content))
        if not states:
            raise FeatvizError(
                f"'{path}' holds no state dict.",
                "Save one with torch.save(model.state_dict(), path).",
                "" if trust else "If it holds a whole pickled model, add trust_pickle=true.",
            )
        return cls(path, states, key, recorded_arguments(content))

    def best_parts(self, module: nn.Module) -> list[Part]:
        """The parts that fit the module best, all equally well. The usual one comes first."""
        wanted = module.state_dict()
        parts = [x for place, state in self.states.items() for x in _parts(place, state, wanted)]
        if self.key is not None:
            fitting = [part.name for part in parts if part.fit(wanted)[0]]
            key = self.key.strip(".")
            named = [part for part in parts if f".{key}." in f".{part.name}."]
            most = max((part.fit(wanted) for part in named), default=None)
            parts = [x for x in named if x.name == key and x.fit(wanted) == most] or named
            if not parts:
                raise FeatvizError(
                    f"'{self.path}' has no network under the key '{self.key}'.",
                    f"Choose from: {', '.join(filter(None, fitting))}"
                    if any(fitting)
                    else "It holds only one, so leave weights_key out.",
                )
        best = max(part.fit(wanted) for part in parts)
        equals = [part for part in parts if part.fit(wanted) == best]
        return sorted(equals, key=lambda part: _unusualness(part.name))

    def load_into(self, module: nn.Module, skipped: Sequence[str]) -> tuple[Part, list[str]]:
        """Returns the part that is loaded, and the keys that are left out.

        `skipped` are the modules or keys of the file that the user says the model doesn't need.
        """
        (part, *rivals), wanted = self.best_parts(module), module.state_dict()
        state = part.state
        if self.path.name.endswith((".safetensors", ".safetensors.index.json")):
            state = _with_tied(state, wanted)
        state = {key: value for key, value in wanted.items() if _is_counter(key)} | state
        faults = {
            "Misshapen": [
                f"{key} is {list(value.shape)}, not {list(wanted[key].shape)}"
                for key, value in part.misshapen(wanted).items()
            ]
        }
        self._check_values(part, wanted)
        surplus: list[str] = []
        if not faults["Misshapen"]:
            # The module's own loading hooks may rename keys, so it has the last word.
            missing, surplus = module.load_state_dict(state, strict=False)
            faults = {"Missing": missing, "Not in the model": surplus if missing else []}
        if any(faults.values()):
            raise FeatvizError(
                f"the weights in '{self.path}' don't fit {type(module).__name__}.",
                *(f"{kind} ({len(keys)}): {_some(keys)}" for kind, keys in faults.items() if keys),
                "Check the class, and give its constructor's arguments as model_args.NAME=VALUE,",
                "such as model_args.num_classes for another head.",
            )
        _ask_which(self.path, part.name, [x.name for x in rivals if _differ(x, part, wanted)])
        copies = [x.name.removeprefix(part.name).strip(".") for x in rivals]
        if trained := [
            key
            for key in surplus
            if not any(f"{key}.".startswith(f"{name}.") for name in (*skipped, *copies))
            if not _lies_outside(key, state.get(key), wanted)
        ]:
            modules = ",".join(dict.fromkeys(_outermost_absent(key, wanted) for key in trained))
            questions.ask(
                f"'{self.path}' has weights that {type(module).__name__} has no place for.",
                f"Not in the model ({len(trained)}): {_some(trained)}",
                "Check the class, and give its constructor's arguments as model_args.NAME=VALUE.",
                f"If its predictions don't need them, add {quoted(f'weights_skip=[{modules}]')}",
            )
        return part, [*surplus, *(() if rivals else part.others)]

    def _check_values(self, part: Part, wanted: Mapping[str, Any]) -> None:
        for key, own in wanted.items():
            value = part.state.get(key)
            if not (isinstance(value, Tensor) and isinstance(own, Tensor)):
                continue
            if value.is_meta:
                raise FeatvizError(
                    f"'{self.path}' has no numbers for {key}: it was saved from the meta device.",
                    "Save the model again once its weights are loaded.",
                )
            if own.is_floating_point() and (value.is_quantized or value.dtype in _BYTES):
                raise FeatvizError(
                    f"{key} is quantized in '{self.path}', but not in the model.",
                    "Give the checkpoint from before it was quantized.",
                )


def locate(weights: str | os.PathLike[str]) -> Path:
    path = Path(weights).expanduser()
    if path.is_dir():
        files = [x.name for x in sorted(path.iterdir()) if x.suffix in SUFFIXES]
        raise FeatvizError(
            f"'{weights}' is a folder, not a checkpoint file.",
            f"Name one in it: {_some(files)}" if files else "Name the file.",
        )
    if not path.is_file():
        raise FeatvizError(f"there is no checkpoint file at '{weights}'.")
    return path


def whole_model(path: Path, key: str | None, trust_pickle: bool) -> nn.Module:
    content = read_checkpoint(path, trust_pickle, None)
    parts = content if isinstance(content, Mapping) else {"": content}
    modules = {name: part for name, part in parts.items() if isinstance(part, nn.Module)}
    if not modules:
        raise FeatvizError(
            f"'{path}' holds weights, but not the model's class."
            if trust_pickle or any(_state_dicts(content))
            else f"'{path}' needs its own code: install that, and add trust_pickle=true.",
            f"Name the class too: model=path/file.py:Name weights={path}",
        )
    if key is not None and key not in modules:
        raise FeatvizError(f"'{path}' has no model '{key}'.", f"It has: {_some(list(modules))}")
    if key is None:
        key, *rivals = sorted(modules, key=lambda name: _unusualness(str(name)))
        _ask_which(path, str(key), [str(name) for name in rivals])
    return modules[key]


def _ask_which(path: Path, first: str, rivals: list[str]) -> None:
    """Only a network's own averaged copy gives way to it without a question."""
    if any(_AVERAGED.search(first) or not _AVERAGED.search(name) for name in rivals):
        questions.ask(
            f"'{path}' holds {len(rivals) + 1} networks that fit. Choose one:",
            *(quoted(f"weights_key={name or '.'}") for name in [first, *rivals][:_MOST_CHOICES]),
        )


def _state_dicts(content: Any, place: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each mapping that holds tensors, the usual places first."""
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple):
        content = {index: x for index, x in enumerate(content) if not isinstance(x, Tensor)}
    if not isinstance(content, Mapping):
        return
    for key in sorted(content, key=lambda key: (*_USUAL_KEYS, key).index(key)):
        if not _OPTIMIZER.search(str(key)):
            yield from _state_dicts(content[key], f"{place}.{key}".lstrip("."))
    if any(isinstance(value, Tensor) for value in content.values()):
        yield place, {_WRAPPERS.sub("", str(key)): value for key, value in content.items()}


def _parts(place: str, state: dict[str, Any], wanted: Mapping[str, Any]) -> Iterator[Part]:
    """One for each prefix that stands before a wanted key, such as DataParallel's."""
    cuts = ((key, dot.end()) for key in state for dot in re.finditer(r"\.", key))
    prefixes = dict.fromkeys(["", *(key[:end] for key, end in cuts if key[end:] in wanted)])
    for prefix in prefixes:
        inner = {key.removeprefix(prefix): x for key, x in state.items() if key.startswith(prefix)}
        others = {key: x for key, x in state.items() if not key.startswith(prefix)}
        yield Part(f"{place}.{prefix}".strip("."), _as_wanted(inner, wanted), others)


def _as_wanted(state: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Undo a DataParallel around an inner module, and apply the masks of torch's pruning."""
    plain = {}
    for key, value in state.items():
        bare = key.replace(".module.", ".")
        plain[bare if key not in wanted and bare in wanted else key] = value
    for key in wanted:
        if key not in plain and f"{key}_orig" in plain and f"{key}_mask" in plain:
            plain[key] = plain.pop(f"{key}_orig") * plain.pop(f"{key}_mask")
    return plain


def _unusualness(name: str) -> tuple[bool, int]:
    words = [word for word in name.split(".") if word and word not in _USUAL_KEYS]
    return bool(_AVERAGED.search(name)), len(words)


def _differ(one: Part, other: Part, wanted: Mapping[str, Any]) -> bool:
    pairs = ((one.state.get(key), other.state.get(key)) for key in wanted)
    return any(
        isinstance(x, Tensor) and not (y is not None and torch.equal(x, y)) for x, y in pairs
    )


def _is_counter(key: str) -> bool:
    """Old checkpoints lack it, and it changes nothing in eval mode."""
    return key.endswith("num_batches_tracked")


def _lies_outside(key: str, value: object, wanted: Mapping[str, Any]) -> bool:
    """Whether a key that the model lacks is plainly none of its own weights."""
    if not isinstance(value, Tensor) or not (value.ndim or value.is_floating_point()):
        return True  # a list or a counter
    if _OUTSIDE.fullmatch(key.partition(".")[0]):
        return True
    averaged = _AVERAGED.search(key)
    # An averaged copy has the name of its original, with or without the dots.
    bare = re.sub(r"[._]", "", key[: averaged.start()] + key[averaged.end() :]) if averaged else ""
    has_original = any(bare.endswith(re.sub(r"[._]", "", name)) for name in wanted)
    return bool(averaged) and (has_original or not value.ndim)


def _outermost_absent(key: str, wanted: Mapping[str, Any]) -> str:
    parents = (key[: dot.start()] for dot in re.finditer(r"\.", key))
    return next((x for x in parents if not any(name.startswith(f"{x}.") for name in wanted)), key)


def _with_tied(state: dict[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """safetensors stores tied weights once."""
    shared = {wanted[key].data_ptr(): state[key] for key in state if key in wanted}
    return {k: shared[v.data_ptr()] for k, v in wanted.items() if v.data_ptr() in shared} | state


def _some(keys: list[str]) -> str:
    return "; ".join(keys[:_MOST_NAMED])
