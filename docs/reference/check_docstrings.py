"""A MkDocs hook that fails the build if a public callable omits an argument, result or error."""

import ast
import inspect
import logging
import re
import textwrap
from annotationlib import Format

import griffe

import tinygrad_ml as tg
from tinygrad_ml import checking, diagnostics, training, viz
from tinygrad_ml.compiler.frontend.jit import CompiledFunction

PUBLIC_MODULES = (
    tg,
    tg.distributions,
    tg.linalg,
    tg.nn,
    tg.nn.functional,
    tg.nn.scalar,
    tg.nn.utils.rnn,
    tg.optim,
    tg.stats,
    tg.estimators,
)
RESULT_CLASSES = (
    viz.Drawing,
    viz.Explanation,
    checking.Report,
    diagnostics.Diagnosis,
    training.LayerHistory,
    CompiledFunction,
)


def is_ours(member):
    return str(getattr(member, "__module__", "")).startswith("tinygrad_ml.")


def find_public_callables():
    """Return each public function, class and method."""
    members = [getattr(module, name) for module in PUBLIC_MODULES for name in module.__all__]
    members += [member for name, member in vars(tg.nn.init).items() if name.endswith("_")]
    callables = [member for member in members if callable(member) and is_ours(member)]
    for cls in [*filter(inspect.isclass, callables), *RESULT_CLASSES]:
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            # A layer's class docstring gives the shapes of `forward`.
            is_layer_call = name == "forward" and cls is not tg.nn.Module
            if not name.startswith("_") and is_ours(method) and not is_layer_call:
                callables.append(method)
    return list(dict.fromkeys(callables))


def raises_directly(function):
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    return any(isinstance(node, ast.Raise) for node in ast.walk(tree))


def find_omissions(member):
    """Yield the parameters and sections that the docstring of `member` lacks."""
    text = inspect.getdoc(member) or ""
    sections = griffe.Docstring(text).parse("google", warnings=False)
    kinds = {section.kind.value for section in sections}
    if not text:
        yield "a docstring"
    if inspect.isclass(member) and not is_ours(member.__init__):
        return
    documented_names = {
        name
        for section in sections
        if section.kind.value in ("parameters", "attributes")
        for entry in section.value
        for name in re.findall(r"\w+", entry.name)
    }
    signature = inspect.signature(member, annotation_format=Format.STRING)
    for name in signature.parameters:
        if name != "self" and name not in documented_names:
            yield f"the argument `{name}`"
    if inspect.isfunction(member):
        if signature.return_annotation != "None" and kinds.isdisjoint({"returns", "yields"}):
            yield "Returns"
        if raises_directly(member) and "raises" not in kinds:
            yield "Raises"


def on_pre_build(config):
    for member in find_public_callables():
        if omissions := ", ".join(find_omissions(member)):
            name = f"{member.__module__}.{member.__qualname__}"
            logging.getLogger("mkdocs.plugins.docstrings").warning(f"{name} omits {omissions}")
