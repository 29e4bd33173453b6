"""The files of ViT-Prisma, SAELens, saev and overcomplete, as one kind of `Dictionary`.

ViT-Prisma's may be ReLU, TopK or gated, and SAELens's also JumpReLU. saev's may be ReLU, TopK or
BatchTopK, and their input is centred up to schema 1, as saev did when it wrote those.
overcomplete's may be ReLU, TopK or JumpReLU, with a linear encoder. No code in a file runs.
"""

from __future__ import annotations

import io
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from featviz import limits
from featviz.errors import FeatvizError, brief
from featviz.formats.text_files import read_text
from featviz.formats.unpickling import read_checkpoint
from featviz.objectives.dictionaries import NORMALIZATIONS, Dictionary

State = dict[str, Tensor]
_PLAIN = {"W_enc", "b_enc", "W_dec", "b_dec"}
_LENS = _PLAIN | {"b_gate", "r_mag", "b_mag", "threshold", "log_threshold"}
_ENCODER = "encoder.final_block.0"
_OVERCOMPLETE = {f"{_ENCODER}.weight", f"{_ENCODER}.bias", "thresholds"}
_OVERCOMPLETE |= {"dictionary._weights", "dictionary.multiplier"}
_WEIGHT_FILES = (".pt", ".pth", ".safetensors", ".bin")
_ARCHITECTURES = (None, "standard", "gated", "jumprelu", "topk")
_NEWEST_SAEV = 5


def read_dictionary(source: Path, k: int | None) -> Dictionary:
    """From a file, or the folder that holds one. No code in it runs."""
    file = _weights_in(source)
    header, content = _read_saev(file) or (None, read_checkpoint(file, None, None))
    embedded = content.get("cfg") if isinstance(content, Mapping) else None
    for key in ("state_dict", "model_state_dict", "model"):
        content = content.get(key, content) if isinstance(content, Mapping) else {}
    state = {key: x.float() for key, x in content.items() if isinstance(x, Tensor)}
    known = _LENS if "W_enc" in state else _OVERCOMPLETE
    allowed = known if header is None else _PLAIN | {"activation.threshold"}
    if other := sorted(state.keys() - allowed):
        raise _unsupported(file, f"one with {', '.join(other[:3])}")
    try:
        if header is not None:
            found = _from_saev(state, header, file, k)
        elif known is _LENS:
            found = _from_lens(state, _config_of(file, embedded), file, k)
        else:
            found = _from_overcomplete(state, k)
    except KeyError as error:
        raise _unsupported(file, f"one without {error}") from error
    except (RuntimeError, IndexError, TypeError, AttributeError) as error:
        raise FeatvizError(
            f"the parts of '{file}' don't fit each other ({brief(error)})."
        ) from error
    features, channels = found.encoder.shape if found.encoder.ndim == 2 else (0, 0)
    shapes = [found.bias.shape, found.decoder.shape, found.centre.shape]
    if shapes != [(features,), (features, channels), (channels,)] or (
        found.floors is not None and found.floors.shape != (features,)
    ):
        listed = ", ".join(f"{name} {list(x.shape)}" for name, x in state.items())
        raise FeatvizError(f"the tensors of '{file}' don't fit each other: {listed}.")
    if (found.k or 0) > features:
        raise FeatvizError(f"k={found.k} is more than the dictionary's {features} features.")
    return found


def _weights_in(source: Path) -> Path:
    files = [source]
    if source.is_dir():
        files = [x for x in sorted(source.iterdir()) if x.suffix in _WEIGHT_FILES]
    files = [file for file in files if "sparsity" not in file.name] or files
    if len(files) != 1 or not files[0].is_file():
        raise FeatvizError(
            f"sae: '{source}' must be a dictionary's file, or a folder with one.",
            f"Choose from: {', '.join(file.name for file in files)}" if files[1:] else "",
        )
    return files[0]


class _TopK(BaseModel):
    k: PositiveInt | None = None


class _Metadata(BaseModel):
    hook_name: str | None = None
    hook_head_index: int | None = None


