"""Where a model's code and weights come from: a preset, a hub, or the user's own files."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from featviz.digest import digest
from featviz.errors import FeatvizError, brief, closest, plural
from featviz.models import checkpoints, glyphs, hubs, user_code
from featviz.models.built import Built
from featviz.models.checkpoints import Checkpoint, Part
from featviz.models.head_size import Arguments, fitted
from featviz.models.random_weights import differing, under_another_seed
from featviz.models.recorded_arguments import arguments_for
from featviz.network import Network
from featviz.network.borrow import unwrap
from featviz.network.pedigree import Pedigree
from featviz.records import facts
from featviz.records.facts import GIVEN, MEASURED, STATED, Fact
from featviz.records.privacy import publishable

PRESETS = {
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
    "vit": "hf:google/vit-base-patch16-224",
    "glyphs": "glyphs",
}
_HUBS = {"timm": hubs.from_timm, "torchvision": hubs.from_torchvision, "hf": hubs.from_transformers}
_MOST_NAMED = 4


class Origin:
    """Builds the model that a model string names, with its weights, and remembers how."""

    def __init__(
        self,
        spec: str,
        weights: str | os.PathLike[str] | None,
        key: str | None,
        skipped: Sequence[str],
        trust_pickle: bool,
        arguments: Arguments,
    ) -> None:
        self.spec, self.key, self.trust_pickle = spec, key, trust_pickle
        self.is_random = weights is not None and str(weights).lower() == "none"
        self.file = None if weights is None or self.is_random else checkpoints.locate(weights)
        kind = PRESETS.get(spec, spec).partition(":")[0]
        self._is_whole = spec.lower().endswith(checkpoints.SUFFIXES) and kind not in _HUBS
        self._is_users_code = not self._is_whole and kind not in (*_HUBS, "glyphs")
        if self.file is None and (skipped or (key is not None and not self._is_whole)):
            raise FeatvizError(
                "weights_key and weights_skip choose parts of a checkpoint.", "Add weights=FILE."
            )
        if self.is_random and self._is_whole:
            raise FeatvizError(f"'{spec}' holds its weights too.", "Leave out weights=none.")
        self._arguments = arguments
        self._part: Part | None = None
        self._left_out: list[str] = []
        if self.file is not None:
            hubs.ask_about_rescaling(spec, arguments)
            built, recorded, checkpoint = self._as_recorded(self.file, arguments)
            built, self._arguments = fitted(built, arguments | recorded, checkpoint, self._seeded)
            self._part, self._left_out = checkpoint.load_into(unwrap(built.module), skipped)
        elif self._is_users_code and not self.is_random:
            other = under_another_seed(lambda: self._built(arguments).module)
            built = self._seeded(arguments)
            built = dataclasses.replace(built, random=differing(built.module, other))
        else:
            built = self._seeded(arguments)
        self.built = built
        self._fitted = [name for name in self._arguments if name not in arguments]

    def describe(self, net: Network) -> None:
        """Give the network its names, and the facts of where it is from."""
        built, public = self.built, publishable("model", self.spec)
        # A folder outside the working one, or a name from the environment, is private.
        is_public = public in PRESETS or built.name in public or "local-dir:" in self.spec
        name = self.spec if self.spec in PRESETS else built.name
        name = name if is_public or built.users_own else type(net.module).__name__
        weights_name, weights = self._weights(name)
        source = digest(built.source, self._arguments)
        net.pedigree = Pedigree(name, self.spec, source, built.code, weights_name, built.labels)
        known = {facts.WEIGHTS: weights}
        if self._arguments:
            shown = publishable("model_args", self._arguments, net.has_in_code)
            text = ", ".join(f"{name}={value}" for name, value in shown.items())
            fact = Fact(text, MEASURED, f"{', '.join(self._fitted)} from the checkpoint")
            known[facts.ARGUMENTS] = fact if self._fitted else Fact(text, GIVEN)
        net.facts = known | net.facts

    def _weights(self, model: str) -> tuple[str, Fact]:
        """What the weights are called, if they aren't the model's own, and the fact about them."""
        if self.is_random:
            return "none", Fact("random", GIVEN, "weights=none")
        if self.file is None and not self._is_whole:
            if self.built.users_own:
                return "", Fact("those that its code sets", MEASURED, "the same under two seeds")
            return "", Fact(f"the pretrained ones of {model}", STATED)
        file, evidence = publishable("weights", self.file or Path(self.spec)), ""
        under = self._part.name if self._part else self.key
        if self._left_out:
            some = ", ".join(self._left_out[:_MOST_NAMED])
            evidence = f"{plural(len(self._left_out), 'key')} left out, such as {some}"
        name = ":".join(filter(None, [file, publishable("weights_key", self.key)]))
        return name, Fact(f"{file}, under '{under}'" if under else file, GIVEN, evidence)

    def stored_normalization(self) -> str | None:
        """The keys for a mean and a deviation that a wrapper of the model has saved beside it."""
        found = {
            key.replace("_", ".").rpartition(".")[2]: value.flatten().tolist()
            for key, value in (self._part.others if self._part else {}).items()
            if isinstance(value, Tensor) and value.numel() in (1, 3) and "running" not in key
        }
        if not {"mean", "std"} <= found.keys():
            return None
        mean, std = (",".join(f"{x:.6g}" for x in found[name]) for name in ("mean", "std"))
        return f"input.mean=[{mean}] input.std=[{std}]"

    def _as_recorded(self, file: Path, arguments: Arguments) -> tuple[Built, Arguments, Checkpoint]:
        """The model, built with the arguments that its checkpoint has recorded, those, and that."""
        is_own = self._is_users_code and ":" in self.spec
        try:
            built = self._seeded(arguments)
        except FeatvizError:
            if not is_own:
                raise
            built = None  # it may need those arguments
        try:
            checkpoint = Checkpoint.read(
                file, unwrap(built.module) if built else None, self.key, self.trust_pickle
            )
        except FeatvizError:
            built = built or self._seeded(arguments)  # the model's own fault comes first
            raise
        recorded = {}
        if is_own and checkpoint.recorded and callable(maker := user_code.find(self.spec)[0]):
            is_built = isinstance(maker, torch.nn.Module)
            recorded = {} if is_built else arguments_for(maker, checkpoint.recorded, arguments)
        if recorded or built is None:
            built = self._seeded(arguments | recorded)
        return built, recorded, checkpoint

    def _seeded(self, arguments: Arguments) -> Built:
        torch.default_generator.manual_seed(0)  # random weights are the same at every run
        return self._built(arguments)

    def _built(self, arguments: dict[str, Any]) -> Built:
        spec, pretrained = self.spec, self.file is None and not self.is_random
        kind, _, name = PRESETS.get(spec, spec).partition(":")
        if self._is_whole:
            key = None if self.file else self.key
            module = checkpoints.whole_model(checkpoints.locate(spec), key, self.trust_pickle)
            name = type(unwrap(module)).__name__
            return Built(module, name, Path(spec).expanduser(), users_own=True)
        if spec != "glyphs" and not name and not spec.endswith(".py"):
            raise FeatvizError(
                f"unknown model '{spec}'.",
                closest(spec, PRESETS),
                f"Give a preset ({', '.join(PRESETS)}), timm:NAME, torchvision:NAME, hf:REPO,",
                "path/file.py:Name or package.module:Name.",
            )
        try:
            if spec == "glyphs":
                return glyphs.build(pretrained, arguments)
            if kind in _HUBS:
                return _HUBS[kind](name, pretrained, arguments)
            return user_code.build(spec, arguments)
        except FeatvizError:
            raise
        except Exception as error:
            raise FeatvizError(
                f"'{spec}' can't be built ({brief(error)}).",
                "Give its constructor's arguments as model_args.NAME=VALUE.",
            ) from error
