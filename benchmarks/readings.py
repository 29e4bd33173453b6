"""The judge of heads, class tokens, token places and crops, for `benchmarks.architectures`.

It shares no code with featviz, and none of its methods. It knows attention by the names that the
libraries give its parts, and finds where a position lies by the gradient of that one position.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import featviz as fv

CHANNEL = 1
_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "heads")
_PROJECTIONS = ("proj", "out_proj", "o_proj", "c_proj", "projection", "merge", "output.dense")
_MOST_ATTENTIONS = 3

Run = Callable[[Tensor], Any]
Verdict = tuple[str, str]  # right, wrong or asked, and the details


def judge(net: fv.Network, run: Run) -> Iterator[tuple[str, str, Verdict]]:
    """What was judged, in which layer, and how that came out."""
    pictures = nn.functional.interpolate(torch.rand(1, net.shape[0], 14, 14), net.shape[1:])
    pictures = 0.7 * pictures + 0.3 * torch.rand_like(pictures)
    case = Case(net, run, pictures)
    attentions = case.attentions()
    for name in _spread(list(attentions), _MOST_ATTENTIONS):
        yield "head", name, _verdict(case.head, name, *attentions[name])
    tokens = [
        name
        for name in case.calls
        if case.special(case.output_shape(name)) and case.has_class_token
    ]
    for name in _spread([x for x in tokens if "norm" in x or x.endswith("ln_1")], 2):
        yield "class token", name, _verdict(case.class_token, name)
    for name in _spread(case.local_layers(list(attentions)), 3):
        yield "place", name, _verdict(case.place, name)
        yield "crop", name, _verdict(case.crop, name)


def _spread(names: list[str], most: int) -> list[str]:
    return list(
        dict.fromkeys(names[x * (len(names) - 1) // (most - 1)] for x in range(most) if names)
    )


def _verdict(check: Callable[..., Verdict], *arguments: Any) -> Verdict:
    try:
        return check(*arguments)
    except fv.FeatvizError as error:
        return "asked", str(error)


def _muffle(_part: nn.Module, _args: Any, output: Any) -> None:
    (output[0] if isinstance(output, tuple) else output).register_hook(lambda x: x * 1e-3)


def _compared(got: float, wanted: float) -> Verdict:
    return "right" if math.isclose(got, wanted, rel_tol=1e-3) else "wrong", f"{got}, not {wanted}"


class Case:
    def __init__(self, net: fv.Network, run: Run, pictures: Tensor) -> None:
        self.net, self.run, self.pictures = net, run, pictures
        self.modules = dict(net.module.named_modules())
        self.calls: dict[str, list[Any]] = {}
        with contextlib.ExitStack() as hooks, torch.no_grad():
            for name, part in list(self.modules.items())[1:]:
                note = lambda _p, _a, out, name=name: self.calls.setdefault(name, []).append(  # noqa: E731
                    getattr(out, "shape", ())
                )
                hooks.enter_context(part.register_forward_hook(note))
            run(net.normalize(pictures))
        names = [name for name, _ in net.module.named_parameters()]
        self.has_class_token = any("cls" in x or "class_" in x for x in names)
        self.trailing = getattr(getattr(net.module, "config", None), "num_detection_tokens", 0)

    def output_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.calls[name][0]) if len(self.calls[name]) == 1 else ()

    def special(self, shape: tuple[int, ...]) -> int:
        """The leading tokens that are left over a square."""
        count = shape[1] - self.trailing if len(shape) == 3 and shape[0] == 1 else 0
        left = count - math.isqrt(max(count, 0)) ** 2
        return left if left <= 5 and count > 16 else 0

    def hooked(self, name: str, inputs: Tensor, *, before: bool = False) -> Tensor:
        kept = []

        def keep(_part: nn.Module, args: Any, output: Any) -> None:
            value = args if before else output
            kept.append((value[0] if isinstance(value, tuple) else value).clone())

        with self.modules[name].register_forward_hook(keep):
            self.run(self.net.normalize(inputs))
        return kept[0]

    def score(self, objective: Any) -> Any:
        return fv.exemplars(self.net, objective, self.pictures)[0].strongest[0]

    def attentions(self) -> dict[str, tuple[str, int]]:
        """By name, with the name of its projection and the number of its heads."""
        found = {}
        for name, part in self.modules.items():
            owners = [part, *list(part.children())[:1]]
            counts = [vars(owner).get(x) for owner in owners for x in _COUNTS]
            if "head_dim" in vars(part):
                counts.append(getattr(vars(part).get("config"), "num_attention_heads", None))
            count = next((x for x in counts if type(x) is int), None)
            projection = next(
                (f"{name}.{x}" for x in _PROJECTIONS if f"{name}.{x}" in self.modules), None
            )
            is_attention = any(x in type(part).__name__.lower() for x in ("att", "mla", "mhsa"))
            if count and projection and is_attention and len(self.calls.get(name, ())) == 1:
                found[name] = projection, count
        return found

    @torch.no_grad()
    def head(self, name: str, projection: str, count: int) -> Verdict:
        parts = self.modules[projection].modules()
        layer: Any = next(x for x in parts if isinstance(x, nn.Linear | nn.Conv2d))
        if projection in self.calls:
            values = self.hooked(projection, self.pictures, before=True)
        else:  # a function takes its weights, so the identity stands in for those
            saved = {key: x.clone() for key, x in layer.state_dict().items()}
            layer.weight.data, layer.bias.data = (
                torch.eye(layer.in_features),
                torch.zeros(layer.in_features),
            )
            values = self.hooked(name, self.pictures)
            layer.weight.data, layer.bias.data = saved["weight"], saved["bias"]
        values = values.movedim(1, -1) if isinstance(layer, nn.Conv2d) else values
        values = values.transpose(0, 1) if values.ndim == 3 and values.shape[1] == 1 else values
        if lead := self.special(tuple(values.shape)):
            values = values[:, lead : values.shape[1] - self.trailing]
        if type(self.modules[name]).__module__.endswith(".nest"):  # its heads take turns
            values = values.unflatten(-1, (-1, count)).mT.flatten(-2)
        count *= 2 if hasattr(self.modules[name], "aggreg") else 1  # EfficientViT's two scales
        wanted = values.unflatten(-1, (count, -1))[..., count - 1, :].norm(dim=-1).mean()
        return _compared(self.score(fv.head(name, count - 1)).activation, float(wanted))

    @torch.no_grad()
    def class_token(self, name: str) -> Verdict:
        got = self.score(fv.channel(name, CHANNEL, token="cls")).activation
        return _compared(got, float(self.hooked(name, self.pictures)[0, 0, CHANNEL]))

    def local_layers(self, attentions: list[str]) -> list[str]:
        """Early layers with many positions, in which a gradient still shows where each lies."""
        names = list(self.calls)
        end = max(len(names) // 3, names.index(attentions[:2][-1]) if attentions else 4)
        return [
            name
            for name in names[:end]
            if isinstance(part := self.modules[name], nn.Linear | nn.Conv2d)
            if (shape := self.output_shape(name)) and len(shape) > 2
            if math.prod(shape) >= 25 * (width := len(part.weight)) and width > 12
            if not any(
                x in name
                for x in (
                    "proj",
                    "merge",
                    "dense",
                    "cpb",
                    "bias",
                    "rel_pos",
                    "mlp_tokens",
                    "kv",
                    ".k",
                    ".v",
                )
            )
            or "embed" in name
        ]

    def _channel(self, name: str, inputs: Tensor) -> Tensor:
        """All of the layer's positions, flat."""
        axis = 1 if isinstance(self.modules[name], nn.Conv2d) else -1
        return self.hooked(name, inputs).movedim(axis, -1).flatten(0, -2)

    def _seen_at(self, name: str, value: float) -> tuple[Tensor, Tensor]:
        """The middle and the spread of the pixels that matter to the position with this value."""
        # Twice, since PyTorch scrambles some batch norms' gradients for a single image.
        leaf = self.pictures.repeat(2, 1, 1, 1).requires_grad_()
        with contextlib.ExitStack() as hooks:
            # Untrained attention would spread the gradient over the whole picture.
            for attention in self.attentions():
                hooks.enter_context(self.modules[attention].register_forward_hook(_muffle))
            rows = self._channel(name, leaf)
        row = rows[(rows[:, CHANNEL] - value).abs().argmin()]
        gradients = (
            torch.autograd.grad(row @ torch.randn(len(row)), leaf, retain_graph=True)[0]
            for _ in range(2)
        )
        weight = sum(x.square().sum((0, 1)) for x in gradients).double()
        weight = weight.where(weight > 0.05 * weight.max(), 0)
        lines = [(torch.arange(n) + 0.5) / n for n in weight.shape]
        places = torch.stack(torch.meshgrid(*lines, indexing="ij")).flatten(1).double()
        middle = places @ weight.flatten() / weight.sum()
        return middle, (
            (places - middle[:, None]).square() @ weight.flatten() / weight.sum()
        ).sqrt()

    def _grid(self, name: str) -> Tensor:
        shapes = []
        self.score(fv.custom(name, lambda x: shapes.append(x.shape[2:]) or x.mean()))
        return torch.tensor(shapes[-1])

    def place(self, name: str) -> Verdict:
        """A neuron near the top right must read the position that sees the top right."""
        self.score(fv.neuron(name, CHANNEL))
        grid = self._grid(name)
        if len(grid) != 2:
            return "asked", f"its positions are {grid.tolist()}"
        at = (grid * torch.tensor([0.3, 0.7])).long()
        middle, spread = self._seen_at(
            name, self.score(fv.neuron(name, CHANNEL, at.tolist())).activation
        )
        # Unpadded layers cover less than the picture, so only the right quarter is asked of a map.
        slack = 0.6 / grid + spread + 0.12 * isinstance(self.modules[name], nn.Conv2d)
        is_right = ((middle - (at + 0.5) / grid).abs() <= slack).all()
        return "right" if is_right else "wrong", f"{at.tolist()} of {grid.tolist()} sees {middle}"

    def crop(self, name: str) -> Verdict:
        """The place and the box of a peak must hold the pixels that matter to it."""
        width = len(self.modules[name].weight)  # type: ignore[arg-type]
        with torch.no_grad():
            sign = 1 if self._channel(name, self.pictures)[:, CHANNEL].median() > 0 else -1
        photo = self.score(fv.direction(name, sign * torch.eye(width)[CHANNEL], pool="max"))
        if photo.box is None:
            return "asked", "it has no box"
        middle, spread = self._seen_at(name, sign * photo.activation)
        corners = torch.tensor(photo.box).view(2, 2)
        is_right = (
            (middle - torch.tensor(photo.at)).abs() <= 0.3 / self._grid(name)[-1] + 2 * spread
        ).all()
        is_right &= ((corners[0] <= middle) & (middle <= corners[1])).all()
        return (
            "right" if is_right else "wrong",
            f"{photo.at} in {photo.box}, but it sees {middle} ± {spread}",
        )
