"""The loop that opens the architecture page really draws its unit."""

import re

import torch

from tests.conftest import ROOT
from tests.nets import Small, output_of


def test_the_pages_loop_raises_the_chosen_channel():
    page, names = (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    torch.manual_seed(0)
    model = Small().eval()

    def score(channel, **options):
        """Of channel 1, on the picture that is drawn for this one."""
        picture = names["draw"](model, model.conv2, channel, **options)
        assert picture.shape == (1, 3, 64, 64)
        return float(output_of(model, "conv2", picture)[0, 1].mean())

    unmoved = score(1, rate=0)
    rise = score(1) - unmoved
    assert rise > 20 * abs(score(1, rate=0) - unmoved)  # which another start would bring
    assert rise > 2 * (score(2) - unmoved)
    assert not model.conv2._forward_hooks