class _Config(_TopK, _Metadata):
    """ViT-Prisma's, and that of SAELens, which it was made from."""

    architecture: str | None = None
    activation_fn_str: str | None = None
    activation_fn: str | None = None
    activation_fn_kwargs: _TopK | None = None
    normalize_activations: str | bool | None = None
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    reshape_activations: str | None = None
    d_in: int | None = None
    d_sae: int | None = None
    is_transcoder: bool | None = None
    cls_token_only: bool | None = None
    hook_point_layer: int | None = None
    layer_subtype: str | None = None
    hook_point_head_index: int | None = None
    metadata: _Metadata | None = None


def _config_of(file: Path, embedded: object) -> _Config:
    """The one in the file itself, or else the one beside it."""
    beside = next(
        (x for x in map(file.with_name, ("cfg.json", "config.json")) if x.is_file()), None
    )
    inside = embedded if isinstance(embedded, Mapping) else getattr(embedded, "__dict__", {})
    try:
        if inside.keys() & {"architecture", "activation_fn_str"}:
            return _Config.model_validate(dict(inside))
        return _Config.model_validate_json(read_text(beside or file.with_name("config.json")))
    except (OSError, ValueError) as error:
        fault = brief(error)
        if isinstance(error, ValidationError):
            fault = ": ".join([*map(str, error.errors()[0]["loc"]), error.errors()[0]["msg"]])
        raise FeatvizError(
            f"'{file}' needs its config.json or cfg.json beside it ({fault}).",
            "That says how its codes are computed.",
        ) from error


def _from_lens(state: State, config: _Config, file: Path, k: int | None) -> Dictionary:
    kind, normalization = config.architecture, config.normalize_activations or "none"
    activation = config.activation_fn_str or config.activation_fn or (kind and "relu")
    metadata = config.metadata or config
    heads = (metadata.hook_head_index, config.hook_point_head_index)
    for value, supported in (
        ("transcoder" if config.is_transcoder else kind, _ARCHITECTURES),
        (activation or "one whose config names no activation", ("relu", "topk")),
        (normalization, ("none", *NORMALIZATIONS)),
        (config.reshape_activations, (None, "none", "hook_z")),
        (heads == (None, None) or "one of a single head", (True,)),
    ):
        if value not in supported:
            raise _unsupported(file, str(value))
    encoder, bias = state["W_enc"].T, state["b_mag" if "b_gate" in state else "b_enc"]
    stated = config.d_sae or len(encoder), config.d_in or encoder.shape[1]
    floors = state["log_threshold"].exp() if "log_threshold" in state else state.get("threshold")
    has = {"gated": "b_gate" in state, "jumprelu": floors is not None}
    if stated != encoder.shape or not has.get(kind or "", True):
        raise FeatvizError(
            f"the config beside '{file}' is another dictionary's: it describes a "
            f"{kind or activation} one of {stated[0]} features on {stated[1]} channels.",
            "Put the config that was saved with these weights beside them.",
        )
    is_top_k = "topk" in (activation, kind)
    own = (config.k or (config.activation_fn_kwargs or config).k) if is_top_k else 0
    if "b_gate" in state:  # the gate opens where the magnitude passes a fixed value
        scale = state["r_mag"].exp()
        encoder, floors = encoder * scale[:, None], bias - state["b_gate"] * scale
    if config.rescale_acts_by_decoder_norm:
        lengths = state["W_dec"].norm(dim=1, keepdim=True)
        encoder, bias = encoder * lengths, bias * lengths[:, 0]
        state = state | {"W_dec": state["W_dec"] / lengths}
    hook = config.layer_subtype and f"blocks.{config.hook_point_layer}.{config.layer_subtype}"
    found = Dictionary(
        encoder.contiguous(),
        bias,
        state["W_dec"],
        state["b_dec"],
        None if normalization == "none" else str(normalization),
        _settled_k(own, k, file),
        floors,
        bool(config.cls_token_only),
        hook=hook or metadata.hook_name or "",
    )
    return found if config.apply_b_dec_to_input else _uncentred(found)


