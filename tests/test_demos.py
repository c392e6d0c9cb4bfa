"""Every demo runs in its short form, and so does the notebook."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbclient
import nbformat
import pytest

DEMOS = Path(__file__).parents[1] / "demos"
WITHOUT_PICTURES = {"dask_cluster"}


@pytest.mark.parametrize("demo", sorted(DEMOS.glob("[!_]*.py")), ids=lambda path: path.stem)
def test_a_demo_prints_a_result_and_saves_a_picture(demo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(DEMOS)
    monkeypatch.setattr(sys, "argv", [str(demo), "--quick", "--out", "pictures"])
    runpy.run_path(str(demo), run_name="__main__")  # in this process, which has done the imports
    plt.close("all")

    assert capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["pictures"]
    suffixes = {path.suffix for path in (tmp_path / "pictures").iterdir()}
    assert suffixes & {".png", ".svg"} or demo.stem in WITHOUT_PICTURES


def test_the_notebook_shows_its_pictures_inline(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")  # the kernel brings its own
    notebook = nbformat.read(DEMOS / "tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = {kind for output in outputs for kind in output.get("data", {})}
    assert shown >= {"image/svg+xml", "text/html", "image/png"}
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]


def test_the_debugging_notebook_finds_each_fault_and_then_none(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(DEMOS / "debugging.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=120)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    wrong, corrected, stalled, healthy = (result["text/plain"] for result in results)
    assert "a missing factor 1/200" in wrong and "a missing sum" in wrong
    assert corrected.startswith("gradcheck passed")
    assert "vanishing_gradient" in stalled and "text/html" in results[2]
    assert healthy.startswith("diagnose: no findings")
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
