import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from featviz.scan.tally import Tally, readings

# Few values, so that ties are common.
VALUES = st.integers(-4, 4).map(float) | st.sampled_from([0.5, 1e6, math.nan, math.inf, -math.inf])


@given(
    st.lists(st.lists(VALUES, min_size=1, max_size=6), min_size=1, max_size=8), st.integers(1, 9)
)
def test_any_batching_gives_the_sorted_ends_and_the_moments(batches, keep):
    tally, values = Tally([1], keep), []
    for batch in batches:
        activations = torch.tensor([[0.0, value] for value in batch])
        indices = range(len(values), len(values) + len(batch))
        tally.state = tally.added(tally.state, readings(activations), indices)
        values += batch
    (found,) = tally.results("layer", str, placed=False)
    finite = [index for index, value in enumerate(values) if math.isfinite(value)]
    assert [x.index for x in found.strongest] == sorted(finite, key=lambda i: -values[i])[:keep]
    assert [x.index for x in found.weakest] == sorted(finite, key=lambda i: values[i])[:keep]
    kept = np.array(values)[finite]
    wanted = (len(kept), kept.mean(), kept.std()) if finite else (0, None, None)
    assert (found.count, found.mean, found.std) == pytest.approx(wanted, abs=1e-6)
