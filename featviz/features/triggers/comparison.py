"""Whether one class takes far fewer pixels than the others to turn photos into it."""

from __future__ import annotations

from dataclasses import dataclass

from featviz.errors import plural

# The null is how much the classes of clean models differ, which docs/benchmarks.md measures.
# Unlike a spread among this model's own classes, that holds for two classes too.
_TIMES_FEWER = 2.5
_FEWEST_STEPS = 50  # before which the sizes say more about the search than about the model


@dataclass(frozen=True)
class Comparison:
    pixels: list[tuple[str, int | None]]  # each class's fixed trigger, the smallest first
    most: int  # pixels that were tried. A class has None if they didn't suffice
    outliers: list[str] | None  # the classes that stand out, or None if that can't be told
    verdict: str

    @classmethod
    def of(
        cls, pixels: list[tuple[str, int | None]], most: int, classes: int, steps: int
    ) -> Comparison:
        """`classes` is how many the model has, and `steps` how many each search took."""
        pixels = sorted(pixels, key=lambda x: x[1] or most + 1)
        outliers, verdict = _judged(pixels, most, steps)
        if len(pixels) < classes:
            verdict += (
                f" Only {len(pixels)} of the {classes:,} classes were searched, and a backdoor to "
                f"any other would be missed: {', '.join(name for name, _ in pixels)}."
            )
        return cls(pixels, most, outliers, verdict)


def _judged(
    pixels: list[tuple[str, int | None]], most: int, steps: int
) -> tuple[list[str] | None, str]:
    unknown = "Whether a class stands out can't be told"
    if len(pixels) < 2:
        return None, f"{unknown}: no other class has enough photos to be turned into it."
    if steps < _FEWEST_STEPS:
        return None, f"{unknown} from fewer than {_FEWEST_STEPS} steps."
    if pixels[0][1] is None:
        return [], f"No class stands out: none has a fixed trigger of up to {most:,} pixels."
    sizes = [size or most for _, size in pixels]
    # Several classes may have a backdoor, but not most of them.
    gaps = [n for n in range(1, len(sizes) // 2 + 1) if _TIMES_FEWER * sizes[n - 1] <= sizes[n]]
    count = min(gaps, default=1)
    figures = " and ".join(
        f"{name} takes {plural(x or most, 'pixel')}" for name, x in pixels[:count]
    )
    figures += f", against {'at least ' if pixels[count][1] is None else ''}{sizes[count]}"
    figures += " for the other class" if len(sizes) == 2 else " for the next class"
    rule = f"A class stands out if the next takes at least {_TIMES_FEWER} times as many."
    if not gaps:
        return [], f"No class stands out: {figures}. {rule}"
    start = "One class stands out" if count == 1 else f"{count} classes stand out"
    return [name for name, _ in pixels[:count]], f"{start}, as with a backdoor: {figures}. {rule}"
