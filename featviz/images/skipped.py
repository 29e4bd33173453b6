"""How the user learns which files weren't read as photos, and why."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from featviz.errors import FeatvizError, plural, warn
from featviz.images.photos import NO_IMAGE, TABLE, looks_like_photo

Skipped = Sequence[tuple[str, str]]  # each file's name, and the reason
_MOST_LISTED = 10


def report_skipped(skipped: Skipped, found: int) -> None:
    """Only the console names them, since a gallery is published. `found` photos could be read."""
    lines = [f"{name}: {reason}" for name, reason in skipped[:_MOST_LISTED]]
    if len(skipped) > _MOST_LISTED:
        lines.append(f"and {len(skipped) - _MOST_LISTED} more")
    if not found:
        raise FeatvizError(
            "images: found no photo that can be read.",
            *lines,
            "Give a JPEG, PNG, WebP, TIFF, .npy, DICOM or NIfTI file, a folder of them, "
            "or a CSV file.",
        )
    if skipped:
        warn("\n  ".join([f"skipped {plural(len(skipped), 'file')}:", *lines]))


def summary_of(skipped: Skipped, found: int, title: str) -> str:
    """Why photos were left out, in words that name no file. Notes and tables are no photos."""
    reasons = Counter(
        re.split(r" \(| to '", reason)[0]
        for name, reason in skipped
        if looks_like_photo(name) or reason not in (NO_IMAGE, TABLE, "empty")
    )
    if not reasons:
        return ""
    counted = [f"{n:,} × {reason}" for reason, n in reasons.most_common()]
    why = "; ".join(counted if len(reasons) > 1 else reasons)
    return f"{reasons.total():,} of {plural(found + reasons.total(), 'photo')} in “{title}” ({why})"
