"""Emits LLVM IR as text, which is many times faster than building it from llvmlite objects."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class Type(NamedTuple):
    """An LLVM type: a vector of `lane_count` elements, or a scalar if `lane_count` is 1."""

    element: str
    lane_count: int = 1

    def __str__(self) -> str:
        return self.element if self.lane_count == 1 else f"<{self.lane_count} x {self.element}>"

    def with_element(self, element: str) -> Type:
        return Type(element, self.lane_count)

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def mangled_name(self) -> str:
        """The suffix for this type in the name of an overloaded intrinsic."""
        name = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return name if self.lane_count == 1 else f"v{self.lane_count}{name}"


I1, I32, I64, PTR, VOID = Type("i1"), Type("i32"), Type("i64"), Type("ptr"), Type("void")


class Reg(NamedTuple):
    """An SSA value: a virtual register or a constant."""

    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


type Operand = Reg | float  # a Python number takes the type of the other operand


def get_element_type(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _format_literal(element: str, value: float) -> str:
    if element not in ("float", "double"):
        return str(int(value))
    if element == "float":
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    return "0x" + struct.pack(">d", value).hex()


def make_constant(type: Type, value: Operand | Sequence[float]) -> Reg:
    """Return a splat of a scalar, or a vector of a sequence. A `Reg` is returned unchanged."""
    if isinstance(value, Reg):
        return value
    values: Any = value if isinstance(value, Sequence) else [value]
    if values[1:]:
        elements = ", ".join(f"{type.element} {_format_literal(type.element, x)}" for x in values)
        return Reg(type, f"<{elements}>")
    text = _format_literal(type.element, values[0])
    return Reg(type, text if type.lane_count == 1 else f"splat ({type.element} {text})")


class Builder:
    """Accumulates the body of one function. Most methods are named after their instruction.

    By LLVM's convention, the code generator calls its builder `b`.
    """

    def __init__(self, function_name: str = "f", cache_line_bytes: int = 64) -> None:
        self.function_name = function_name
        self.cache_line_bytes = cache_line_bytes  # the stride of prefetches
        self.outlined_functions: list[str] = []
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.declarations: set[str] = set()
        self.block = "entry"
        self._name_count = 0

    def make_name(self) -> str:
        self._name_count += 1
        return f"v{self._name_count}"

    def append(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, type: Type, instruction: str) -> Reg:
        result = Reg(type, f"%{self.make_name()}")
        self.lines.append(f"{result.name} = {instruction}")
        return result

    def op(self, opcode: str, a: Operand, b: Operand) -> Reg:
        """Emit a binary instruction, such as 'fmul' or 'shl'."""
        a, b = _coerce_operands(a, b)
        return self.emit(a.type, f"{opcode} {a}, {b.name}")

    def compare(self, predicate: str, a: Operand, b: Operand) -> Reg:
        a, b = _coerce_operands(a, b)
        opcode = "fcmp" if a.type.is_float else "icmp"
        return self.emit(a.type.with_element("i1"), f"{opcode} {predicate} {a}, {b.name}")

    def select(self, mask: Reg, a: Operand, b: Operand) -> Reg:
        a, b = _coerce_operands(a, b)
        return self.emit(a.type, f"select {mask}, {a}, {b}")

    def convert(self, opcode: str, a: Reg, element: str) -> Reg:
        """Emit a conversion of each lane, such as 'bitcast' or 'sitofp'."""
        type = a.type.with_element(element)
        return self.emit(type, f"{opcode} {a} to {type}")

    def call(self, type: Type, function: str, *args: Reg) -> Reg:
        """Call an intrinsic or a function of the C library."""
        types = ", ".join(str(arg.type) for arg in args)
        self.declarations.add(f"declare {type} @{function}({types})")
        instruction = f"call {type} @{function}({', '.join(map(str, args))})"
        if type == VOID:
            self.append(instruction)
            return Reg(VOID, "")
        return self.emit(type, instruction)

    def intrinsic(self, name: str, first: Reg, *rest: Operand) -> Reg:
        """Call an intrinsic whose operands and result share a type, such as 'fmuladd' or 'sqrt'."""
        others = [make_constant(first.type, operand) for operand in rest]
        return self.call(first.type, f"llvm.{name}.{first.type.mangled_name}", first, *others)

    def extract_lane(self, vector: Reg, index: int) -> Reg:
        if vector.type.lane_count == 1:
            return vector
        return self.emit(Type(vector.type.element), f"extractelement {vector}, i32 {index}")

    def shuffle(self, a: Reg, b: Reg, indices: Sequence[int]) -> Reg:
        if len(indices) == 1:
            return self.extract_lane(a, indices[0])
        mask = make_constant(Type("i32", len(indices)), indices)
        return self.emit(Type(a.type.element, len(indices)), f"shufflevector {a}, {b}, {mask}")

    def splat(self, scalar: Reg, lane_count: int) -> Reg:
        if lane_count == 1:
            return scalar
        type = Type(scalar.type.element, lane_count)
        first = self.emit(type, f"insertelement {type} poison, {scalar}, i32 0")
        zeros = f"<{lane_count} x i32> zeroinitializer"
        return self.emit(type, f"shufflevector {first}, {type} poison, {zeros}")

    def gep(self, pointer: Reg, count: Operand, element: str = "i8") -> Reg:
        """Return `pointer` advanced by `count` elements (getelementptr)."""
        if not isinstance(count, Reg) and count == 0:
            return pointer
        index = make_constant(I64, count)
        type = index.type.with_element("ptr")
        return self.emit(type, f"getelementptr {element}, {pointer}, {index}")

    def load(self, type: Type, pointer: Reg) -> Reg:
        return self.emit(type, f"load {type}, {pointer}, align 1")

    def store(self, value: Reg, pointer: Reg) -> None:
        self.append(f"store {value}, {pointer}, align 1")

    def alloca(self, size: int) -> Reg:
        """Reserve `size` bytes of stack until the function returns."""
        pointer = Reg(PTR, f"%{self.make_name()}")
        self.allocations.append(f"{pointer.name} = alloca [{size} x i8], align 64")
        return pointer

    def start_block(self, label: str) -> None:
        self.block = label
        self.append(f"{label}:")

    @contextmanager
    def if_then(self, condition: Reg) -> Iterator[None]:
        body, exit_block = self.make_name(), self.make_name()
        self.append(f"br {condition}, label %{body}, label %{exit_block}")
        self.start_block(body)
        yield
        self.append(f"br label %{exit_block}")
        self.start_block(exit_block)

    def if_then_else(self, condition: Reg) -> Iterator[bool]:
        """Yield True in the block that runs if `condition` holds, then False in the other."""
        then_block, else_block, exit_block = (self.make_name() for _ in range(3))
        self.append(f"br {condition}, label %{then_block}, label %{else_block}")
        for label in (then_block, else_block):
            self.start_block(label)
            yield label == then_block
            self.append(f"br label %{exit_block}")
        self.start_block(exit_block)

    def ret(self, result: Reg | None = None) -> None:
        """Emit a return, and start an unreachable block for any instructions that follow."""
        self.append(f"ret {result or 'void'}")
        self.start_block(self.make_name())

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: Operand = 1, carried: list[Reg] | None = None
    ) -> Iterator[Operand]:
        """Emit a do-while loop. The body replaces each entry of `carried` with its next value.

        The body may also define the register `step`.
        """
        if not (
            isinstance(start, Reg)
            or isinstance(stop, Reg)
            or isinstance(step, Reg)
            or stop - start > step
        ):
            yield start
            return
        carried = [] if carried is None else carried
        preheader, body, exit_block = self.block, self.make_name(), self.make_name()
        self.append(f"br label %{body}")
        self.start_block(body)
        initial = [make_constant(I64, start), *carried]
        first_phi = len(self.lines)
        index, *carried[:] = phis = [self.emit(value.type, "phi") for value in initial]
        yield index
        next_index = self.op("add nsw", index, step)
        for i, (first, updated) in enumerate(zip(initial, [next_index, *carried], strict=True)):
            incoming = f"[{first.name}, %{preheader}], [{updated.name}, %{self.block}]"
            self.lines[first_phi + i] = f"{phis[i].name} = phi {first.type} {incoming}"
        has_next = self.compare("slt", next_index, stop)
        self.append(f"br {has_next}, label %{body}, label %{exit_block}")
        self.start_block(exit_block)

    @contextmanager
    def outline_function(self, *live_ins: Operand) -> Iterator[None]:
        """Emit the body as a separate function of `live_ins`, with its own register allocation."""
        caller_state = self.lines, self.allocations, self.block
        self.lines, self.allocations, self.block = [], [], "entry"
        yield
        self.append("ret void")
        parameters = ", ".join(dict.fromkeys(str(x) for x in live_ins if isinstance(x, Reg)))
        signature = f"void @{self.function_name}.{self.make_name()}({parameters})"
        self.outlined_functions.append(format_definition(f"internal {signature}", self.get_body()))
        self.lines, self.allocations, self.block = caller_state
        self.append(f"call {signature}")

    def get_body(self) -> str:
        return "\n".join(["entry:", *self.allocations, *self.lines])


def format_definition(signature: str, body: str) -> str:
    return f'define {signature} nounwind noinline "min-legal-vector-width"="512" {{\n{body}\n}}'


def _coerce_operands(a: Operand, b: Operand) -> tuple[Reg, Reg]:
    type = a.type if isinstance(a, Reg) else b.type if isinstance(b, Reg) else I64
    return make_constant(type, a), make_constant(type, b)
