import pytest
import torch

from tests.pretend_gpu import pretending

no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU on this machine")


@pytest.fixture
def pretend():
    with pretending() as gpu:
        yield gpu


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=[pytest.mark.cuda, no_cuda])])
def gpu(request):
    """The pretend GPU, or None for a real one. Either is `device="cuda"`."""
    torch.manual_seed(0)
    return request.getfixturevalue("pretend") if request.param == "pretend" else None
