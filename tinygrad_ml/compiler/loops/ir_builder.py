"""Write LLVM IR for scalar arithmetic and bounds-checked access to NumPy arrays."""

import ast
import struct
from itertools import count
from typing import Any, NamedTuple

import numpy as np

BOOL, INT, FLOAT = "i1", "i64", "double"
_STORAGE_TYPES = {
    np.dtype(np.bool): "i8",
    np.dtype(np.int32): "i32",
    np.dtype(np.int64): INT,
    np.dtype(np.float64): FLOAT,
}
# The instruction for integer operands, then the one for float operands.
_INSTRUCTIONS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "fadd"),
    ast.Sub: ("sub", "fsub"),
    ast.Mult: ("mul", "fmul"),
    ast.Div: ("", "fdiv"),
    ast.RShift: ("ashr", ""),
    ast.Eq: ("icmp eq", "fcmp oeq"),
    ast.NotEq: ("icmp ne", "fcmp une"),
    ast.Lt: ("icmp slt", "fcmp olt"),
    ast.LtE: ("icmp sle", "fcmp ole"),
    ast.Gt: ("icmp sgt", "fcmp ogt"),
    ast.GtE: ("icmp sge", "fcmp oge"),
}


class Scalar(NamedTuple):
    """A register or a constant of type `BOOL`, `INT` or `FLOAT`."""

    type: str
    operand: str

    def __str__(self) -> str:
        return f"{self.type} {self.operand}"


class View(NamedTuple):
    """C-contiguous memory: an array, or one element if `shape` is empty."""

    pointer: str
    dtype: np.dtype
    shape: tuple[Scalar, ...] = ()


def make_constant(value: object) -> Scalar:
    if isinstance(value, float):
        return Scalar(FLOAT, f"0x{struct.pack('>d', value).hex()}")
    if isinstance(value, int):
        return Scalar(BOOL if isinstance(value, bool) else INT, str(int(value)))
    raise TypeError(f"A constant in native code must be a bool, int or float, got {value!r}.")


class IRBuilder:
    """The body of one function, which returns 1 if a bounds check fails and otherwise 0."""

    def __init__(self) -> None:
        self.constant_names: dict[bytes, str] = {}
        self.allocations: list[str] = []
        self.lines: list[str] = []
        self._ids = count()

    def format_module(self, name: str, parameters: list[str]) -> str:
        header = f"define i64 @{name}({', '.join(parameters)}) nounwind {{"
        footer = ["ret i64 0", "out_of_bounds:", "ret i64 1", "}"]
        constants = [
            f'{constant_name} = private constant [{len(data)} x i8] c"\\{data.hex("\\")}", align 8'
            for data, constant_name in self.constant_names.items()
        ]
        return "\n".join([*constants, header, *self.allocations, *self.lines, *footer])

    def emit(self, instruction: str) -> str:
        """Append `instruction` and return the register that holds its result."""
        register = f"%r{next(self._ids)}"
        self.lines.append(f"{register} = {instruction}")
        return register

    def make_labels(self, label_count: int) -> list[str]:
        return [f"b{next(self._ids)}" for _ in range(label_count)]

    def jump(self, target: str, next_block: str) -> None:
        """End the current block with a jump to `target`, and start `next_block`."""
        self.lines += [f"br label %{target}", f"{next_block}:"]

    def branch(self, condition: Scalar, if_true: str, if_false: str) -> None:
        """End the current block with a conditional branch, and start the block `if_true`."""
        self.lines += [f"br {condition}, label %{if_true}, label %{if_false}", f"{if_true}:"]

    def allocate_variable(self, scalar_type: str) -> View:
        pointer = f"%v{next(self._ids)}"
        dtype: np.dtype = np.dtype({BOOL: "bool", INT: "int64", FLOAT: "float64"}[scalar_type])
        self.allocations.append(f"{pointer} = alloca {_STORAGE_TYPES[dtype]}")
        return View(pointer, dtype)

    def embed_array(self, array: np.ndarray) -> View:
        """Return a read-only copy of `array`, stored in the module."""
        name = self.constant_names.setdefault(array.tobytes(), f"@c{next(self._ids)}")
        return View(name, array.dtype, tuple(map(make_constant, array.shape)))

    def load(self, element: View) -> Scalar:
        storage_type = _STORAGE_TYPES[element.dtype]
        value = Scalar(storage_type, self.emit(f"load {storage_type}, ptr {element.pointer}"))
        if storage_type == "i8":
            return Scalar(BOOL, self.emit(f"trunc {value} to i1"))
        if storage_type == "i32":
            return Scalar(INT, self.emit(f"sext {value} to i64"))
        return value

    def store(self, element: View, value: Scalar) -> None:
        storage_type = _STORAGE_TYPES[element.dtype]
        if (value.type, storage_type) == (BOOL, "i8"):
            value = Scalar("i8", self.emit(f"zext {value} to i8"))
        elif (value.type, storage_type) == (INT, "i32"):
            value = Scalar("i32", self.emit(f"trunc {value} to i32"))
        elif value.type != storage_type:
            raise TypeError(f"Cannot assign a value of type {value.type} to a {element.dtype}.")
        self.lines.append(f"store {value}, ptr {element.pointer}")

    def convert_to_float(self, value: Scalar) -> Scalar:
        if value.type == FLOAT:
            return value
        return Scalar(FLOAT, self.emit(f"sitofp i64 {value.operand} to double"))

    def apply(self, operator: type, left: Scalar, right: Scalar) -> Scalar:
        """Apply an arithmetic or comparison operator, promoting integers as Python does."""
        is_float = FLOAT in (left.type, right.type) or operator is ast.Div
        if is_float:
            left, right = self.convert_to_float(left), self.convert_to_float(right)
        instruction = _INSTRUCTIONS.get(operator, ("", ""))[is_float]
        if not instruction or BOOL in (left.type, right.type):
            raise TypeError(f"{operator.__name__} is unsupported on {left.type} and {right.type}.")
        result_type = BOOL if issubclass(operator, ast.cmpop) else left.type
        return Scalar(result_type, self.emit(f"{instruction} {left}, {right.operand}"))

    def select(self, condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
        return Scalar(if_true.type, self.emit(f"select {condition}, {if_true}, {if_false}"))

    def get_field(self, record: View, name: str) -> View:
        fields: Any = record.dtype.fields
        dtype, offset = fields[name]
        return View(self.emit(f"getelementptr i8, ptr {record.pointer}, i64 {offset}"), dtype)

    def get_item(self, array: View, index: Scalar, *, check_bounds: bool = True) -> View:
        if check_bounds:
            self._check_bound("ult", index, array.shape[0])
        for length in array.shape[1:]:
            index = self.apply(ast.Mult, index, length)
        pointer = f"getelementptr [{array.dtype.itemsize} x i8], ptr {array.pointer}, {index}"
        return View(self.emit(pointer), array.dtype, array.shape[1:])

    def get_slice(self, array: View, start: Scalar, stop: Scalar) -> View:
        self._check_bound("ule", stop, array.shape[0])
        self._check_bound("ule", start, stop)
        first = self.get_item(array, start, check_bounds=False)
        return first._replace(shape=(self.apply(ast.Sub, stop, start), *first.shape))

    def _check_bound(self, comparison: str, index: Scalar, limit: Scalar) -> None:
        """The comparison is unsigned, so a negative index fails too."""
        is_valid = Scalar(BOOL, self.emit(f"icmp {comparison} {index}, {limit.operand}"))
        self.branch(is_valid, self.make_labels(1)[0], "out_of_bounds")
