"""What a node stores only for drawings and error checks, such as its label."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple, cast

from tinygrad_ml.engine.core.primitive import Tracked

RESULT_SEPARATOR = ":"  # in the scope name of one of several results, as in "lstm:h_n"


class CallScope(NamedTuple):
    """One call of a composed operation or a module, stored on the node that the call returned.

    The nodes inside the call are those between `inputs` and that node.
    """

    name: str
    inputs: tuple[Any, ...]
    module: Any = None


class NodeMetadata:
    label: str | None = None
    call_scopes: tuple[CallScope, ...] = ()  # innermost first
    is_gradient = False  # returned by `gradients`
    line: str | None = None  # the user's source line that created it, under `detect_anomaly`
    anomaly: Any = None  # its invalid elements, under `detect_anomaly`
    conversion: Any = None  # a conversion to float that depends on it: see `float_conversions.py`
    view: Any = None  # how it was indexed from a leaf: see `views.py`


def get_metadata(node: Any) -> NodeMetadata:
    """Return the metadata of `node`. Most nodes have none, so it is created on first use."""
    if node._metadata is None:
        node._metadata = NodeMetadata()
    return node._metadata


def mark_call_scope[T](result: T, name: str, args: Iterable[Any], module: Any = None) -> T:
    """Record that `result` came from one call of `name` on `args`, and return it."""
    if getattr(result, "_op", None) is None:
        return result
    inputs = []
    for arg in args:
        if isinstance(arg, Tracked):
            if arg is result:
                return result  # the call was an identity, and a scope would be a reference cycle
            inputs.append(arg)
        elif isinstance(arg, (list, tuple)):
            for item in arg:
                if item is result:
                    return result
                if type(item) is not float and isinstance(item, Tracked):  # a miss is slow
                    inputs.append(item)
    scope = tuple.__new__(CallScope, (name, tuple(inputs), module))
    node: Any = result
    if node._metadata is None:  # `get_metadata` inlined, because every layer's call comes here
        node._metadata = metadata = NodeMetadata()
        metadata.call_scopes = (scope,)
    else:
        node._metadata.call_scopes += (scope,)
    return result


def mark_result_scopes(results: Mapping[str, Any], name: str, args: Sequence[Any]) -> None:
    """Record that one call of `name` returned `results`, none of which is computed from another."""
    for result_name, result in results.items():
        mark_call_scope(result, f"{name}{RESULT_SEPARATOR}{result_name}", args)


def composed[F: Callable[..., Any]](function: F) -> F:
    """Decorate `function` so that drawings show each call of it as one node."""
    name = function.__name__

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return mark_call_scope(function(*args, **kwargs), name, (*args, *kwargs.values()))

    return cast(F, call)  # Jedi infers a result through F, but not through a ParamSpec
