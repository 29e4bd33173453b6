"""Sparse autoencoders: their codes, and the files of ViT-Prisma and overcomplete."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from featviz.digest import digest
from featviz.errors import FeatvizError, brief
from featviz.unpickling import read_checkpoint

_CHUNK_NUMBERS = 1 << 23  # of the pre-activations that TopK needs at once
_NORMALIZATIONS = ("layer_norm", "constant_norm_rescale")
_ALIGNED, _MOVES, _PAST_ZERO = 0.2, 16, 1.001
_PRISMA = {"W_enc", "b_enc", "W_dec", "b_dec", "b_gate", "r_mag", "b_mag"}
_ENCODER = "encoder.final_block.0"
_OVERCOMPLETE = {f"{_ENCODER}.weight", f"{_ENCODER}.bias", "thresholds"}
_OVERCOMPLETE |= {"dictionary._weights", "dictionary.multiplier"}
_WEIGHT_FILES = (".pt", ".pth", ".safetensors", ".bin")


@dataclass(frozen=True, eq=False)
class Dictionary:
    """A code is `(normalized(x) - centre) @ encoder.T + bias` where that passes, and else 0."""

    encoder: Tensor  # (features, channels), as is the decoder
    bias: Tensor
    decoder: Tensor
    centre: Tensor
    normalization: str | None = None
    k: int | None = None
    floors: Tensor | None = None  # JumpReLU's thresholds, or where a gated feature's gate opens
    class_token: bool = False

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(self.encoder, self.bias, self.centre, self.normalization, self.k, self.floors)

    @functools.cached_property
    def _copies(self) -> dict[torch.device, Dictionary]:
        return {self.encoder.device: self}

    def to(self, device: torch.device) -> Dictionary:
        if device not in self._copies:
            values = {field.name: getattr(self, field.name) for field in fields(self)}
            moved: Any = {k: x.to(device) for k, x in values.items() if isinstance(x, Tensor)}
            self._copies[device] = replace(self, **moved)
        return self._copies[device]

    def normalized(self, values: Tensor) -> Tensor:
        """`values` are `(..., channels)`."""
        if self.normalization == "layer_norm":
            return (values - values.mean(-1, keepdim=True)) / (values.std(-1, keepdim=True) + 1e-5)
        if self.normalization == "constant_norm_rescale":
            return F.normalize(values, dim=-1) * values.shape[-1] ** 0.5
        return values

    def codes(self, values: Tensor, features: Tensor) -> Tensor:
        """`(rows, features)` for `(rows, channels)`. Only TopK needs the other features too."""
        centred = self.normalized(values) - self.centre
        own = centred @ self.encoder[features].T + self.bias[features]
        passed = own > (0 if self.floors is None else self.floors[features].clamp(min=0))
        if self.k:
            winners = []
            for rows in centred.detach().split(max(_CHUNK_NUMBERS // len(self.encoder), 1)):
                every = torch.addmm(self.bias, rows, self.encoder.T)
                winners.append(every[:, features] >= every.topk(self.k).values[:, -1:])
            passed &= torch.cat(winners)
        return own.where(passed, 0)

    def ways_to_lower(self, features: list[int]) -> Tensor:
        """`(features, channels)`: each row lowers its feature by 1, and leaves the others of them.

        They are made of the decoder's rows, unless the encoder hardly reads those.
        """
        reads, writes = self.encoder[features].double(), self.decoder[features].double()
        writes = writes.where((F.cosine_similarity(reads, writes) > _ALIGNED)[:, None], reads)
        return (torch.linalg.pinv(writes @ reads.T) @ writes).float()

    def without(self, values: Tensor, features: Tensor, ways: Tensor) -> Tensor:
        """`(..., channels)` in which these features are off. Places where all are off stay."""
        rows = values.reshape(-1, values.shape[-1])
        fires = self.codes(rows, features).any(1, keepdim=True)
        # A normalization undoes a part of each move, so it is then repeated.
        for _ in range(_MOVES if self.normalization in _NORMALIZATIONS else 1):
            normalized = self.normalized(rows)
            scale = rows.std(1, keepdim=True) / normalized.std(1, keepdim=True).clamp(min=1e-12)
            excess = (normalized - self.centre) @ self.encoder[features].T + self.bias[features]
            rows = rows - (excess.clamp(min=0) * fires * _PAST_ZERO * scale.nan_to_num(1)) @ ways
        return rows.view(values.shape)

    def unexplained(self, values: Tensor) -> float:
        """The squared error of its reconstruction, as a share of the values' variance."""
        wanted = self.normalized(values)
        codes = self.codes(values, torch.arange(len(self.encoder), device=values.device))
        error = codes @ self.decoder + self.centre - wanted
        return float(error.square().sum() / (wanted - wanted.mean(0)).square().sum())


