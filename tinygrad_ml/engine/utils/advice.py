"""Makes the AttributeError for a name in `torch_spellings.py` give the line to write.

The names stay undefined, so that `hasattr` and duck typing are unaffected.
"""

import re
from collections.abc import Mapping
from typing import Any

from tinygrad_ml.engine.utils import torch_spellings as spellings


def _get_explained_name(expression: str) -> str:
    """Return `cat` for "torch.cat(...)", and `values` for "x.max(axis).values"."""
    names = re.findall(r"\.(\w+)", expression)
    return names[-1] if names[0] == "max" else names[0]


def _format_advice() -> tuple[dict[str, str], dict[str, str]]:
    """Return the advice for each attribute of a tensor, and for each attribute of `torch`."""
    expressions = {
        **{f"x.{name}(...)": f"tg.{name}(x, ...)" for name in spellings.TG_FUNCTION_NAMES},
        **{f"x.{name}(...)": f"np.{name}(x, ...)" for name in spellings.NUMPY_FUNCTION_NAMES},
        **spellings.TENSOR_EXPRESSIONS,
    }
    methods, functions, in_place = {}, {}, {**spellings.IN_PLACE_EXPRESSIONS}
    for theirs, ours in expressions.items():
        name = _get_explained_name(theirs)
        functions[name] = f"For PyTorch's {theirs} write {ours}."
        if not theirs.startswith("torch."):
            methods[name] = functions[name]
        if name in spellings.IN_PLACE_NAMES:
            in_place[theirs.replace(f".{name}(", f".{name}_(")] = ours
    for theirs, ours in in_place.items():
        methods[_get_explained_name(theirs)] = (
            f"A Value is not changed in place. For PyTorch's {theirs} write x = {ours}. "
            f"To update a parameter, write x.data = {ours} under tg.no_grad()."
        )
    return (
        {**methods, **spellings.TENSOR_ADVICE},
        {**functions, **spellings.TENSOR_ADVICE, **spellings.PACKAGE_ADVICE},
    )


METHOD_ADVICE, _FUNCTION_ADVICE = _format_advice()


def make_package_attribute_error(name: str) -> AttributeError:
    message = f"module 'tinygrad_ml' has no attribute {name!r}"
    if name not in _FUNCTION_ADVICE:
        return AttributeError(message)
    return AttributeError(f"{message}. {_FUNCTION_ADVICE[name]}", name=None)


class _UndefinedAttribute:
    """Raises AttributeError with advice. Unlike `__getattr__`, it slows down no other lookup."""

    def __init__(self, cls: type, name: str, advice: str) -> None:
        self._cls, self._name, self._advice = cls, name, advice

    def __get__(self, instance: object, owner: type) -> Any:
        later_bases = super(self._cls, owner if instance is None else instance)
        if hasattr(later_bases, self._name):  # a user's mixin defines it
            return getattr(later_bases, self._name)
        message = f"'{owner.__name__}' object has no attribute {self._name!r}. {self._advice}"
        raise AttributeError(message, name=None)  # None suppresses "Did you mean"


def install_advice(cls: Any, advice: Mapping[str, str]) -> None:
    """Make each name in `advice` that `cls` lacks raise with its text, and stay out of `dir`.

    The names go into the last base of `cls`, which must be an empty class for this purpose. In
    `cls` itself, `int` and `float` would shadow the built-ins in its methods' annotations.
    """
    base, undefined_names = cls.__bases__[-1], advice.keys() - dir(cls)
    for name in undefined_names:
        setattr(base, name, _UndefinedAttribute(base, name, advice[name]))
    base.__dir__ = lambda self: [
        name for name in object.__dir__(self) if name not in undefined_names or hasattr(self, name)
    ]
