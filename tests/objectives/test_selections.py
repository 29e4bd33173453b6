import pytest
from hypothesis import given
from hypothesis import strategies as st

import featviz as fv
from featviz.objectives.channels import select

COUNT = 40
INDEX = st.integers(0, COUNT - 1)
SPAN = st.tuples(INDEX, INDEX).map(sorted)
# Each piece as it is typed, and the channels that it means.
PIECES = st.one_of(
    INDEX.map(lambda i: (str(i), [i])),
    INDEX.map(lambda i: (f"{i:04d}", [i])),
    INDEX.map(lambda i: (f"Class_{i}", [i])),
    SPAN.map(lambda s: (f"{s[0]}-{s[1]}", list(range(s[0], s[1] + 1)))),
    SPAN.map(lambda s: (f"range({s[0]},{s[1] + 1},2)", list(range(s[0], s[1] + 1, 2)))),
    st.just(("all", list(range(COUNT)))),
)
LABELS = [f"class {index}" for index in range(COUNT)]


@given(st.lists(PIECES, min_size=1, max_size=6), st.sampled_from([",", ", "]))
def test_a_selection_means_its_pieces_in_order(pieces, comma):
    texts, wanted = [text for text, _ in pieces], [i for _, indices in pieces for i in indices]
    for selection in (comma.join(texts), f"[{comma.join(texts)}]", texts):
        assert select(selection, COUNT, "the layer", LABELS) == wanted


@given(st.text("0123456789-,[]() arnge", max_size=12))
def test_any_text_gives_real_channels_or_a_message(text):
    try:
        chosen = select(text, COUNT, "the layer", LABELS)
    except fv.FeatvizError:
        return
    assert chosen and all(0 <= index < COUNT for index in chosen)


@given(st.integers(COUNT, 10**20) | st.integers(-(10**20), -1))
def test_a_channel_past_the_ends_is_refused(index):
    with pytest.raises(fv.FeatvizError, match="has no channel"):
        select(f"0,{index}", COUNT, "the layer", None)
