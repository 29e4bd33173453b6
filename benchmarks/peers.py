"""Other libraries, driven through their own public calls."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from benchmarks.measuring import in_turns
from benchmarks.subjects import OUT, SIZE, Cut, Subject
from featviz.accelerate.convolutions import faster

LUCENT_STEPS = 512
EXPERT_BATCH = 4
_SAMPLED_STEPS = 16


def lucent(
    subject: Subject, layer: str, channels: Sequence[int], *, steps: int, expert: bool
) -> Tensor:
    """8-bit pictures `(units, 3, H, W)`.

    As shipped, lucent runs the whole model on one image and computes weight gradients.
    The expert freezes the weights, batches and cuts the model: the same arithmetic for
    each picture, in less time.
    """
    # lucent pins kornia 0.4.1, which scripts helpers on import; recent PyTorch has no jit.script.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from lucent.optvis import objectives, param, render, transform

    batch = EXPERT_BATCH if expert else 1
    pictures = []
    for start in range(0, len(channels), batch):
        group = list(channels[start : start + batch])
        torch.manual_seed(group[0])
        np.random.seed(group[0])
        # lucent never removes its hooks, so each call gets a copy of the model.
        model = Cut(copy.deepcopy(subject.model).requires_grad_(not expert), layer, stop=expert)

        def loss(read: Any, group: list[int] = group) -> Tensor:
            return -read("means")[range(len(group)), group].sum()

        (images,) = render.render_vis(
            model,
            objectives.Objective(loss),
            functools.partial(param.image, SIZE, batch=len(group)),
            transforms=[*transform.standard_transforms, subject.normalize],
            preprocess=False,
            fixed_image_size=SIZE if subject.name == "vit" else None,
            thresholds=(steps,),
            progress=False,
            show_image=False,
        )
        pictures.append(torch.from_numpy(images).permute(0, 3, 1, 2))
    return (torch.cat(pictures) * 255).round() / 255


def lucent_step(on: Subject, layer: str, expert: bool) -> float:
    """Seconds a step and picture, without the set-up: the difference of two short runs."""
    channels = list(range(EXPERT_BATCH if expert else 1))
    runs = [
        functools.partial(lucent, on, layer, channels, steps=steps, expert=expert)
        for steps in (1, 1 + _SAMPLED_STEPS * (1 if expert else 2))
    ]
    runs[0]()
    short, long = in_turns(runs, 1)
    return (long - short) / (runs[1].keywords["steps"] - 1) / len(channels)


def reference(subject: Subject, layer: str, channels: Sequence[int]) -> Tensor:
    """lucent's 512-step pictures, drawn once and then read from disk."""
    folder = OUT / "lucent" / subject.name / layer
    folder.mkdir(parents=True, exist_ok=True)
    missing = [channel for channel in channels if not (folder / f"{channel}.png").exists()]
    if missing:
        drawn = lucent(_quicker(subject), layer, missing, steps=LUCENT_STEPS, expert=True)
        for channel, picture in zip(missing, drawn, strict=True):
            pixels = (picture * 255).round().byte().permute(1, 2, 0).numpy()
            Image.fromarray(pixels).save(folder / f"{channel}.png")
    stored = np.stack([np.asarray(Image.open(folder / f"{channel}.png")) for channel in channels])
    return torch.from_numpy(stored).permute(0, 3, 1, 2).contiguous() / 255


def _quicker(subject: Subject) -> Subject:
    """The same function up to rounding, with quicker kernels. Never used for a timing."""
    model = copy.deepcopy(subject.model)
    for parent in list(model.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                folded = nn.utils.fuse_conv_bn_eval(conv, norm).requires_grad_(False)
                setattr(parent, first, faster(folded))
                setattr(parent, second, nn.Identity())
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, faster(child.requires_grad_(False)))
    return dataclasses.replace(subject, model=model.to(memory_format=torch.channels_last))


def dreamlens(subject: Subject, layer: str, channels: Sequence[int]) -> Tensor:
    """8-bit pictures at dreamlens's defaults, but for the size."""
    from dreamlens import FeatureTarget, FeatureVisualizer, RenderConfig

    visualizer = FeatureVisualizer(copy.deepcopy(subject.model), quiet=True, normalize=True)
    pictures = []
    for channel in channels:
        torch.manual_seed(channel)
        if layer == subject.head:
            target = FeatureTarget.for_class(channel, layer)
        else:
            target = FeatureTarget.for_channel(layer, channel)
        result = visualizer.visualize(target, config=RenderConfig(width=SIZE, height=SIZE))
        pictures.append(result.as_chw().detach().cpu())
    return (torch.stack(pictures).clamp(0, 1) * 255).round() / 255
