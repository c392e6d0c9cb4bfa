"""The names, calls and keywords in the prose and the tables of the docs exist in the code."""

import ast
import inspect
import re
from annotationlib import Format
from collections import defaultdict
from functools import reduce

import pytest

import tinygrad_ml as tg
from tests.test_docs import PAGES, get_page_name, read_page
from tinygrad_ml import distributions, estimators, nn, optim, stats

NAMESPACES = {"tg": tg, "nn": nn, "F": nn.functional, "optim": optim, "stats": stats}
NAMESPACES |= {"estimators": estimators, "distributions": distributions}
# A table column with such a header shows another library's spelling.
FOREIGN_HEADER = re.compile(r"PyTorch|JAX|micrograd|Call")
# Other libraries' keywords, an internal one and a placeholder, which the prose names.
EXEMPT_SPANS = {"out=", "keepdim=", "inlined=True", "tg.name"}


def list_public_members(owner):
    names = getattr(owner, "__all__", dir(owner))
    return [(name, getattr(owner, name, None)) for name in names if not name.startswith("_")]


def collect_signatures():
    """Return the signatures of the public functions, classes and methods, by unqualified name."""
    modules = [*NAMESPACES.values(), tg.linalg, nn.init, nn.scalar, nn.utils.rnn]
    members = [member for module in modules for member in list_public_members(module)]
    classes = {member for _, member in members if isinstance(member, type)}
    members += [member for cls in classes for member in list_public_members(cls)]
    signatures = defaultdict(list)
    for name, member in members:
        if getattr(member, "__module__", "").startswith("tinygrad_ml") and callable(member):
            signatures[name] += get_signatures(member)
    return dict(signatures)


def get_signatures(member):
    try:
        signature = inspect.signature(member, annotation_format=Format.STRING)
    except ValueError:  # an exception class
        return []
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    return [signature.replace(parameters=parameters)]


SIGNATURES = collect_signatures()
KEYWORDS = {name for group in SIGNATURES.values() for each in group for name in each.parameters}


def accepts(signature, call):
    positional = [arg for arg in call.args if not isinstance(arg, ast.Starred)]
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    if any(isinstance(arg, ast.Constant) and arg.value is ... for arg in positional):
        positional = []
    try:
        signature.bind_partial(*positional, **keywords)
    except TypeError:
        return False
    return True


def find_signatures(function):
    """Return the signatures that the expression `function` can refer to, if it is ours.

    Raises:
        AttributeError: If it is a missing member of one of `NAMESPACES`.
    """
    root, *path = ast.unparse(function).split(".")
    if root in NAMESPACES and path and all(map(str.isidentifier, path)):
        member = reduce(getattr, path, NAMESPACES[root])
        return get_signatures(member) if callable(member) else []
    is_foreign = root in ("np", "torch", "jax", "scipy", "pd", "math")
    return [] if is_foreign else SIGNATURES.get([root, *path][-1], [])


def find_span_errors(span):
    if span in EXEMPT_SPANS:
        return []
    if match := re.fullmatch(r"(\w+)=(\S*|\(.*\))", span):
        is_known = match[1] in KEYWORDS or match[1].isupper()
        return [] if is_known else [f"`{span}`: nothing takes this keyword"]
    # Make a signature a valid call: drop the `*` marker, and give `keyword=` a value.
    source = re.sub(r"=(?=[,)])", "=None", span.replace(" *,", "").replace("…", "..."))
    try:
        tree = ast.parse(source.removeprefix(".").removeprefix("@"))
    except SyntaxError:
        return []
    errors = []
    for node in ast.walk(tree):
        try:
            if isinstance(node, ast.Attribute):
                find_signatures(node)
            elif isinstance(node, ast.Call):
                signatures = find_signatures(node.func)
                if signatures and not any(accepts(signature, node) for signature in signatures):
                    errors.append(f"`{span}`: the signature is {signatures[0]}")
        except AttributeError:
            errors.append(f"`{span}`: no such name")
    return errors


def find_option_errors(subject_cell, options_cell):
    """Check that the callables in a row's first cell take the keywords in its Options cell."""
    names = re.findall(r"`(\w+)[`(]", subject_cell)
    keywords = {key for name in names for s in SIGNATURES.get(name, []) for key in s.parameters}
    options = re.findall(r"`([a-z_]+)`", options_cell)
    return [
        f"{names} take no `{option}`" for option in options if option not in {*keywords, *names}
    ]


def find_errors(markdown):
    errors, headers = [], []
    for line in re.sub(r"^```.*?^```$", "", markdown, flags=re.M | re.S).splitlines():
        cells = re.split(r"(?<!\\)\|", line)[1:-1] if line.startswith("|") else []
        headers = (headers or [cell.strip() for cell in cells]) if cells else []
        for header, cell in zip(headers, cells, strict=False) if cells else [("", line)]:
            if FOREIGN_HEADER.fullmatch(header):
                continue
            for span in re.findall(r"`([^`]+)`", cell):
                errors += find_span_errors(span)
                is_name = header in ("Layer", "Loss", "Names") and re.match(r"\w+($|\()", span)
                if is_name and span.partition("(")[0] not in SIGNATURES:
                    errors.append(f"`{span}`: no such name")
                if header == "Argument" and span.isidentifier() and span not in KEYWORDS:
                    errors.append(f"`{span}`: nothing takes this argument")
            if header == "Options":
                errors += find_option_errors(cells[0], cell)
    return list(dict.fromkeys(errors))


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_page_shows_only_what_exists(page):
    assert find_errors(read_page(page)) == []


@pytest.mark.parametrize(
    "markdown",
    [
        "`nn.Linear(2, 3, use_bias=False)`",
        "`Dropout(rate=0.5)`",
        "`model.requires_grad_(True, True)`",
        "`tg.fit(..., epoch_total=)`",
        "`nn.init.glorot_`",
        "Pass `no_such_keyword=True`",
        "| Layer | Options |\n|---|---|\n| `Linear(in_features, out_features)` | `stride` |",
        "| Layer |\n|---|\n| `Dense(units)` |",
    ],
)
def test_planted_errors_are_found(markdown):
    assert len(find_errors(markdown)) == 1
