"""The pickle format: stable names for the package's classes.

A pickle names a class as users do, such as `nn.Linear`, so source files can move. Pickles refer
to `create_instance`, `construct_instance` and `restore_value`: their signatures must not change.
"""

import copyreg
import sys
from functools import cache
from typing import Any
lazy from pkgutil import resolve_name

_PACKAGE = "tinygrad_ml"
_MULTIVARIATE_NORMAL = "tinygrad_ml.distributions.multivariate_normal"

# Stable name: current location, for the pickled objects that have no public name.
_INTERNAL_LOCATIONS = frozendict(
    {
        "CompiledFunction": "tinygrad_ml.compiler.frontend.jit:CompiledFunction",
        "checking.Derivatives": "tinygrad_ml.checking.differences:Derivatives",
        "checking.ErrorCurve": "tinygrad_ml.checking.report:ErrorCurve",
        "checking.Report": "tinygrad_ml.checking.report:Report",
        "checking.TableRow": "tinygrad_ml.checking.report:TableRow",
        "diagnostics.ActivationStatistics": "tinygrad_ml.diagnostics.report:ActivationStatistics",
        "diagnostics.Diagnosis": "tinygrad_ml.diagnostics.report:Diagnosis",
        "diagnostics.Finding": "tinygrad_ml.diagnostics.report:Finding",
        "diagnostics.LayerStatistics": "tinygrad_ml.diagnostics.report:LayerStatistics",
        "diagnostics.Trial": "tinygrad_ml.diagnostics.report:Trial",
        "distributions.DerivedParameter": "tinygrad_ml.distributions.parameters:DerivedParameter",
        "distributions.drop_upper_triangle": f"{_MULTIVARIATE_NORMAL}:_drop_upper_triangle",
        "distributions.factor_covariance": f"{_MULTIVARIATE_NORMAL}:_factor_covariance",
        "distributions.factor_precision": f"{_MULTIVARIATE_NORMAL}:_factor_precision",
        "distributions.normalize_weights": "tinygrad_ml.distributions.discrete:_normalize_weights",
        "estimators.Column": "tinygrad_ml.estimators._table:Column",
        "estimators.ColumnMoments": "tinygrad_ml.estimators._scaling:ColumnMoments",
        "estimators.TablePreprocessor": "tinygrad_ml.estimators._preprocessing:TablePreprocessor",
        "estimators.Tree": "tinygrad_ml.estimators.tree.nodes:Tree",
        "nn.Lambda": "tinygrad_ml.nn.activations:Lambda",
        "optim.ParamGroup": "tinygrad_ml.optim.param_groups:ParamGroup",
        "training.LoopCache": "tinygrad_ml.training.loop_cache:LoopCache",
        "viz.Drawing": "tinygrad_ml.viz.drawing:Drawing",
    }
)


def resolve_stable_name(stable_name: str) -> Any:
    """Return the class or function that pickles call `stable_name`."""
    return resolve_name(_INTERNAL_LOCATIONS.get(stable_name, f"{_PACKAGE}:{stable_name}"))


@cache
def find_stable_name(module_name: str, class_name: str) -> str:
    """Return the internal name of a class or function, or the shortest path that exports it."""
    for stable_name, location in _INTERNAL_LOCATIONS.items():
        if location == f"{module_name}:{class_name}":
            return stable_name
    _, *path = module_name.split(".")
    for depth in range(len(path)):
        package = sys.modules[".".join([_PACKAGE, *path[:depth]])]
        if getattr(getattr(package, class_name, None), "__module__", None) == module_name:
            return ".".join([*path[:depth], class_name])
    return ".".join([*path, class_name])


def get_class_reference(cls: type) -> str | type:
    """Return the stable name of `cls`, or `cls` itself if it is a user's subclass."""
    if not cls.__module__.startswith(f"{_PACKAGE}."):
        return cls
    return find_stable_name(cls.__module__, cls.__qualname__)


def create_instance(class_reference: str | type, *args: Any) -> Any:
    """Return an uninitialised instance of a class from `get_class_reference`."""
    cls: Any = class_reference
    if isinstance(cls, str):
        cls = resolve_stable_name(cls)
    return cls.__new__(cls, *args)


def construct_instance(class_reference: str | type, *args: Any) -> Any:
    """Return an instance of a class from `get_class_reference`, initialised with `args`."""
    instance = create_instance(class_reference)
    instance.__init__(*args)
    return instance


def restore_value(
    class_reference: str | type, data: Any, grad: Any, label: str | None, requires_grad: bool
) -> Any:
    """Return a leaf Value. A subclass's `__init__` may have other parameters, so it is skipped."""
    value = create_instance(class_reference)
    resolve_stable_name("Value").__init__(value, data, label=label, requires_grad=requires_grad)
    value.grad = grad
    return value


def reduce_named_tuple(instance: Any) -> tuple[Any, ...]:
    """The `__reduce__` of a named tuple, which cannot inherit from `StablePickle`."""
    return create_instance, (get_class_reference(type(instance)), *instance)


class StablePickle:
    """A mixin that pickles instances under their class's stable name."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        cls = type(self)
        reference = get_class_reference(cls)
        if reference is cls or isinstance(reduced, str):
            return reduced
        factory, args, *state = reduced
        if factory is copyreg.__newobj__:  # type: ignore[attr-defined]
            return create_instance, (reference, *args[1:]), *state
        return (construct_instance, (reference, *args), *state) if factory is cls else reduced
