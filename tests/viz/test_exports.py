"""`Explanation.save` to LaTeX, PDF and GIF."""

import shutil
import subprocess
import sys

import numpy as np
import pypdf
import pytest
from PIL import Image

import tinygrad_ml as tg
from tests.viz.helpers import SPECIAL_LABELS, make_neuron, set_label
from tinygrad_ml import Value, nn

LATEX_LABELS = [
    *SPECIAL_LABELS,
    r"\input{x}",
    "a_b^c",
    "50%",
    "^^5c",
    "~#",
    "w₁₁",
    "é Ω",
    "$$",
    "[",
]


def read_pdf(path):
    return [" ".join(page.extract_text().split()) for page in pypdf.PdfReader(path).pages]


def test_pdf_has_one_page_of_text_per_step(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    path = tg.explain(make_neuron()[0], forward=True).save(tmp_path / "steps.pdf")
    pages = [page.replace(" ", "") for page in read_pdf(path)]
    assert len(pages) == 10 and all(f"Step{index}:" in page for index, page in enumerate(pages))
    assert len({tuple(page.mediabox) for page in pypdf.PdfReader(path).pages}) == 1


def test_gif_has_one_frame_per_step(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    loss = nn.MLP(2, [2, 1])([1.0, 2.0]).sum()
    with Image.open(
        tg.explain(loss, detail="neurons", forward=True).save(tmp_path / "a.gif")
    ) as gif:
        assert gif.n_frames == 5 and gif.info["duration"] == 2500


def test_gif_without_the_plot_extra_names_it_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        tg.explain(make_neuron()[0]).save(tmp_path / "a.gif")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.pdf", "a.gif"])
def test_too_many_frames_are_refused(name, tmp_path):
    h = Value(1.0)
    for _ in range(70):
        h = h.sin()
    with pytest.raises(ValueError, match="at most 120 steps, but this explanation has 142"):
        tg.explain(h, forward=True).save(tmp_path / name)


def test_latex_typesets_fractions_matrices_and_exponents(tmp_path):
    x, w = Value([[1e-7, 2.0]], label="x"), Value([[3.0], [4.0]], label="W")
    source = tg.explain(set_label("L", (x @ w).sum())).save(tmp_path / "a.tex").read_text("utf-8")
    assert r"\frac{\partial L}{\partial W} = x{}^{\top}" in source
    assert r"\begin{bmatrix} 1{\times}10^{-7} \\ 2 \end{bmatrix}" in source


def test_latex_escapes_labels(tmp_path):
    explanation = tg.explain(Value(1.0, label=r"\input{x}%") * 2)
    source = explanation.save(tmp_path / "a.tex").read_text("utf-8")
    assert r"\input" not in source and r"\textbackslash{}input\{x\}\%" in source


def make_special_label_explanation():
    leaves = [Value(1.0, label=label) for label in LATEX_LABELS]
    return tg.explain(set_label(r"\end{document}", sum(x.sin() for x in leaves)), forward=True)


def make_cnn_explanation():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 2, groups=2), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(2, 3)
    )
    loss = nn.cross_entropy(model(tg.randn(4, 2, 3, 3)) ** 4, np.arange(4) % 3)
    return tg.explain(loss, wrt=model[0].weight, index=(0, 0, 1, 1), forward=True)


def make_network_explanation():
    return tg.explain(nn.MLP(3, [20, 2])(tg.randn(5, 3)).sum(), detail="neurons", forward=True)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize(
    "make_explanation",
    [make_special_label_explanation, make_cnn_explanation, make_network_explanation],
)
def test_latex_compiles(make_explanation, tmp_path):
    explanation = make_explanation()
    explanation.save(tmp_path / "a.tex")
    command = [
        "pdflatex",
        "-no-shell-escape",
        "-interaction=nonstopmode",
        "-halt-on-error",
        "a.tex",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stdout.decode(errors="replace")
    assert f" {len(explanation) - 1}. " in " ".join(read_pdf(tmp_path / "a.pdf"))


def test_first_png_of_a_process_prints_no_warning(tmp_path):
    script = "import sys, tinygrad_ml as tg; tg.draw(tg.Value(1.0).exp()).save(sys.argv[1])"
    command = [
        sys.executable,
        "-c",
        f"{script}; print('restored', file=sys.stderr)",
        tmp_path / "a.png",
    ]
    assert (
        subprocess.run(command, capture_output=True, text=True, check=True).stderr == "restored\n"
    )
