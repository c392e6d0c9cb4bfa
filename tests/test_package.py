"""What an installation holds, and what it says when an extra is missing."""

import configparser
import subprocess
import sys
from pathlib import Path

import pytest

import tinygrad_ml as tg
from tinygrad_ml import nn, stats

ROOT = Path(__file__).parents[1]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")


def test_the_changelog_starts_with_this_version():
    lines = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()
    assert next(line for line in lines if line.startswith("## ")) == f"## {tg.__version__}"


def test_every_file_of_the_package_goes_into_the_wheel():
    patterns = ["*.py", *SETUP["options.package_data"]["*"].split(", ")]
    files = [file for file in (ROOT / "tinygrad_ml").rglob("[!.]*.*") if file.suffix != ".pyc"]
    assert ROOT / "tinygrad_ml" / "py.typed" in files
    for file in files:
        assert any(map(file.match, patterns)), f"setup.cfg leaves out {file}"
        assert (file.parent / "__init__.py").exists(), f"{file.parent} is not a package"


@pytest.mark.parametrize(
    ("extra", "library", "use"),
    [
        ("plot", "matplotlib", lambda: tg.History(loss=[1.0]).plot()),
        ("plot", "matplotlib", lambda: tg.gradcheck(tg.exp, 1.0).plot()),
        ("plot", "matplotlib", lambda: tg.plot_boundary(nn.MLP(2, [2]), [[0, 0], [1, 1]], [0, 1])),
        ("sklearn", "sklearn", lambda: stats.compare_learners(None, None, [[0], [1]], [0, 1])),
    ],
    ids=["History.plot", "Report.plot", "plot_boundary", "compare_learners"],
)
def test_a_missing_extra_raises_one_line_with_the_install_command(extra, library, use, monkeypatch):
    for name in [library, *(name for name in sys.modules if name.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf'\A{library}.* pip install "\.\[{extra}\]".*\Z'):
        use()
    assert extra in SETUP["options.extras_require"]


def test_all_but_plots_and_estimators_work_without_the_extras(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "sklearn", "joblib", "pandas"]))
import tinygrad_ml as tg
model, x = tg.nn.MLP(2, [2]), [[0.0, 1.0]]
assert tg.fit(model, x, [1], loss=tg.nn.cross_entropy, checkpoint="run.safetensors").compiled
assert tg.gradcheck(model, x)
tg.explain(model(x).sum()).save("steps.html")
tg.stats.error_interval(1, 10)
try:
    tg.estimators
except ImportError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=tmp_path)
    assert output.count("\n") == 1 and 'pip install ".[sklearn]"' in output
