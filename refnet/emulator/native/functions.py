"""`@native`, which translates a Python function's statements to LLVM IR.

It works as Triton's compiler does. It walks the function's syntax tree and evaluates each
expression with Python's own operators. On ordinary Python objects, such as globals and the
variables of an enclosing function, that gives a constant. On a `Value` it writes an instruction.
So:

- An `if` on a constant keeps one arm, and a `for` over a tuple or a list is unrolled.
- A call of an ordinary Python function is expanded in place. It cannot branch on a value.
- A variable has the type of its annotation or of its first value. That of a Python int is i64.
- `a is b` compares two addresses, and `a[1]` is the struct that follows `a`, as in C.

LLVM then keeps the variables in registers, and folds what is left of the constants:

    SCALE = 2
                                     define i32 @scaled(i32 %x) {
    @native                              %result = mul i32 %x, 2
    def scaled(x: i32) -> i32:           ret i32 %result
        return x * SCALE             }
"""

import ast
import inspect
import operator
import textwrap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from refnet.emulator.native.operations import EachLane, first_lane, to_integer
from refnet.emulator.native.types import BOOL, i64, type_of
from refnet.emulator.native.values import (
    Body,
    Reference,
    Value,
    body,
    call,
    convert,
    emit,
    on_stack,
    value_of,
)

# The emulator's source is read as it is imported. If the files change after that, as in an upgrade,
# the code that we compile must still be the code whose hash it is cached under.
SOURCES = {
    str(file): file.read_text(encoding="utf-8")
    for file in sorted(Path(__file__).parents[1].rglob("*.py"))
    if "frontends" not in file.relative_to(Path(__file__).parents[1]).parts  # which have none
}

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: lambda x: ~_truth(x) if _is_native(x) else not x,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: lambda a, b: to_integer(a) == to_integer(convert(b, a.type)),
    ast.IsNot: lambda a, b: to_integer(a) != to_integer(convert(b, a.type)),
}


class Native:
    """A function that other native functions can call, or that loading.py can compile."""

    def __init__(self, function: Any, attributes: str = "") -> None:
        self._function, self._attributes = function, attributes
        self.__module__, self.__qualname__ = function.__module__, function.__qualname__

    def __call__(self, *arguments: Any) -> Any:
        module, name = body.get().module, f'@"{self._function.__name__}.{id(self)}"'
        if name not in module:
            self.define(module, name, linkage="internal")
        parameters, result = self._signature()
        typed = (convert(*pair) for pair in zip(arguments, parameters.values(), strict=True))
        return call(name, result, *typed)

    def _signature(self) -> tuple[dict[str, Any], Any]:
        annotations = dict(self._function.__annotations__)
        return annotations, annotations.pop("return")

    def define(self, module: dict[str, str], name: str, linkage: str = "") -> None:
        """Add this function to a module, along with all that it calls."""
        module[name] = ""  # It may call itself.
        parameters, result = self._signature()
        arguments = {own: value_of(f"%.{own}", type_of(t)) for own, t in parameters.items()}
        token = body.set(written := Body(module))
        try:
            _Translator(self._function, result).translate(arguments)
        finally:
            body.reset(token)
        returned = "void" if result is None else type_of(result).llvm
        header = f"define {linkage} {returned} {name}({', '.join(map(str, arguments.values()))})"
        lines = (f"{header} nounwind {self._attributes} {{", *written.variables, *written.lines)
        module[name] = "\n".join((*lines, "ret void" if result is None else "unreachable", "}"))


def native(function: Callable[..., Any]) -> Any:
    """LLVM is asked to put its body in place of each call."""
    return Native(function, "inlinehint")


def out_of_line(function: Callable[..., Any]) -> Any:
    """As `native`, but never inlined. That keeps rare cases out of the way of common ones."""
    return Native(function, "noinline")


@cache
def _statements(code: CodeType) -> list[ast.stmt]:
    source = SOURCES.get(code.co_filename) or Path(code.co_filename).read_text(encoding="utf-8")
    lines = inspect.getblock(source.splitlines(keepends=True)[code.co_firstlineno - 1 :])
    (definition,) = ast.parse(textwrap.dedent("".join(lines))).body
    assert isinstance(definition, ast.FunctionDef)
    return definition.body


def _is_native(value: Any) -> bool:
    return isinstance(value, Value | Reference)


def _truth(value: Any) -> Any:
    return (to_integer(value) if isinstance(value, Reference) else value).astype(BOOL)


def _labels(count: int) -> list[str]:
    return [body.get().new_name() for _ in range(count)]


def _jump(target: str, then: str | None = None) -> None:
    """End the basic block, and begin the one that is labelled `then`."""
    emit(f"br label %{target}\n{then or body.get().new_name()}:")


def _branch(condition: Any, yes: str, no: str) -> None:
    """End the basic block, and begin the one that is labelled `yes`."""
    truth = _truth(condition) if _is_native(condition) else convert(bool(condition), BOOL)
    emit(f"br {convert(truth, BOOL)}, label %{yes}, label %{no}\n{yes}:")


