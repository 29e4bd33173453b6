"""The tutorial in a real kernel, and how results show themselves."""

import io

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import Image

import featviz as fv
from tests.conftest import ROOT
from tests.nets import Small, wrap


@pytest.mark.downloads
def test_the_tutorial_runs_and_shows_its_results(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    shown = [output["data"] for output in outputs if "data" in output]
    assert sum("image/png" in data for data in shown) == 1
    assert sum("<img" in data.get("text/html", "") for data in shown) == 4
    assert any("left]" in output.get("text", "") for output in outputs)
    assert (tmp_path / "units.pdf").read_bytes().startswith(b"%PDF")


def test_progress_can_be_switched_off(small, capsys):
    results = fv.render(small, fv.channel("conv2", "0-4"), steps=2, progress=False)
    assert capsys.readouterr().err == ""
    assert isinstance(results, list)
    assert results[0].to_pil().size == (16, 16)
    assert Image.open(io.BytesIO(results._repr_png_())).size == fv.grid(results, 4).size
    assert fv.grid(results, 5).width > fv.grid(results, 2).width
    with pytest.raises(fv.FeatvizError, match="list of one or more"):
        fv.grid([])


def test_a_comparison_shows_itself(small):
    assert "<img" in fv.compare(small, wrap(Small()), "conv2")._repr_html_()
