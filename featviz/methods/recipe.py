"""The settings that a method can have. Each is declared here alone, and is off by default."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

from featviz import limits
from featviz.schema import ONE_OR_MORE, Flag, Real, Schema, Text, Whole, checked, one_of

REFERENCE_SIZE = 224  # settings in pixels hold at this size, and scale with the picture
_SMALLEST_STAGE = 8
_CANVAS_SETTINGS = {
    **dict.fromkeys(("decay", "knee", "rolloff", "chroma"), ("spectrum", "phase")),
    **dict.fromkeys(("start", "clip"), ("pixels", "input")),
    "burnt": ("spectrum",),
    "contrast": ("phase",),
    "detail": ("cppn",),
    "norm": ("budget",),
}

T = TypeVar("T")
D = TypeVar("D", bound="Distortions")
Amount = Annotated[Real, Field(ge=0, le=1_000_000)]
Share = Annotated[Real, Field(ge=0, le=1)]
Length = Annotated[Whole, Field(ge=1)]
Border = Literal["reflection", "gray"]
CanvasKind = Literal["spectrum", "phase", "pixels", "input", "cppn", "budget"]
Upsample = Literal["torch", "opencv"]
Optimizer = Literal["adam", "nadam"]
PhotoUse = Literal["none", "start", "match", "exaggerate", "guide"]


def _two(values: tuple[float, ...]) -> tuple[float, ...]:
    if len(values) != 2:
        raise ValueError(f"give a list of 2 numbers, not {list(values)}")
    return values


def _positive(value: float) -> float:
    if value <= 0:
        raise ValueError(f"a budget must be positive, not {value:g}")
    return value


def _one_or_two(values: tuple[float, ...]) -> tuple[float, ...]:
    return values if len(values) == 1 else _two(values)


Ramp = Annotated[tuple[T, ...], ONE_OR_MORE, AfterValidator(_one_or_two)]
Pair = Annotated[tuple[T, ...], ONE_OR_MORE, AfterValidator(_two)]
PerStage = Annotated[tuple[T, ...], ONE_OR_MORE]
Crop = Annotated[
    tuple[Annotated[Real, Field(ge=0.01, le=1)], ...],
    ONE_OR_MORE,
    AfterValidator(lambda sides: sides and _two(sides)),
]


def _key(default: T, description: str, *, ge: float | None = None, le: float | None = None) -> T:
    return Field(default, description=description, ge=ge, le=le)


@dataclass(frozen=True)
class Stage:
    space: tuple[int, ...]
    steps: int
    rate: float


class Distortions(Schema):
    """The ranges that random views are drawn from."""

    views: Whole = _key(1, "Random views of the picture at each step", ge=1, le=256)
    pad: Amount = _key(0.0, "Pixels added on each side of a view", le=REFERENCE_SIZE)
    border: Annotated[Border, one_of(Border)] = _key(
        "reflection", "What lies outside the picture: `reflection` or `gray`"
    )
    jitter: Amount = _key(0.0, "The full range of a random shift, in pixels")
    jitter_after: Amount = _key(0.0, "The same, after the zoom and the turn")
    scale: Amount = _key(0.0, "A random zoom of ± this share", le=0.9)
    zoom: Real = _key(
        1.0, "A view shows a random part, enlarged up to this many times", ge=1, le=64
    )
    rotate: Amount = _key(0.0, "A random turn of ± these degrees")
    crop: Crop = _key((), "A crop's side at the first and the last step, as shares of the picture")
    colour_shift: Amount = _key(0.0, "A random gain and offset for each colour")
    noise: Amount = _key(0.0, "The deviation of Gaussian noise on each view")
    uniform_noise: Amount = _key(0.0, "The range of uniform noise on each view")
    noise_fades: Flag = _key(False, "The noise falls to nothing by the last step")

    @property
    def moves(self) -> bool:
        shifts = self.pad, self.jitter, self.jitter_after
        return any((*shifts, self.scale, self.zoom - 1, self.rotate, self.crop))

    @property
    def usual_crop(self) -> float | None:
        """The side of the crops halfway through the steps, if views are crops."""
        return sum(self.crop) / 2 if self.crop else None

    def unmoved(self: D) -> D:
        still = dict.fromkeys(("pad", "jitter", "jitter_after", "scale", "rotate"), 0.0)
        return self.model_copy(update=still | {"zoom": 1.0, "crop": ()})

    @property
    def padding(self) -> float:
        """How much wider a view is than its picture."""
        return 1 + 2 * self.pad / REFERENCE_SIZE


class Recipe(Distortions):
    """A method's settings for one kind of layer."""

    canvas: Annotated[CanvasKind, one_of(CanvasKind)] = _key(
        "spectrum",
        "What is optimized: `spectrum`, `phase` (MACO), `cppn`, `pixels`, `input` (pixels in "
        "the model's normalized space, brought to ImageNet's scale), or `budget` (the model's own "
        "input, held to `norm`)",
    )
    decay: Amount = _key(1.0, "The spectrum falls as frequency to the power of minus this", le=4)
    knee: Amount = _key(0.0, "The spectrum is flat below this frequency, in cycles a pixel")
    rolloff: Amount = _key(0.0, "The spectrum falls faster above this frequency")
    chroma: Real = _key(1.0, "The gain of colour against brightness", ge=0.01, le=100)
    burnt: Share = _key(
        1.0,
        "The most of a picture's values that may be at an end of the range, or its contrast falls",
    )
    contrast: Amount = _key(1.0, "The deviation of the phase canvas")
    norm: Annotated[Real, AfterValidator(_positive)] | None = _key(
        None, "The stimulus's greatest distance from mid-gray, in the model's units"
    )
    gray: Flag = _key(False, "No colour")
    start: Pair[Annotated[Amount, Field(le=255)]] = _key(
        (0, 255), "The range of the pixels' starting noise, of 255"
    )
    clip: Flag = _key(False, "Keep the pixels in range at each step")

    size: Length | None = _key(None, "The last stage's size. The top-level `size` overrules it")
    start_size: Length | None = _key(None, "The first stage's size, if `size` is not set")
    smallest_size: Length | None = _key(
        None, "Without a size, enlarge the picture to this, if the model takes other sizes"
    )
    detail: Length | None = _key(None, "The largest size at which a CPPN is computed in the steps")
    closeups: Flag = _key(
        False, "Show a picture larger than the model's input at the model's size, and in parts"
    )
    stages: Length = _key(1, "How many sizes the picture passes through", le=100)
    growth: Real = _key(1.0, "How much larger each stage is than the last", ge=1, le=8)
    steps: PerStage[limits.Steps] = _key(
        (), "Steps in every stage, or a list for each. The top-level `steps` is a total"
    )
    upsample: Annotated[Upsample, one_of(Upsample)] = _key(
        "torch", "Whose cubic upsampling joins the stages: `torch` or `opencv`"
    )
    stage_blur: limits.Count = _key(0, "The width of a box blur between stages", le=99)

    optimizer: Annotated[Optimizer, one_of(Optimizer)] = _key("adam", "`adam` or `nadam`")
    rate: PerStage[Amount] = _key((), "The learning rate in every stage, or a list for each")
    betas: Pair[Annotated[Amount, Field(le=0.99999)]] = _key((0.9, 0.999), "The optimizer's betas")
    weight_decay: Amount = _key(0.0, "The optimizer's weight decay")
    cooldown: Amount = _key(
        0.0, "The share of the last stage over which the rate falls to a tenth", le=1
    )
    normalize: Flag = _key(True, "Scale each gradient to a mean magnitude of 1")
    spread: Amount = _key(
        0.0, "Even the gradient out over the picture: 1 gives every region the same share", le=1
    )
    spike_cap: Amount = _key(0.0, "Then cap its values at this")
    minimize: Flag = _key(False, "Lower the score")

    soft_gates: Ramp[Annotated[Amount, Field(le=10)]] = _key(
        (0,),
        "How wide a ReLU's bend is in the backward pass, as a share of its input's spread. "
        "Two numbers are for the first and the last step",
    )
    soft_bends: Amount = _key(
        0.0, "The least width of a SiLU's or GELU's bend there, in spreads of its input", le=10
    )
    branches: Ramp[Annotated[Amount, Field(ge=0.01, le=1)]] = _key(
        (1,), "The share of the gradient that enters a residual branch. It is less in deep networks"
    )
    hold_gates: Ramp[Share] = _key(
        (0,), "The share of the gradient that is kept out of gates, as of squeeze-and-excite"
    )
    hold_norm: Ramp[Share] = _key(
        (0,), "The same for the deviation in the last norm before the unit"
    )
    hold_attention: Ramp[Share] = _key((0,), "The same for attention's weights")
    soft_pools: Flag = _key(False, "A max pool shares its gradient among all that fire in a window")
    no_grid: Flag = _key(False, "Take the grid of each strided convolution out of the gradient")
    centre: Amount = _key(
        0.0, "Weigh positions by a Gaussian with this deviation, as a share of the picture's side"
    )

    rivals: Amount = _key(
        0.0, "How hard a class's picture lowers another class that scores about as high", le=0.9
    )
    lifelike: Amount = _key(
        0.0, "How hard the layers are held to the statistics of the photos that guide the unit"
    )
    guides: Length = _key(16, "How many of the unit's best photos those are", le=100)
    focus: Amount = _key(
        0.0, "The power of a place's effect on the unit, by which it counts in them"
    )
    lead: Amount = _key(
        0.0, "How far the unit is held above its best photo, as a share of its range"
    )
    tv: Amount = _key(0.0, "A penalty on total variation. Against a gradient of 1, 0.1 is mild")
    l2: Amount = _key(0.0, "A penalty on the distance from gray")
    blur: Amount = _key(0.0, "A penalty on the distance from a blurred copy")

    photo: Annotated[PhotoUse, one_of(PhotoUse)] = _key(
        "none",
        "`start` from a photo, `match` or `exaggerate` its activations, or let the unit's best "
        "photos `guide` it",
    )
    whole_layer: Flag = _key(
        False, "On the command line, take the whole layer unless a channel is named"
    )
    preserve: Amount = _key(0.0, "How hard an earlier layer is held near the photo's activations")
    preserve_layer: Text | None = _key(None, "That layer; by default, one halfway to the unit's")
    transparency: Flag = _key(
        False, "Save an alpha map: the summed absolute gradient, capped as in Horama"
    )

    def why_unread(self, key: str) -> str | None:
        """What this setting would need to have any effect, if it has none."""
        canvases = _CANVAS_SETTINGS.get(key)
        if canvases and self.canvas not in canvases:
            return f"method.canvas={' or '.join(canvases)}"
        if key in ("optimizer", "weight_decay", "normalize") and self.canvas == "budget":
            return "another canvas than budget"
        if key in ("growth", "upsample", "stage_blur") and self.stages == 1:
            return "method.stages=2 or more"
        if key == "border" and not self.moves:
            return "a warp, such as method.jitter=8"
        if key == "noise_fades" and not (self.noise or self.uniform_noise):
            return "method.noise"
        if key in ("lifelike", "guides", "focus", "lead") and self.photo != "guide":
            return "method=lifelike"
        if key == "preserve" and self.photo in ("none", "guide"):
            return "a method that starts from a photo"
        # A weight that is set to 0, as in a sweep over it, switches its prior off on purpose.
        if key == "preserve_layer" and "preserve" not in self.model_fields_set:
            return "method.preserve"
        return None

    @property
    def own_size(self) -> int | None:
        """The longer side of this method's pictures, if it isn't the model's."""
        if self.size is None and self.start_size is not None:
            return round(self.start_size * self.growth ** (self.stages - 1))
        return self.size

    def usual_space(self, model: tuple[int, ...]) -> tuple[int, ...]:
        """The picture's lengths when no size is given. They may be past the limit."""
        scale = (self.own_size or max(model)) / max(model)
        return tuple(max(1, round(length * scale)) for length in model)

    def schedule(self, space: tuple[int, ...], total: int | None) -> list[Stage]:
        """The stages. A `total` is shared out in the method's own proportions."""
        steps = _each_stage(self.steps, self.stages)
        if total is not None:
            weights = steps if any(steps) else [1] * self.stages
            # Rounded from the end, so that even one step is taken at the full size.
            ends = [total * sum(weights[:i]) // sum(weights) for i in range(self.stages + 1)]
            steps = [ends[i + 1] - ends[i] for i in range(self.stages)]
        checked("steps", sum(steps), limits.Steps)
        stages = []
        for index, rate in enumerate(_each_stage(self.rate, self.stages)):
            scale = self.growth ** (index + 1 - self.stages)
            lengths = tuple(max(round(n * scale), min(n, _SMALLEST_STAGE)) for n in space)
            stages.append(Stage(lengths, steps[index], rate))
        return stages

    def blur_width(self, space: tuple[int, ...]) -> int:
        """The odd width of the blur between stages, which scales with the finished picture."""
        width = self.stage_blur * max(space) / (self.own_size or REFERENCE_SIZE)
        return int(width) // 2 * 2 + 1


def _each_stage(values: Sequence[T], stages: int) -> list[T]:
    return list(values) * (stages if len(values) == 1 else 1)
