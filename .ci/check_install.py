"""Installs the last commit in a new environment, from a wheel and from a git URL, and uses it.

It needs only Python and git, and writes nothing to the checkout.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGE = "tinygrad_ml"


def read_git_output(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=CHECKOUT, encoding="utf-8")


def copy_last_commit(repository):
    """Create `repository`, with the files of the checkout's HEAD as its only commit.

    pip makes a partial clone, and from a shallow checkout git then starts processes without end.
    """
    archive_path = repository.with_suffix(".tar")
    read_git_output("archive", "--output", archive_path, "HEAD")
    shutil.unpack_archive(archive_path, repository)
    settings = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init --quiet", "add --force .", "commit --quiet --no-verify --message=copy"):
        subprocess.run(["git", *settings.split(), *command.split()], cwd=repository, check=True)


def check_wheel_contents(wheel_path):
    """Exit unless the wheel holds exactly the package's committed files, and its metadata."""
    expected = set(read_git_output("ls-tree", "-r", "--name-only", "HEAD", PACKAGE).splitlines())
    with zipfile.ZipFile(wheel_path) as wheel:
        actual = {name for name in wheel.namelist() if ".dist-info/" not in name}
    if actual != expected:
        sys.exit(
            f"{wheel_path.name} lacks {sorted(expected - actual)} and should not hold "
            f"{sorted(actual - expected)}: see the packages and package_data of setup.cfg"
        )


def check_installations(directory):
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    python = directory / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    script = shutil.copy(CHECKOUT / ".ci" / "use_installation.py", directory)
    environment = os.environ | {"TINYGRAD_ML_CACHE_DIR": ""}  # each installation must compile

    def run_python(*arguments):  # -I ignores PYTHONPATH, which may name the checkout
        subprocess.run([python, "-I", *arguments], cwd=directory, env=environment, check=True)

    copy_last_commit(repository := directory / "repository")
    git_url = f"git+{repository.as_uri()}"
    run_python("-m", "pip", "wheel", "--quiet", "--no-deps", "--no-cache-dir", git_url)
    (wheel_path,) = directory.glob("*.whl")
    check_wheel_contents(wheel_path)

    for url in (wheel_path.as_uri(), git_url):
        print(f"Installing from {url}", flush=True)
        run_python("-m", "pip", "install", "--quiet", "--no-compile", f"{PACKAGE}[all] @ {url}")
        run_python(script)
        run_python("-m", "pip", "uninstall", "--quiet", "--yes", PACKAGE)


if __name__ == "__main__":
    for name in read_git_output("rev-parse", "--local-env-vars").split():
        os.environ.pop(name, None)  # a hook's GIT_DIR would send the copy's commit to the checkout
    if read_git_output("status", "--porcelain", "--", PACKAGE, "setup.cfg", "pyproject.toml"):
        print("Uncommitted changes are not part of this check.", flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_installations(Path(temporary_directory))
