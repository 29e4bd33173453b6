"""An image-text model, and the embeddings of words and photos that it has kept on disk."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from featviz import limits
from featviz.digest import digest
from featviz.errors import FeatvizError, brief, log, plural
from featviz.formats.text_files import read_text
from featviz.images.photo_set import PhotoSet
from featviz.images.pictures import fits_png
from featviz.images.preparation import Preparation
from featviz.images.resampling import resize
from featviz.models import load
from featviz.network import Network
from featviz.network.batching import Batching
from featviz.network.devices.choice import choose_dtype
from featviz.objectives.text_tower import embed_texts, pooled, tokens_of
from featviz.progress import progress_bar
from featviz.store.own_results import encode_tensors, read_tensors
from featviz.store.user_cache import cache_folder, keep

Words = str | os.PathLike[str] | Sequence[str] | None
DESCRIBER = "google/siglip-base-patch16-224"
_TEMPLATE = "a photo of a {}."
_IN_A_FILE = 128


def read_words(words: Words) -> list[str]:
    source = Path(__file__).with_name("vocabulary.txt") if words is None else words
    try:
        if isinstance(source, str | os.PathLike):
            source = [x for x in read_text(Path(source).expanduser()).splitlines() if x[:1] != "#"]
        listed = list(dict.fromkeys(word.strip() for word in source if word.strip()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise FeatvizError(
            f"the words can't be read ({brief(error)}).", "Give a file with one word a line."
        ) from error
    if not 2 <= len(listed) <= limits.MAX_WORDS:
        raise FeatvizError(f"words: got {len(listed):,}, but need 2 to {limits.MAX_WORDS:,}.")
    return listed


class Describer:
    """An image-text model with a vocabulary. It is loaded when it is first needed."""

    def __init__(self, repo: str, vocabulary: list[str], device: str = "auto") -> None:
        self.repo, self.vocabulary, self.device = repo.removeprefix("hf:"), vocabulary, device
        self._of_photos: dict[tuple[PhotoSet, tuple[int, ...]], Tensor] = {}

    @functools.cached_property
    def net(self) -> Network:
        net = load(f"hf:{self.repo}", device=self.device)
        embed_texts(net.module, ["a"])  # which refuses a model without a text tower
        return net

    @functools.cached_property
    def identity(self) -> str:
        """A digest of its weights, its input, and how it cuts words into tokens."""
        return digest(self._model, tokens_of(self.net.module, self.vocabulary))

    @functools.cached_property
    def vectors(self) -> Tensor:
        """Each word's embedding."""
        model, prompts = self.net.module, [_TEMPLATE.format(word) for word in self.vocabulary]
        file = cache_folder("words") / f"{digest(self.identity, prompts)}.safetensors"
        if (kept := read_tensors(file)) is None:
            log.info(f"embedding {plural(len(prompts), 'word')}, once for this describer")
            with progress_bar(len(prompts), "words") as advance:
                kept = {"words": embed_texts(model, prompts, advance)}
            keep(file, encode_tensors(kept))
        return kept["words"]

    @property
    def sharpness(self) -> float:
        """What turns its cosines into the logits of a softmax."""
        return getattr(self.net.module, "logit_scale", torch.tensor(4.6)).detach().exp().item()

    def of_pictures(self, pictures: Sequence[Tensor]) -> Tensor:
        """`(pictures, width)`, for pictures in 0..1."""
        return self._embedded(pictures, len(pictures))

    def of_files(self, paths: Sequence[str]) -> Tensor:
        """The same for the central squares of photos that no model has scanned."""
        photos = PhotoSet(list(paths), self.net.shape, Preparation(), lambda _: False)
        return self.of_photos(photos, range(len(paths)))

    def of_photos(self, photos: PhotoSet, indices: Sequence[int]) -> Tensor:
        """The same for what a model saw of these photos. Files are read at the describer's size."""
        key = photos, tuple(indices)
        if key not in self._of_photos:
            if photos.files is not None and fits_png(photos.shape):
                photos = photos.rescaled(max(self.net.shape[1:]))
            parts = (indices[x : x + _IN_A_FILE] for x in range(0, len(indices), _IN_A_FILE))
            pictures = (picture for part in parts for picture in photos.pictures(part))
            self._of_photos[key] = self._embedded(pictures, len(indices))
        return self._of_photos[key]

    @functools.cached_property
    def _batching(self) -> Batching:
        return Batching.on(self.net.device)

    @functools.cached_property
    def _model(self) -> str:
        return digest(self.net.settings())

    @functools.cached_property
    def _folder(self) -> Path:
        return cache_folder(f"photos-{self._model}")

    @functools.cached_property
    def _kept(self) -> dict[str, Tensor]:
        files = (read_tensors(file) or {} for file in self._folder.glob("*.safetensors"))
        return {key: vector for kept in files for key, vector in kept.items()}

    def _embedded(self, pictures: Iterable[Tensor], count: int) -> Tensor:
        """Each is embedded once, and known again by a digest of its pixels, however it was read."""
        keys, waiting = list[str](), iter(pictures)
        with progress_bar(count if count > self._batching.size else 0, "photos") as advance:
            while some := [(digest(x), x) for x in itertools.islice(waiting, _IN_A_FILE)]:
                keys += [key for key, _ in some]
                if new := {key: picture for key, picture in some if key not in self._kept}:
                    with self.net.borrow():
                        vectors = torch.cat(self._batching.map(self._passed, list(new.values())))
                    self._keep({key: x.clone() for key, x in zip(new, vectors, strict=True)})
                advance(len(some))
        return torch.stack([self._kept[key] for key in keys])

    def _keep(self, new: dict[str, Tensor]) -> None:
        keep(self._folder / f"{digest(list(new))}.safetensors", encode_tensors(new))
        self._kept.update(new)

    @torch.no_grad()
    def _passed(self, pictures: list[Tensor]) -> Tensor:
        net, device = self.net, self.net.weight.device
        if not fits_png(shape := list(pictures[0].shape)):
            raise FeatvizError(f"only gray and RGB pictures can be described, not {shape}.")
        sized = [resize(x.expand(3, -1, -1)[None], net.shape[1:], cubic=True) for x in pictures]
        inputs = net.normalize(torch.cat(sized).clamp(0, 1)).to(net.weight)
        is_quicker = choose_dtype("auto", device) == torch.bfloat16
        with (
            torch.autocast(device.type, torch.bfloat16) if is_quicker else contextlib.nullcontext()
        ):
            vectors = pooled(net.module.get_image_features(pixel_values=inputs))  # type: ignore[operator]
        if not vectors.isfinite().all():
            raise FeatvizError(f"the describer {self.repo} gives NaN or infinite embeddings.")
        return vectors
