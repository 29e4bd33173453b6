import gc
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from PIL import Image
from skimage import data

from featviz.cli import main
from tests import nets
from tests.plain_commands import remember_configs

ROOT = Path(__file__).parent.parent
NETS = Path(nets.__file__)
SMALL = [f"model={NETS}:Small", "weights=none", "input.shape=[3,16,16]", "precision=fp32"]
LAUNCHERS = [
    pytest.param("launcher=joblib", id="joblib"),
    pytest.param("launcher=submitit_local", id="submitit"),
    pytest.param(
        "launcher=ray +hydra.launcher.ray.init._node_ip_address=127.0.0.1 "
        "hydra.launcher.ray.init.address=local",
        id="ray",
        marks=pytest.mark.slow,
    ),
]

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # Looking through all that is imported by now would take an eighth of the tests' time.
    gc.freeze()
    gc.set_threshold(20_000)
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.lengthy)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def away_from_home(tmp_path_factory):
    """Keeps the logs of the tests' sweeps, and their words, out of the user's home folder."""
    os.environ["FEATVIZ_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True, scope="session")
def without_waiting_for_the_disk():
    """No test cuts the power, and the files of a killed process are whole without fsync."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


no_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU on this machine")


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=[pytest.mark.cuda, no_cuda])])
def either_gpu(request, monkeypatch):
    """The test runs twice: `a_gpu` is first the pretend one, and then a real one."""
    monkeypatch.setattr("tests.pretend_gpu.RealGpu.in_use", request.param == "cuda")
    return request.param


@pytest.fixture
def small():
    return nets.wrap(nets.Small())


@dataclass
class Ran:
    code: int
    text: str


def records(out, pattern="*"):
    """Every unit's JSON under an `out` folder, with its path."""
    paths = sorted(Path(out).glob(f"*/{pattern}/*/*.json"))
    return [json.loads(path.read_bytes()) | {"path": path} for path in paths]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """The real entry point in an empty folder. It runs in this process, to import torch once."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)

    def run(*arguments, ok=True):
        monkeypatch.setattr(sys, "argv", ["featviz", *map(str, arguments)])
        code = 0
        with pytest.MonkeyPatch.context() as patch:
            if not re.search(r"launcher|hydra|config|(^| )(--|-c|\+)", " ".join(sys.argv)):
                remember_configs(patch)
            try:
                main()
            except SystemExit as stop:
                code = stop.code
        ran = Ran(code, "".join(capsys.readouterr()))
        assert ok in (None, code == 0), ran.text
        return ran

    return run


def spawn(folder, *arguments, env=None, python=("-m", "featviz")):
    return subprocess.Popen(
        [sys.executable, *python, *map(str, arguments)],
        cwd=folder,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, code=0):
    text = process.communicate(timeout=600)[0]
    assert process.returncode == code, text
    return text


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """A folder of scikit-image's sample photos."""
    folder = tmp_path_factory.mktemp("photos")
    for name in ("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "brick", "grass"):
        image = Image.fromarray(getattr(data, name)())
        image.thumbnail((160, 160))
        image.save(folder / f"{name}.png")
    return folder
