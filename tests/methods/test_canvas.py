import torch
from hypothesis import given
from hypothesis import strategies as st

from featviz.methods.canvas import Phase, Pixels, Spectrum

CPU = torch.device("cpu")
CHANNELS, SPACES = st.integers(1, 4), st.lists(st.integers(1, 9), min_size=1, max_size=3).map(tuple)
ENVELOPES = st.tuples(st.floats(0, 2), st.floats(0.5, 4), st.floats(0, 0.1), st.floats(0.2, 0.5))


def picture(channels, space):
    return (
        torch.randint(256, (2, channels, *space), generator=torch.Generator().manual_seed(0)) / 255
    )


def round_trip(canvas, pictures):
    return canvas.picture(canvas.field(canvas.leaf(canvas.from_picture(pictures))))


@given(CHANNELS, SPACES, ENVELOPES)
def test_a_spectrum_gives_any_picture_back(channels, space, envelope):
    wanted = picture(channels, space)
    got = round_trip(Spectrum(channels, space, CPU, *envelope), wanted)
    assert torch.equal((got * 255).round(), (wanted * 255).round())


@given(CHANNELS, SPACES, st.floats(0.1, 255), st.floats(-128, 0), st.booleans())
def test_pixels_give_any_picture_back(channels, space, gain, offset, inverted):
    wanted, gain = picture(channels, space), -gain if inverted else gain
    canvas = Pixels(channels, space, CPU, torch.tensor(gain), torch.tensor(offset), (0, 255), True)
    assert torch.allclose(round_trip(canvas, wanted), wanted, atol=1e-3)


@given(CHANNELS, SPACES, ENVELOPES)
def test_a_phase_gives_its_own_field_back(channels, space, envelope):
    canvas = Phase(channels, space, CPU, *envelope, 1.3)
    field = canvas.noise(torch.Generator().manual_seed(0))
    assert torch.allclose(canvas.field(canvas.leaf(field)), field, atol=1e-3)
