"""`make gpu-check`, on a CPU."""

import sys

import pytest
from PIL import Image

from benchmarks import gpu
from featviz.optimize import batches


def check(monkeypatch, out):
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu", "--quick", "--out", str(out)])
    with pytest.raises(SystemExit) as stop:
        gpu.main()
    return stop.value.code, (out / "report.md").read_text()


@pytest.mark.lengthy
def test_the_quick_check_passes_and_reports_every_path(monkeypatch, tmp_path):
    code, report = check(monkeypatch, tmp_path)
    assert not code, report
    assert all(f"| {row} |" in report for row in ("plain", "tuned", "tuned, graphs", "floor"))
    assert "| mobilenet |" in report
    assert "A survey drew and stored" in report
    assert Image.open(tmp_path / "paths.png").height > 1000


@pytest.mark.lengthy
def test_a_weak_fast_path_fails_the_check(monkeypatch, tmp_path):
    def crippled(net, *args, tune=batches.fastest_copy, **options):
        tuned = tune(net, *args, **options)
        if tuned.paths and net.name == "glyphs":
            tuned.net.module.conv1.register_forward_hook(lambda _, __, output: -output)
        return tuned

    monkeypatch.setattr(batches, "fastest_copy", crippled)
    monkeypatch.setattr(gpu, "try_to_load_from_cache", lambda *_: None)
    code, report = check(monkeypatch, tmp_path)
    assert code
    assert report.startswith("glyphs")
    assert "FAILED: tuned has" in report
