"""The examples in the README and the docs run and print what is shown, and nothing is omitted.

The language of a fenced block says how it is tested:

- `python` is executed. A comment after a `print` call, or directly below it, is its output.
- `text` is the output of the `python` block above it. `…` stands for omitted text.
- `py` is an excerpt of the package's source, and `sh` holds shell commands.
"""

import re
import sys
from pathlib import Path
from types import ModuleType
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import pytest

import tinygrad_ml as tg
from tinygrad_ml import optim
from tinygrad_ml.engine import ops

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.rglob("*.md"))]

OUTPUT_COMMENT = re.compile(r"^ *print\(.*\)(?:  # (.*))?\n((?: *# .*\n)*)", re.M)
# The numbers in an output that starts with one of these depend on the CPU's rounding or vector
# width, so only its other text is compared.
CPU_DEPENDENT_PREFIXES = ("gradcheck passed", "The error is 3.6%", "kernel 0")
CPU_DEPENDENT_TEXT = re.compile(r" *-?\d[\d.e+-]*(% widened|%)?")


def read_page(page):
    return page.read_text(encoding="utf-8")


def find_fences(page, language=r"\w+"):
    pattern = rf"^```(?P<language>{language})\n(?P<code>.*?)^```$"
    return list(re.finditer(pattern, read_page(page), re.M | re.S))


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def find_output_comments(code):
    for inline_comment, comment_lines in OUTPUT_COMMENT.findall(code):
        if expected := inline_comment or re.sub(r"(?m)^ *# ", "", comment_lines):
            yield expected


def assert_printed(expected, output):
    """Assert that `expected` matches consecutive whole lines of `output`, however it is wrapped."""
    if expected.startswith(CPU_DEPENDENT_PREFIXES):
        expected, output = (CPU_DEPENDENT_TEXT.sub(" 0", text) for text in (expected, output))
    words = (".*".join(map(re.escape, word.split("…"))) for word in expected.split())
    is_match = re.search(r"^\s*" + r"\s+".join(words) + " *$", output, re.M | re.S)
    assert is_match, f"The page shows:\n{expected}\nThe example printed:\n{output}"


@pytest.fixture
def run_page(tmp_path, monkeypatch, capsys):
    """Executes a page's examples in order, in an empty directory, and checks their output."""

    def run_examples(page):
        script, output = ModuleType("example"), ""
        monkeypatch.setitem(sys.modules, script.__name__, script)
        for fence in find_fences(page):
            if fence["language"] == "python":
                padding = "\n" * fence.string.count("\n", 0, fence.start("code"))  # for tracebacks
                exec(compile(padding + fence["code"], page, "exec"), vars(script))
                output = capsys.readouterr().out
                for expected in find_output_comments(fence["code"]):
                    assert_printed(expected, output)
            elif fence["language"] == "text":
                assert_printed(fence["code"], output)

    monkeypatch.chdir(tmp_path)
    tg.seed(0)
    yield run_examples
    plt.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_fences(page, "python|text")], ids=get_page_name
)
def test_examples_run_and_print_the_output_shown(page, run_page):
    run_page(page)


def test_the_output_check_rejects_a_wrong_or_partial_line():
    code = "print(a)  # 1.5\nprint(b)\n# two\n# lines\nprint(c)\n"
    assert list(find_output_comments(code)) == ["1.5", "two\nlines\n"]
    assert_printed("1.5…", "first\n1.57\n")
    for output in ("1.6\n", "1.57\n", "-1.5\n", ""):
        with pytest.raises(AssertionError):
            assert_printed("1.5", output)


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_no_code_block_is_skipped(page):
    fences = find_fences(page, "python|text|py|sh")
    assert len(re.findall("```|~~~", read_page(page))) == 2 * len(fences)


def test_excerpts_are_lines_of_the_source():
    source_lines = {
        line.partition("  #")[0].strip()
        for path in (ROOT / "tinygrad_ml" / "engine").rglob("*.py")
        for line in read_page(path).splitlines()
    }
    excerpts = [fence["code"] for page in PAGES for fence in find_fences(page, "py")]
    lines = [line.partition("  #")[0].strip() for code in excerpts for line in code.splitlines()]
    assert lines
    assert [line for line in lines if line not in source_lines] == []


def test_the_readme_shows_the_picture_that_its_example_draws(run_page):
    def extract_words(picture):
        return "".join(ElementTree.parse(picture).getroot().itertext()).split()

    run_page(README)
    assert "(docs/images/neuron.svg)" in read_page(README)
    assert sorted(extract_words("neuron.svg")) == sorted(
        extract_words(DOCS / "images" / "neuron.svg")
    )


def test_the_readme_links_to_files_that_exist():
    targets = re.findall(r"\]\((?!https:)([^)#]+)", read_page(README))
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_the_index_lists_every_page_once():
    table = read_page(DOCS / "index.md").partition("## All pages")[2]
    pages = [path.name for path in DOCS.glob("*.md") if path.name != "index.md"]
    assert sorted(re.findall(r"\]\(([\w-]+\.md)\)", table)) == sorted(pages)


def test_the_demos_page_lists_every_demo_once():
    demos = [path.name for path in (ROOT / "demos").glob("[!_.]*.*")]
    listed = re.findall(r"^(?:\| |### .*)`(\w+\.\w+)`", read_page(DOCS / "demos.md"), re.M)
    assert sorted(listed) == sorted(demos)


def test_every_picture_is_used():
    text = "".join(map(read_page, PAGES))
    assert [path.name for path in DOCS.glob("images/*") if f"/{path.name})" not in text] == []


def test_the_reference_has_every_public_name():
    """Packages and the operations are listed whole, through their `__all__`."""
    reference = "".join(map(read_page, DOCS.glob("reference/*.md")))
    listed = {*re.findall(r"^::: .*\.(\w+)$", reference, re.M), *ops.__all__, *optim.__all__}
    public = {
        name
        for name in dir(tg)
        if getattr(getattr(tg, name), "__module__", "").startswith("tinygrad_ml")
        and not name.startswith("_")
    }
    assert {"Value", "fit"} <= public
    assert public | {"ops", "nn", "optim", "stats", "estimators", "distributions"} <= listed
