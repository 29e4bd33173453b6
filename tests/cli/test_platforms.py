"""Clusters, shells and Pythons other than the usual ones."""

import errno
import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import pytest
from hypothesis import given
from hypothesis import strategies as st

import featviz as fv
from featviz.formats import shell
from featviz.store import turns
from tests.conftest import ROOT, SMALL, finish, records, spawn


def test_without_flock_a_dead_jobs_lock_is_taken_over(small, tmp_path, monkeypatch, caplog):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(turns, "_LEASE_SECONDS", 0.5)
    monkeypatch.setattr(turns, "_MOST_SECONDS", 60)
    killed = (
        "import filelock, os, sys; lease = filelock.SoftFileLease(sys.argv[1], lease_duration=0.5)"
        "; lease.acquire(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed, tmp_path / ".gallery.lease"], check=True)
    (tmp_path / ".gallery.lock").write_text("1\nanother-host\n")
    assert (tmp_path / ".gallery.lease").exists()
    fv.survey(small, fv.channel("fc"), tmp_path, steps=1)
    assert (tmp_path / "index.html").exists() and not (tmp_path / ".gallery.lease").exists()


def test_a_wait_for_the_gallery_says_what_it_waits_for(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "featviz")
    monkeypatch.setattr(turns, "_QUIET_SECONDS", 0.01)
    other = filelock.FileLock(tmp_path / ".gallery.lock", thread_local=False)
    other.acquire()
    threading.Timer(0.3, other.release).start()
    with turns.turn(tmp_path, "writing pages"):
        assert not other.is_locked
    assert "waiting for another job" in caplog.text


def test_ctrl_c_gives_the_command_that_cancels_slurms_jobs(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    (tmp_path / "bin").mkdir()
    for name, line in {
        "sbatch": "echo Submitted batch job 4711",
        "srun": ":",
        "sacct": ":",
    }.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "XDG_STATE_HOME": str(tmp_path)}
    process = spawn(tmp_path, *SMALL, "launcher=submitit", "shard=0,1", "shards=2", env=env)
    while not list(tmp_path.rglob("4711_1_submitted.pkl")) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    text = finish(process, 128 + signal.SIGINT)
    assert "scancel 4711\n" in text and "stopped." not in text


@pytest.mark.lengthy
def test_local_jobs_spread_over_the_gpus_that_the_user_left_visible(tmp_path):
    """Each job pretends to have the GPUs that it sees, and notes which one it is given."""
    (tmp_path / "sitecustomize.py").write_text(
        """
import os, sys
if "submitit.core._submit" in sys.orig_argv:
    import torch
    from featviz.cli import job

    def visible():
        return list(filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(",")))

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: len(visible())
    job.run = lambda keys: open(f"gpu-{visible()[int(keys.device[5:])]}", "w").close()
"""
    )
    env = {"CUDA_VISIBLE_DEVICES": "5,7", "PYTHONPATH": str(tmp_path)}
    finish(spawn(tmp_path, "launcher=submitit_local", "shard=0,1", "shards=2", env=env))
    assert sorted(path.name for path in tmp_path.glob("gpu-*")) == ["gpu-5", "gpu-7"]


def as_windows_splits(line):
    """cmd.exe knows only double quotes, and leaves a backslash alone unless a quote follows."""
    lexer = shlex.shlex(line, posix=True)
    lexer.quotes, lexer.escape, lexer.commenters, lexer.whitespace_split = '"', "", "", True
    return list(lexer)


@given(
    st.text("ab =,[]()*;&|<>'\\é", min_size=1, max_size=6).filter(
        lambda x: "\\" not in x[-1:] and "\\\\" not in x
    )
)
def test_a_command_is_split_alike_by_sh_and_by_windows(value):
    line = shell.command([f"key={value}"])
    assert shlex.split(line)[3:] == as_windows_splits(line)[3:] == [f"key={value}"]


def test_a_pages_command_runs_as_cmd_passes_it_on(cli, monkeypatch):
    monkeypatch.setenv("CLASSES", "3")
    shutil.copy(SMALL[0].removeprefix("model=").removesuffix(":Small"), "my nets.py")
    classes = "model_args.classes='${oc.decode:${oc.env:CLASSES}}'"
    cli("model=my nets.py:Small", *SMALL[1:], "steps=1", classes)
    command = records("outputs")[0]["command"]
    for split in (shlex.split, as_windows_splits):
        assert "1 done" in cli(*split(command)[3:]).text


def test_make_refuses_an_unsupported_python_and_replaces_its_environment(tmp_path):
    def make(python):
        command = ["make", "-f", ROOT / "Makefile", "environment", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    def pretend(path, script):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    refused = make(pretend(tmp_path / "new", '[ "$1" = -V ] && echo Python 3.14.0'))
    assert refused.returncode and "3.14.0" in refused.stdout and "PYTHON=" in refused.stdout
    assert not (tmp_path / ".venv").exists()
    pretend(tmp_path / ".venv/bin/python", "exit 1")
    assert (
        make(pretend(tmp_path / "good", f'exec {sys.executable} "$@" --without-pip')).returncode
        == 0
    )
    assert Path(tmp_path / ".venv/pyvenv.cfg").exists()
