"""What mkdocstrings cannot tell from the source alone."""

import inspect
import re

import griffe


def fenced(text: str) -> str:
    return re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", text)


class Examples(griffe.Extension):
    """Shows >>> examples as code. Markdown would take them for quotations."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = fenced(obj.docstring.value)


class MadeFunctions(griffe.Extension):
    """Documents the operations that are made by a call, as in `exp = _unary(...)`."""

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        for name, member in list(mod.members.items()):
            if ".ops." in mod.path and isinstance(member, griffe.Attribute):
                made = griffe.dynamic_import(member.path)
                if inspect.isfunction(made):
                    arguments = map(griffe.Parameter, inspect.signature(made).parameters)
                    function = griffe.Function(name, parameters=griffe.Parameters(*arguments))
                    function.docstring = griffe.Docstring(fenced(made.__doc__), parent=function)
                    mod.set_member(name, function)
