"""Pictures as files."""

import io

import numpy as np
import pytest
from PIL import Image

from featviz.images.encoding import encode


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (5, 7, 4), (1, 1, 3)])
def test_a_png_holds_exactly_its_levels(shape):
    levels = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    with Image.open(io.BytesIO(encode(Image.fromarray(levels)))) as read:
        assert read.format == "PNG"
        assert np.array_equal(np.asarray(read), levels)