def read_dictionary(source: Path, k: int | None) -> Dictionary:
    """From a file, or the folder that holds one. No code in it runs."""
    files = (
        [x for x in sorted(source.iterdir()) if x.suffix in _WEIGHT_FILES]
        if source.is_dir()
        else [source]
    )
    files = [file for file in files if "sparsity" not in file.name] or files
    if len(files) != 1 or not files[0].is_file():
        raise FeatvizError(
            f"sae: '{source}' must be a dictionary's file, or a folder with one.",
            f"Choose from: {', '.join(file.name for file in files)}" if files[1:] else "",
        )
    content = read_checkpoint(files[0], None, None, bystanders=("vit_prisma",))
    for key in ("state_dict", "model_state_dict", "model"):
        content = content.get(key, content) if isinstance(content, Mapping) else {}
    state = {key: x.float() for key, x in content.items() if isinstance(x, Tensor)}
    known = _PRISMA if "W_enc" in state else _OVERCOMPLETE
    if other := sorted(state.keys() - known):
        raise _unsupported(files[0], f"one with {', '.join(other[:3])}")
    try:
        found = (
            _from_prisma(state, files[0], k) if known is _PRISMA else _from_overcomplete(state, k)
        )
    except KeyError as error:
        raise _unsupported(files[0], f"one without {error}") from error
    except (RuntimeError, IndexError) as error:
        raise FeatvizError(f"the tensors of '{files[0]}' don't fit each other.") from error
    features, channels = found.encoder.shape if found.encoder.ndim == 2 else (0, 0)
    shapes = [found.bias.shape, found.decoder.shape, found.centre.shape]
    if shapes != [(features,), (features, channels), (channels,)] or (
        found.floors is not None and found.floors.shape != (features,)
    ):
        listed = ", ".join(f"{name} {list(x.shape)}" for name, x in state.items())
        raise FeatvizError(f"the tensors of '{files[0]}' don't fit each other: {listed}.")
    if (found.k or 0) > len(found.encoder):
        raise FeatvizError(
            f"k={found.k} is more than the dictionary's {len(found.encoder)} features."
        )
    return found


class _TopK(BaseModel):
    k: PositiveInt | None = None


class _PrismaConfig(BaseModel):
    activation_fn_str: str
    activation_fn_kwargs: _TopK | None = None
    normalize_activations: str | None = None
    architecture: str | None = None
    is_transcoder: bool | None = None
    cls_token_only: bool | None = None


def _fault(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return brief(error)
    return ": ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"]])


def _from_prisma(state: dict[str, Tensor], file: Path, k: int | None) -> Dictionary:
    try:
        config = _PrismaConfig.model_validate_json(file.with_name("config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise FeatvizError(
            f"'{file}' needs its config.json beside it ({_fault(error)}).",
            "That says how its codes are computed.",
        ) from error
    activation, normalization = config.activation_fn_str, config.normalize_activations
    for value, supported in (
        (activation, ("relu", "topk")),
        (normalization, (None, "none", *_NORMALIZATIONS)),
        (
            "transcoder" if config.is_transcoder else config.architecture,
            (None, "standard", "gated"),
        ),
    ):
        if value not in supported:
            raise _unsupported(file, str(value))
    own = (config.activation_fn_kwargs or _TopK()).k if activation == "topk" else 0
    if own is None and not k:
        raise FeatvizError(f"'{file}' is a TopK dictionary, but its config has no k.", "Add k=.")
    if None not in (own, k) and own != k:
        raise FeatvizError(f"k={k} contradicts the config of '{file}'.", "Leave it out.")
    encoder, floors = state["W_enc"].T, None
    bias = state["b_mag" if "b_gate" in state else "b_enc"]
    if "b_gate" in state:  # the gate opens where the magnitude passes a fixed value
        scale = state["r_mag"].exp()
        encoder, floors = encoder * scale[:, None], bias - state["b_gate"] * scale
    parts = encoder.contiguous(), bias, state["W_dec"], state["b_dec"]
    return Dictionary(*parts, normalization, own or k, floors, bool(config.cls_token_only))


def _from_overcomplete(state: dict[str, Tensor], k: int | None) -> Dictionary:
    encoder, jumps = state[f"{_ENCODER}.weight"], "thresholds" in state
    if k is None and not jumps:
        raise FeatvizError(
            "overcomplete's files don't say how many features TopK keeps.",
            "Give the k that it was trained with, or k=0 for a plain ReLU dictionary.",
        )
    if k and jumps:
        raise FeatvizError("this is a JumpReLU dictionary, so k= means nothing.", "Leave it out.")
    decoder = (
        F.normalize(state["dictionary._weights"])
        * state.get("dictionary.multiplier", torch.zeros(())).exp()
    )
    floors = state["thresholds"].exp() if jumps else None
    return Dictionary(
        encoder, state[f"{_ENCODER}.bias"], decoder, torch.zeros(encoder.shape[1]), None, k, floors
    )


def _unsupported(file: Path, kind: str) -> FeatvizError:
    return FeatvizError(
        f"'{file}' is a kind of dictionary that featviz doesn't read: {kind}.",
        "It reads the ReLU, TopK, JumpReLU and gated ones of ViT-Prisma and overcomplete.",
        "In Python, pass any function from activations to codes as the sae.",
    )
