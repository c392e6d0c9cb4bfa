"""Imports point one way, and cost nothing until they are needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tinygrad_ml as tg

SOURCE_DIRECTORY = Path(tg.__file__).parent
SOURCE_FILES = {
    ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in SOURCE_DIRECTORY.rglob("*.py")
}

# For each package, its layers from lowest to highest. A member imports only from lower layers.
LAYERS = {
    "tinygrad_ml": [
        "_extras pickling",
        "_migrations engine stats",
        "checking compiler distributions nn optim viz",
        "training",
        "diagnostics estimators export",
    ],
    "tinygrad_ml.engine": [
        "utils",
        "core",
        "tape",
        "ops",
        "array",
        "scalar_fast_path",
        "value",
        "random anomaly state",
        "tracing",
        "transforms",
    ],
    "tinygrad_ml.compiler": [
        "ir",
        "passes",
        "scheduling",
        "codegen",
        "pipeline",
        "runtime",
        "frontend loops",
    ],
}
# The imports within a layer. They load LLVM lazily, so that optimisers run without it.
ALLOWED_IMPORTS = {
    ("tinygrad_ml.optim.compilation", "tinygrad_ml.compiler.frontend.specialization"),
    ("tinygrad_ml.optim.fusion", "tinygrad_ml.compiler.frontend.hot_calls"),
}


def find_imported_modules(module):
    """Yield our modules that `module` imports, also lazily, in functions or for type checkers."""
    path = SOURCE_FILES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCE_FILES)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            if parent in SOURCE_FILES:
                names = (f"{parent}.{alias.name}" for alias in node.names)
                yield from (name if name in SOURCE_FILES else parent for name in names)


IMPORT_GRAPH = {module: set(find_imported_modules(module)) for module in SOURCE_FILES}


def get_member_name(package, module):
    """Return the direct member of `package` that contains `module`, or None."""
    if not module.startswith(f"{package}."):
        return None
    return module.removeprefix(f"{package}.").partition(".")[0]


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_to_lower_layers(package):
    levels = {name: level for level, names in enumerate(LAYERS[package]) for name in names.split()}
    assert {get_member_name(package, module) for module in SOURCE_FILES} - {None} == set(levels)
    violations = [
        f"{module} imports {imported}"
        for module, imported_modules in IMPORT_GRAPH.items()
        for imported in imported_modules
        if (importer := get_member_name(package, module))
        and (target := get_member_name(package, imported))
        and importer != target
        and (module, imported) not in ALLOWED_IMPORTS
        and levels[target] >= levels[importer]
    ]
    assert not violations, "\n".join(violations)


def test_imports_have_no_cycle():
    TopologicalSorter(IMPORT_GRAPH).prepare()  # raises CycleError with the cycle


def test_the_engine_loads_numpy_and_nothing_else():
    script = """
import sys, numpy
before = set(sys.modules)
import tinygrad_ml as tg
(tg.Value([1.0, 2.0]) ** 2).sum().backward()
print(*set(sys.modules) - before)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    paths = [name.split(".") for name in loaded]
    assert {path[0] for path in paths} - sys.stdlib_module_names - {"numpy"} == {"tinygrad_ml"}
    subpackages = {path[1] for path in paths if path[0] == "tinygrad_ml" and path[1:]}
    assert subpackages == {"engine", "pickling", "_migrations"}


def test_a_short_minimization_does_not_load_the_compiler():
    script = """
import sys, tinygrad_ml as tg
x = tg.Value(3.0)
tg.minimize(lambda: (x - 1) ** 2, [x])
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "tinygrad_ml.optim" in loaded and "tinygrad_ml.compiler" not in loaded


def test_dir_lists_lazy_names_without_loading_them():
    script = "import sys, tinygrad_ml; print(*dir(tinygrad_ml), *sys.modules)"
    listed = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {*tg.__all__, "estimators"} <= set(listed)
    assert "llvmlite" not in listed


def test_star_import_works_without_scikit_learn():
    script = """
import sys
sys.modules["sklearn"] = None
from tinygrad_ml import *
print(Value.__name__, tanh.__name__, fit.__name__, nn.__name__)
"""
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert names == ["Value", "tanh", "fit", "tinygrad_ml.nn"]


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'nothing'"):
        _ = tg.nothing
