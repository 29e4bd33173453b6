import pytest

from tests.pretend_gpu import pretending


@pytest.fixture
def pretend():
    """For what only a pretend GPU can do: count operations, lack a kernel, or break a capture."""
    with pretending() as gpu:
        yield gpu


@pytest.fixture
def gpu(request, either_gpu):
    """The pretend GPU, or None for a real one. Either is `device="cuda"`."""
    return request.getfixturevalue("pretend") if either_gpu == "pretend" else None
