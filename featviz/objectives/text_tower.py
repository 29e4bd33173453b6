"""The text tower of a CLIP-like model from transformers or open_clip, or OpenAI's own."""

from __future__ import annotations

import contextlib
import importlib.util
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from featviz.errors import FeatvizError, brief
from featviz.network.batching import Batching
from featviz.progress import Advance

HF_EXTRA = "In featviz's folder, run: pip install '.[hf]'"
_CLIPS_WORDS = 49408
_places: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


@torch.no_grad()
def embed_texts(model: Any, texts: Sequence[str], advance: Advance = lambda _: None) -> Tensor:
    """`(texts, width)`, each of length 1."""
    if hasattr(model, "encode_text"):
        return _encoded(model, texts)
    if not hasattr(model, "get_text_features"):
        raise FeatvizError(
            f"{type(model).__name__} has no text tower.",
            "Choose a CLIP-like model, such as hf:google/siglip-base-patch16-224.",
        )
    tokenizer, prompts = _tokenizer(model), _as_trained(model, texts)
    # SigLIP was trained on prompts that are padded to their full length, without a mask.
    padded = _is_siglip(model)
    longest = model.config.text_config.max_position_embeddings
    for text, numbers in zip(texts, tokenizer(prompts, verbose=False)["input_ids"], strict=True):
        _check_length(text, len(numbers), longest)

    def embed(some: list[str]) -> Tensor:
        tokens = tokenizer(
            some,
            padding="max_length" if padded else True,
            max_length=longest if padded else None,
            return_attention_mask=not padded,
            return_tensors="pt",
        )
        vectors = pooled(model.get_text_features(**tokens.to(model.device)))
        advance(len(some))
        return vectors

    return torch.cat(Batching.on(model.device).map(embed, prompts))


def _encoded(model: Any, texts: Sequence[str]) -> Tensor:
    """Such a model doesn't carry its tokenizer. Its vocabulary shows whether that is CLIP's."""
    tower = getattr(model, "text", model)
    words = getattr(getattr(tower, "token_embedding", None), "num_embeddings", None)
    package = next(filter(importlib.util.find_spec, ("open_clip", "clip")), None)
    if words != _CLIPS_WORDS or package is None:
        raise FeatvizError(
            f"{type(model).__name__} has encode_text, but featviz doesn't have its tokenizer.",
            "For CLIP's own, run: pip install open_clip_torch" if words == _CLIPS_WORDS else "",
            "Or embed the prompt yourself, and pass that to fv.direction on the image's embedding.",
        )
    length = tower.context_length
    tokens = importlib.import_module(package).tokenize(list(texts), 100 * length)
    for text, row in zip(texts, tokens, strict=True):
        _check_length(text, int(row.argmax()) + 1, length)  # the last word ends each text
    tokens = tokens[:, :length].to(tower.token_embedding.weight.device)
    return torch.cat(Batching.on(tokens.device).map(lambda x: pooled(model.encode_text(x)), tokens))


def _check_length(text: str, length: int, longest: int) -> None:
    if length > longest:
        raise FeatvizError(
            f"'{text[:40]}…' has {length} tokens, and the model reads only {longest}.",
            "Shorten it.",
        )


def tokens_of(model: Any, texts: Sequence[str]) -> list[list[int]]:
    return list(_tokenizer(model)(_as_trained(model, texts), verbose=False)["input_ids"])


def _is_siglip(model: Any) -> bool:
    return model.config.model_type.startswith("siglip")


def _as_trained(model: Any, texts: Sequence[str]) -> list[str]:
    """SigLIP was trained on lower case, but SigLIP 2 comes with a tokenizer of both cases."""
    return [text.lower() if _is_siglip(model) else text for text in texts]


def pooled(features: Any) -> Tensor:
    """A tower's embeddings at length 1. transformers 5 returns them among other outputs."""
    return F.normalize(getattr(features, "pooler_output", features).float().cpu())


def keep_origin(model: Any, place: dict[str, Any]) -> None:
    """Note which revision and subfolder the model is from, so that its tokenizer is too."""
    _places[model] = place


def _tokenizer(model: Any) -> Any:
    from transformers import AutoTokenizer

    repo, place = model.config.name_or_path, _places.get(model, {})
    with contextlib.suppress(OSError, ValueError, TypeError):
        cached = AutoTokenizer.from_pretrained(repo, local_files_only=True, **place)
        # Where only the config is cached, transformers 5 makes one that knows no word.
        if len(cached) > len(cached.added_tokens_decoder):
            return cached
    try:
        return AutoTokenizer.from_pretrained(repo, **place)
    except (OSError, ValueError, ImportError) as error:
        raise FeatvizError(
            f"the tokenizer of '{repo}' can't be loaded ({brief(error)}).",
            "The model must come from a folder or repository that has one.",
            f"Some need sentencepiece and protobuf. {HF_EXTRA}",
        ) from error