class _Translator:
    def __init__(self, function: Any, result: Any) -> None:
        self._function, self._result = function, result
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._constants = {name: cell.cell_contents for name, cell in cells}
        self._variables: dict[str, Reference] = {}
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go

    def translate(self, arguments: dict[str, Any]) -> None:
        for name, argument in arguments.items():
            self._set(name, argument)
        self._run(_statements(self._function.__code__))

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._statement(statement)
            except Exception as error:
                source = ast.unparse(statement).partition("\n")[0]
                error.add_note(f"while compiling {self._function.__name__}: {source}")
                raise

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Assign(targets, value):
                result = self._evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                self._assign(target, convert(self._evaluate(value), self._evaluate(annotation)))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._evaluate(ast.BinOp(target, op, value)))
            case ast.If(test, yes, no):
                self._if(self._evaluate(test), lambda: self._run(yes), lambda: self._run(no))
            case ast.While(test, statements, []):
                self._loop(lambda: self._evaluate(test), lambda: self._run(statements))
            case ast.For(target, sequence, statements, []):
                self._for(target, sequence, statements)
            case ast.Continue() | ast.Break():
                _jump(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(value):
                result = value and self._evaluate(value)
                returned = "void" if self._result is None else convert(result, self._result)
                emit(f"ret {returned}\n{body.get().new_name()}:")
            case _:
                raise SyntaxError("native code has no such statement")

    def _if(self, condition: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
        if not _is_native(condition):
            return yes() if condition else no()
        first, second, end = _labels(3)
        _branch(condition, first, second)
        yes()
        _jump(end, then=second)
        no()
        _jump(end, then=end)

    def _loop(self, condition: Callable[[], Any], lap: Callable[[], None]) -> None:
        test, inside, end = _labels(3)
        _jump(test, then=test)
        _branch(condition(), inside, end)
        self._loops.append((test, end))
        lap()
        self._loops.pop()
        _jump(test, then=end)

    def _for(self, target: ast.expr, node: ast.expr, statements: list[ast.stmt]) -> None:
        state = on_stack(i64)

        def lap(item: Any, next_state: Any) -> None:
            state.store(next_state)
            self._assign(target, item)
            self._run(statements)

        if isinstance(node, ast.Call) and ast.unparse(node.func) == "range":
            bounds = [self._evaluate(argument) for argument in node.args]
            start, stop, step = (*[0] * (len(bounds) == 1), *bounds, 1)[:3]
            state.store(start)
            self._loop(lambda: state[0] < stop, lambda: lap(state[0], state[0] + step))
        elif isinstance(sequence := self._evaluate(node), EachLane):
            state.store(sequence.mask)
            self._loop(state.load, lambda: lap(first_lane(state[0]), state[0] & (state[0] - 1)))
        else:
            assert isinstance(target, ast.Name) and target.id not in self._variables
            for self._constants[target.id] in sequence:
                self._run(statements)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self._set(name, value)
            case ast.Attribute(owner, name):
                setattr(self._evaluate(owner), name, value)
            case ast.Subscript(owner, index):
                self._evaluate(owner)[self._evaluate(index)] = value
            case ast.Tuple(targets):
                for pair in zip(targets, value, strict=True):
                    self._assign(*pair)
            case _:
                raise SyntaxError("native code has no such target")

    def _set(self, name: str, value: Any) -> None:
        if name not in self._variables:
            self._variables[name] = on_stack(_type_for(value))
        self._variables[name].store(value)

    def _evaluate(self, node: ast.expr) -> Any:
        evaluate = self._evaluate
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name in self._variables:
                return self._variables[name].load()
            case ast.Name(name):
                scopes = self._constants, self._function.__globals__, self._function.__builtins__
                return next((scope for scope in scopes if name in scope), {})[name]
            case ast.Attribute(owner, name):
                return getattr(evaluate(owner), name)
            case ast.Subscript(owner, index):
                return evaluate(owner)[evaluate(index)]
            case ast.Tuple(items):
                return tuple(map(evaluate, items))
            case ast.Call(function, arguments, keywords):
                named = {str(keyword.arg): evaluate(keyword.value) for keyword in keywords}
                return evaluate(function)(*map(evaluate, arguments), **named)
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](evaluate(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _OPERATORS[type(op)](evaluate(left), evaluate(right))
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.Or), operands)
            case ast.IfExp(test, yes, no):
                return self._choose(evaluate(test), lambda: evaluate(yes), lambda: evaluate(no))
        raise SyntaxError("native code has no such expression")

    def _short_circuit(self, is_or: bool, operands: list[ast.expr]) -> Any:
        """Unlike Python's, this `and` or `or` always gives a bool."""
        first = self._evaluate(operands[0])
        first = _truth(first) if _is_native(first) else bool(first)
        if len(operands) == 1:
            return first
        arms = (lambda: self._short_circuit(is_or, operands[1:])), (lambda: is_or)
        return self._choose(first, *(reversed(arms) if is_or else arms))

    def _choose(self, condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
        """The result has the type of the first alternative."""
        if not _is_native(condition):
            return yes() if condition else no()
        places = []

        def first() -> None:
            places.append(on_stack(_type_for(value := yes())))
            places[0].store(value)

        self._if(condition, first, lambda: places[0].store(no()))
        return places[0].load()


def _type_for(value: Any) -> Any:
    return value.type if _is_native(value) else BOOL if isinstance(value, bool) else i64
