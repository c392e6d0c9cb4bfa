"""Builds ONNX graphs. A `Tensor`'s operators append nodes, so translations read like NumPy."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
lazy import onnx

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
OPSET_VERSION, IR_VERSION = 21, 10


class OnnxBuilder:
    """The nodes and initializers of a model. Names are unique across all its subgraphs.

    Attributes:
        batch_sizes: The batch size of each trace, in the order of a `Varying`'s samples.
        batch_source: An input that has a batch axis, and that axis.
    """

    def __init__(self, batch_sizes: Sequence[int | None]) -> None:
        self.batch_sizes = batch_sizes
        self.batch_source: tuple[Tensor, int] | None = None
        self.nodes: list[Any] = []
        self._main_nodes = self.nodes
        self._arrays: dict[str, NDArray[Any]] = {}
        self._constants: dict[tuple[Any, ...], Tensor] = {}
        self._names: set[str] = set()
        self._name_counts: Counter[str] = Counter()
        self._used_names: set[str] = set()
        self._batch_size: Tensor | None = None

    def reserve_name(self, name: str) -> str:
        """Return `name`, with a numeric suffix if it is taken."""
        unique_name = name
        while unique_name in self._names:
            self._name_counts[name] += 1
            unique_name = f"{name}_{self._name_counts[name]}"
        self._names.add(unique_name)
        return unique_name

    def add_initializer(self, name: str, array: NDArray[Any]) -> Tensor:
        """Store `array` under the reserved `name`."""
        self._arrays[name] = array
        return Tensor(self, name, array.dtype)

    def add_constant(self, data: Any, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(data, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.add_initializer(self.reserve_name("constant"), array)
        return self._constants[key]

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Tensor],
        dtypes: Sequence[DTypeLike],
        name: str | None = None,
        **attributes: Any,
    ) -> list[Tensor]:
        """Append a node that has one output for each of `dtypes`."""
        outputs = [Tensor(self, self.reserve_name(op_type.lower()), np.dtype(x)) for x in dtypes]
        input_names, output_names = [x.name for x in inputs], [x.name for x in outputs]
        self._used_names.update(input_names)
        name = output_names[0] if name is None else self.reserve_name(name)
        self.nodes.append(
            onnx.helper.make_node(op_type, input_names, output_names, name, **attributes)
        )
        return outputs

    def add_output(self, tensor: Tensor, name: str | None = None) -> Tensor:
        """Copy `tensor`, since a graph's outputs must be distinct results of its own nodes."""
        output = tensor.apply("Identity")
        if name is None:
            return output
        self.nodes[-1].output[0] = name
        return Tensor(self, name, tensor.dtype)

    @contextmanager
    def collect_nodes(self, nodes: list[Any] | None = None) -> Iterator[list[Any]]:
        """Append to `nodes`, by default a new list, for the duration of a `with` block."""
        previous, self.nodes = self.nodes, [] if nodes is None else nodes
        try:
            yield self.nodes
        finally:
            self.nodes = previous

    def get_batch_size(self) -> Tensor:
        """Return the batch size at run time, as an int64 scalar."""
        if self._batch_size is None:
            assert self.batch_source is not None
            source, axis = self.batch_source
            with self.collect_nodes(self._main_nodes):
                shape = source.apply("Shape", dtype=INT64)
                self._batch_size = shape.apply("Gather", axis)
        return self._batch_size

    def list_initializers(self) -> list[tuple[str, NDArray[Any]]]:
        return [item for item in self._arrays.items() if item[0] in self._used_names]


@dataclass(eq=False, frozen=True)
class Tensor:
    """A named result. In an operation, a Python number adopts the dtype of the tensor."""

    builder: OnnxBuilder
    name: str
    dtype: np.dtype[Any]

    __array_ufunc__ = None  # so that NumPy's scalars defer to the reflected operators

    def convert_operand(self, operand: Any) -> Tensor:
        """Return `operand` as a tensor. A list holds int64 sizes or axes."""
        if isinstance(operand, Tensor):
            return operand
        return self.builder.add_constant(operand, INT64 if type(operand) is list else self.dtype)

    def apply(
        self, op_type: str, *operands: Any, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Apply an operator to this tensor and `operands`. The result has `dtype`, or this one."""
        inputs = [self, *map(self.convert_operand, operands)]
        dtypes = [self.dtype if dtype is None else dtype]
        return self.builder.add_node(op_type, inputs, dtypes, **attributes)[0]

    def cast(self, dtype: DTypeLike) -> Tensor:
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=get_element_type(dtype))

    def widen(self) -> Tensor:
        """Cast an integer or a boolean to int64, for which runtimes have the most kernels."""
        return self if self.dtype.kind == "f" else self.cast(INT64)

    def transpose(self, order: Sequence[int]) -> Tensor:
        return self if [*order] == sorted(order) else self.apply("Transpose", perm=order)

    def describe(self, shape: Sequence[Any]) -> Any:
        """Return the declaration of a graph's input or output. An unknown size is None."""
        sizes = [size if isinstance(size, int | str) else None for size in shape]
        return onnx.helper.make_tensor_value_info(self.name, get_element_type(self.dtype), sizes)

    def equals(self, other: Any) -> Tensor:
        return self.apply("Equal", other, dtype=BOOL)

    def is_nan(self) -> Tensor:
        return self.apply("IsNaN", dtype=BOOL)

    def __add__(self, other: Any) -> Tensor:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Tensor:
        return self.apply("Sub", other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.convert_operand(other) - self

    def __mul__(self, other: Any) -> Tensor:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Tensor:
        return self.apply("Div", other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.convert_operand(other) / self

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def __abs__(self) -> Tensor:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> Tensor:
        return self.apply("Less", other, dtype=BOOL)

    def __le__(self, other: Any) -> Tensor:
        return self.apply("LessOrEqual", other, dtype=BOOL)

    def __gt__(self, other: Any) -> Tensor:
        return self.apply("Greater", other, dtype=BOOL)

    def __and__(self, other: Any) -> Tensor:
        return self.apply("And" if self.dtype == BOOL else "BitwiseAnd", other)

    def __or__(self, other: Any) -> Tensor:
        return self.apply("Or" if self.dtype == BOOL else "BitwiseOr", other)

    def __xor__(self, other: Any) -> Tensor:
        return self.apply("Xor" if self.dtype == BOOL else "BitwiseXor", other)

    def __invert__(self) -> Tensor:
        return self.apply("Not" if self.dtype == BOOL else "BitwiseNot")

    __radd__, __rmul__ = __add__, __mul__


def get_element_type(dtype: DTypeLike) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def select(mask: Tensor, a: Any, b: Any) -> Tensor:
    """Return `a` where `mask` is true and `b` elsewhere. One of them may be a Python number."""
    template = a if isinstance(a, Tensor) else b
    a, b = (template.convert_operand(x).widen() for x in (a, b))
    return mask.apply("Where", a, b, dtype=a.dtype).cast(template.dtype)
