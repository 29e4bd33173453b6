"""The features' keys, as they are joined with the shared ones."""

import subprocess
import sys
from collections import Counter

from featviz.cli.settings import KEYS, TASKS, Settings


def test_each_key_is_declared_once_and_read():
    own = Counter(key for keys in {x.own for x in TASKS.values()} for key in keys.model_fields)
    shared = {key for task in TASKS.values() for key in task.shared}
    assert set(own.values()) == {1} and not own.keys() & shared
    assert {"task", "layer", "verbose", *own, *shared} == KEYS.keys()


def test_a_features_keys_keep_their_place_in_commands():
    keys = {"out": "x", "gray": True, "seed": 1, "variants": 2, "token": "cls"}
    assert list(Settings.of(keys).changed()) == ["token", "variants", "seed", "gray", "out"]


def test_the_python_functions_need_no_hydra():
    code = "import sys, featviz as fv; [getattr(fv, x) for x in fv.__all__]; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"hydra", "featviz.cli"} & set(loaded.stdout.split())
