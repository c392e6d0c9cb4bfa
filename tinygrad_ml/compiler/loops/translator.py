"""Translate Python loops over NumPy arrays to LLVM IR.

The supported subset is assignment, `if`, `while`, `for` over a range or an array, `continue`,
arithmetic, comparisons, indexing, slicing, record fields, `len`, `min`, `max`, `int`, `math.log`,
`math.isnan` and calls of other such functions, which are inlined. A variable keeps its type, and
`return` is a function's last statement. Anything else raises at compile time. A negative index
raises at run time, and integers have 64 bits.
"""

import ast
import builtins
import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from tinygrad_ml.compiler.loops.ir_builder import (
    BOOL,
    FLOAT,
    INT,
    IRBuilder,
    Scalar,
    View,
    make_constant,
)

_ZERO, _ONE = make_constant(0), make_constant(1)


def inline_call(builder: IRBuilder, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Emit the body of `function` into `builder`, and return its result."""
    definition = _parse_functions(inspect.getmodule(function))[function.__name__]
    translator = _FunctionTranslator(builder, vars(builtins) | function.__globals__)
    for parameter, argument in zip(definition.args.args, arguments, strict=True):
        translator.bind(parameter.arg, argument)
    match definition.body:
        case [*statements, ast.Return(ast.expr() as result)]:
            for statement in statements:
                translator.execute(statement)
            return translator.evaluate(result)
    translator.execute_block(definition.body)
    return None


@cache
def _parse_functions(module: ModuleType) -> dict[str, ast.FunctionDef]:
    statements = ast.parse(inspect.getsource(module)).body
    return {node.name: node for node in statements if isinstance(node, ast.FunctionDef)}


class _FunctionTranslator:
    """The scope of one inlined call."""

    def __init__(self, builder: IRBuilder, global_names: dict[str, Any]) -> None:
        self.builder = builder
        self.global_names = global_names
        self.variables: dict[str, View] = {}  # the stack slot of each scalar
        self.references: dict[str, Any] = {}  # arrays, records and named tuples
        self.loop_headers: list[str] = []

    def bind(self, name: str, value: Any) -> None:
        if name in self.references or (name in self.variables and not isinstance(value, Scalar)):
            raise TypeError(f"{name} refers to an array or a record, so it cannot be reassigned.")
        if not isinstance(value, Scalar):
            self.references[name] = value
            return
        if name not in self.variables:
            self.variables[name] = self.builder.allocate_variable(value.type)
        self.builder.store(self.variables[name], value)

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value)
            case ast.Tuple(targets):
                for item_target, item in zip(targets, value, strict=True):
                    self.assign(item_target, item)
            case _:
                self.builder.store(self.locate(target), value)

    def execute_block(self, statements: list[ast.stmt], *binding: Any) -> None:
        """Names first assigned in a block are local to it, so none is ever read uninitialised."""
        outer_scope = dict(self.variables), dict(self.references)
        if binding:
            self.assign(*binding)
        for statement in statements:
            self.execute(statement)
        self.variables, self.references = outer_scope

    def execute(self, statement: ast.stmt) -> None:
        builder = self.builder
        match statement:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(ast.Call() as call):
                self.evaluate(call)
            case ast.Assign([target], value):
                self.assign(target, self.evaluate(value))
            case ast.AugAssign(target, operator, value):
                element = self.locate(target)
                result = builder.apply(type(operator), builder.load(element), self.evaluate(value))
                builder.store(element, result)
            case ast.If(condition, body, alternative):
                if_true, if_false, end = builder.make_labels(3)
                builder.branch(self.evaluate(condition), if_true, if_false)
                self.execute_block(body)
                builder.jump(end, if_false)
                self.execute_block(alternative)
                builder.jump(end, end)
            case ast.While(condition, body, []):
                header, first_block, end = builder.make_labels(3)
                builder.jump(header, header)
                builder.branch(self.evaluate(condition), first_block, end)
                self._execute_loop_body(header, end, body)
            case ast.For(target, iterable, body, []):
                self._execute_for(target, iterable, body)
            case ast.Continue():
                builder.jump(self.loop_headers[-1], *builder.make_labels(1))
            case _:
                raise _make_syntax_error(statement)

    def _execute_for(self, target: ast.expr, iterable: ast.expr, body: list[ast.stmt]) -> None:
        builder, array = self.builder, None
        match iterable:
            case ast.Call(ast.Name("range"), [_] | [_, _] as bounds):
                start, stop = [_ZERO, *map(self.evaluate, bounds)][-2:]
            case _:
                array = self.evaluate(iterable)
                start, stop = _ZERO, array.shape[0]
        counter = builder.allocate_variable(INT)
        builder.store(counter, start)
        header, first_block, end = builder.make_labels(3)
        builder.jump(header, header)
        item = index = builder.load(counter)
        builder.branch(builder.apply(ast.Lt, index, stop), first_block, end)
        builder.store(counter, builder.apply(ast.Add, index, _ONE))
        if array is not None:
            item = self._read(builder.get_item(array, index, check_bounds=False))
        self._execute_loop_body(header, end, body, target, item)

    def _execute_loop_body(
        self, header: str, end: str, body: list[ast.stmt], *binding: Any
    ) -> None:
        self.loop_headers.append(header)
        self.execute_block(body, *binding)
        self.builder.jump(self.loop_headers.pop(), end)

    def locate(self, expression: ast.expr) -> Any:
        """Return what a name, an attribute or a subscript refers to, without loading it."""
        match expression:
            case ast.Name(name):
                for scope in (self.variables, self.references, self.global_names):
                    if name in scope:
                        return scope[name]
                raise NameError(f"{name} is not assigned in this block or an enclosing one.")
            case ast.Attribute(owner_expression, name):
                owner = self.evaluate(owner_expression)
                is_record = isinstance(owner, View) and not owner.shape
                return self.builder.get_field(owner, name) if is_record else getattr(owner, name)
            case ast.Subscript(array_expression, ast.Slice(start, ast.expr() as stop, None)):
                array = self.evaluate(array_expression)
                first = self.evaluate(start) if start else _ZERO
                return self.builder.get_slice(array, first, self.evaluate(stop))
            case ast.Subscript(array_expression, index):
                return self.builder.get_item(self.evaluate(array_expression), self.evaluate(index))
        raise _make_syntax_error(expression)

    def evaluate(self, expression: ast.expr) -> Any:
        builder = self.builder
        match expression:
            case ast.Constant(value):
                return make_constant(value)
            case ast.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return builder.apply(type(operator), self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(ast.USub(), operand):
                return builder.apply(ast.Mult, make_constant(-1), self.evaluate(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return Scalar(BOOL, builder.emit(f"xor i1 true, {self.evaluate(operand).operand}"))
            case ast.BoolOp(boolean_operator, [first, *others]):
                rest = ast.BoolOp(boolean_operator, others) if others[1:] else others[0]
                if isinstance(boolean_operator, ast.And):
                    return self.evaluate(ast.IfExp(first, rest, ast.Constant(False)))
                return self.evaluate(ast.IfExp(first, ast.Constant(True), rest))
            case ast.IfExp(condition, true_expression, false_expression):
                if_true, if_false, end = builder.make_labels(3)
                builder.branch(self.evaluate(condition), if_true, if_false)
                true_value = self.evaluate(true_expression)
                result = builder.allocate_variable(true_value.type)
                builder.store(result, true_value)
                builder.jump(end, if_false)
                builder.store(result, self.evaluate(false_expression))
                builder.jump(end, end)
                return builder.load(result)
            case ast.Call(function, arguments, []):
                return self._call(self.evaluate(function), list(map(self.evaluate, arguments)))
        return self._read(self.locate(expression))

    def _call(self, function: Any, arguments: list[Any]) -> Any:
        builder = self.builder
        match arguments:
            case _ if isinstance(function, FunctionType):
                return inline_call(builder, function, arguments)
            case [View(shape=[length, *_])] if function is len:
                return length
            case [Scalar(type="i1") as value] if function is int:
                return Scalar(INT, builder.emit(f"zext {value} to i64"))
            case [Scalar() as value] if function is int:
                return Scalar(
                    INT, builder.emit(f"freeze i64 {builder.emit(f'fptosi {value} to i64')}")
                )
            case [Scalar() as value] if function is math.log:
                value = builder.convert_to_float(value)
                return Scalar(FLOAT, builder.emit(f"call double @llvm.log.f64({value})"))
            case [Scalar() as value] if function is math.isnan:
                return builder.apply(ast.NotEq, value, value)
            case [Scalar() as first, Scalar() as second] if function in (min, max):
                is_second = builder.apply(ast.Lt if function is min else ast.Gt, second, first)
                return builder.select(is_second, second, first)
        raise TypeError(f"Native code cannot call {function!r} with these arguments.")

    def _read(self, value: Any) -> Any:
        """Load a numeric element. Arrays, records, modules and functions stay references."""
        if isinstance(value, View) and not value.shape and not value.dtype.names:
            return self.builder.load(value)
        if isinstance(value, np.ndarray):
            return self.builder.embed_array(value)
        return make_constant(value) if isinstance(value, int | float) else value


def _make_syntax_error(node: ast.AST) -> SyntaxError:
    return SyntaxError(f"Native code does not support `{ast.unparse(node)}`.")
