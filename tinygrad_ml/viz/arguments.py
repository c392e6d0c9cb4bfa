"""Validation of the arguments that `draw` and `explain` share."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from tinygrad_ml.engine.core.modes import mode
from tinygrad_ml.engine.value import Value
from tinygrad_ml.viz import folding

type Index = tuple[int, ...]

DETAILS = (*folding.DETAILS, "neurons")


def validate_options(detail: str, example: int, max_nodes: int) -> None:
    if mode.trace is not None:
        raise RuntimeError("a traced function has no data to draw: call it without tg.jit")
    if detail not in DETAILS:
        raise ValueError(f"detail={detail!r} is not one of {', '.join(map(repr, DETAILS))}")
    if not isinstance(example, Integral):
        raise TypeError(f"example must be the index of one row of the batch, got {example!r}")
    if example and detail != "neurons":
        raise ValueError(f'example={example} needs detail="neurons", but detail is {detail!r}')
    if max_nodes < folding.MIN_BOX_COUNT:
        raise ValueError(f"max_nodes={max_nodes} must be at least {folding.MIN_BOX_COUNT}")


def collect_outputs(root: Any) -> dict[Value, str]:
    """Map each Value in the nested container `root` to its display name, such as `out[0]`."""
    if hasattr(root, "get_params"):
        raise TypeError(
            f"expected a Value, got the estimator {type(root).__name__}. Write tree.draw() for a "
            "tree, tg.draw(model.network_) for a network, or tg.plot_boundary(model, x, y)."
        )
    outputs: dict[Value, str] = {}
    for name, leaf in _iter_named_leaves(root, ""):
        if not isinstance(leaf, Value):
            raise TypeError(
                f"expected a Value, got {type(leaf).__name__}{name and f' at {name}'}. Pass the "
                "result of a computation, such as a loss, or a tuple, list or dict of results."
            )
        outputs.setdefault(leaf, name)
    if not outputs:
        raise ValueError(f"root is an empty {type(root).__name__}: pass at least one Value")
    return outputs


def validate_selection(wrt: Any, index: Any) -> Index | None:
    """Check `wrt`, and return `index` with one non-negative integer for each of its axes."""
    if wrt is not None and not isinstance(wrt, Value):
        raise TypeError(f"wrt must be one Value, such as a weight, not {type(wrt).__name__}")
    if wrt is not None and not wrt.requires_grad:
        raise ValueError("wrt is a constant, so it has no gradient. Make it with Value(...).")
    if index is None:
        return None
    if wrt is None:
        raise TypeError(f"index={index!r} selects an entry of wrt: pass wrt too, as in wrt=weight")
    indices = tuple(index) if isinstance(index, tuple | list) else (index,)
    if not all(isinstance(i, Integral) and not isinstance(i, bool) for i in indices):
        raise TypeError(f"index must be an integer or a tuple of integers, got {index!r}")
    if len(indices) != wrt.ndim:
        raise IndexError(f"index={index!r} must have one integer per axis of wrt {wrt.shape}")
    pairs = list(zip(map(int, indices), wrt.shape, strict=True))
    if not all(-length <= i < length for i, length in pairs):
        raise IndexError(f"index={index!r} is out of range for wrt of shape {wrt.shape}")
    return tuple(i % length for i, length in pairs) or None


def _iter_named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    if hasattr(tree, "_asdict"):
        tree = tree._asdict()
    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from _iter_named_leaves(child, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, list | tuple):
        for index, child in enumerate(tree):
            yield from _iter_named_leaves(child, f"{name or 'out'}[{index}]")
    elif tree is not None or not name:
        yield name, tree