def _read_saev(file: Path) -> tuple[dict[str, Any], Any] | None:
    """saev writes a line of JSON, and then what `torch.save` does."""
    with file.open("rb") as opened:
        line = opened.readline(limits.MAX_TEXT_BYTES) if opened.peek(2)[:2] == b'{"' else b""
        if not line.endswith(b"}\n"):
            return None
        try:
            return json.loads(line), torch.load(io.BytesIO(opened.read()), "cpu", weights_only=True)
        except Exception as error:
            raise FeatvizError(
                f"'{file}' starts as saev's files do, but is cut off or damaged after that.",
                "Copy or download it again.",
            ) from error


def _from_saev(state: State, header: dict[str, Any], file: Path, k: int | None) -> Dictionary:
    schema, config = header.get("schema", 0), header.get("cfg", header)
    activation = config.get("activation") or {"cls": header.get("cls", "Relu"), "params": config}
    kind = "Relu" if activation["cls"].startswith("SparseAutoencoder") else activation["cls"]
    threshold = state.get("activation.threshold")
    if schema > _NEWEST_SAEV or kind not in ("Relu", "TopK", "BatchTopK"):
        raise _unsupported(file, f"saev's {kind} of schema {schema}")
    # saev took b_dec from the input at first, and stopped doing so within its schema 2.
    if schema == 2 and "d_vit" in config:
        raise _unsupported(file, "saev's schema 2, which doesn't say whether its input is centred")
    if kind == "BatchTopK" and threshold is None:
        raise _unsupported(file, "a BatchTopK without a threshold, whose codes depend on the batch")
    encoder = state["W_enc"].T.contiguous()
    stated = min(activation["params"]["top_k"], len(encoder)) if kind == "TopK" else 0
    own = _settled_k(stated, k, file)
    floors = None if threshold is None else threshold.expand(len(encoder))
    parts = encoder, state["b_enc"], state["W_dec"], state["b_dec"]
    found = Dictionary(*parts, None, own, floors, is_signed=kind == "TopK")
    return found if schema < 2 else _uncentred(found)


def _from_overcomplete(state: State, k: int | None) -> Dictionary:
    encoder, jumps = state[f"{_ENCODER}.weight"], "thresholds" in state
    if k is None and not jumps:
        raise FeatvizError(
            "overcomplete's files don't say how many features TopK keeps.",
            "Give the k that it was trained with, or k=0 for a plain ReLU dictionary.",
        )
    if k and jumps:
        raise FeatvizError("this is a JumpReLU dictionary, so k= means nothing.", "Leave it out.")
    scale = state.get("dictionary.multiplier", torch.zeros(())).exp()
    decoder = F.normalize(state["dictionary._weights"]) * scale
    centre = torch.zeros(encoder.shape[1])
    floors = state["thresholds"].exp() if jumps else None
    return Dictionary(encoder, state[f"{_ENCODER}.bias"], decoder, centre, None, k, floors)


def _settled_k(own: int | None, given: int | None, file: Path) -> int | None:
    """`own` is 0 for a dictionary without TopK, and None where its config leaves the k out."""
    if own is None and not given:
        raise FeatvizError(f"'{file}' is a TopK dictionary, but its config has no k.", "Add k=.")
    if None not in (own, given) and own != given:
        raise FeatvizError(f"k={given} contradicts the config of '{file}'.", "Leave it out.")
    return own or given


def _uncentred(found: Dictionary) -> Dictionary:
    """For an encoder that takes its input as it is, while the decoder still adds its bias."""
    return replace(found, bias=found.bias + found.encoder @ found.centre)


def _unsupported(file: Path, kind: str) -> FeatvizError:
    return FeatvizError(
        f"'{file}' is a kind of dictionary that featviz doesn't read: {kind}.",
        "It reads the ReLU, TopK, JumpReLU and gated ones of ViT-Prisma, SAELens, saev and",
        "overcomplete. In Python, pass the loaded autoencoder, or a function to its codes.",
    )
