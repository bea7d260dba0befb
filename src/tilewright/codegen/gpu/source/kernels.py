"""Prints one launch as CUDA or OpenCL source, with the parameters that `DeviceKernel` describes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

from tilewright.codegen.gpu import instructions
from tilewright.codegen.gpu.source.dialects import DIALECTS
from tilewright.codegen.gpu.source.expressions import ExpressionPrinter, Identifiers, type_of, unbracketed, value_type
from tilewright.codegen.loops.function import GpuFunction
from tilewright.ir import loops
from tilewright.ir.expr import Expr, variable
from tilewright.ir.indexing import offset_of, typical, unflatten
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Statement, Store, While
from tilewright.runtime.executable import DeviceKernel
from tilewright.target import Gpu


def device_kernel(function: GpuFunction, name: str, gpu: Gpu, message_number: Callable[[str], int]) -> DeviceKernel:
    """Prints a function. `message_number` gives the number by which it reports each run-time error."""
    return _SourceWriter(function, gpu, message_number).kernel(name)


class _SourceWriter:
    def __init__(self, function: GpuFunction, gpu: Gpu, message_number: Callable[[str], int]) -> None:
        self._function = function
        self._dialect = DIALECTS[gpu.api]
        self._message_number = message_number
        self._lines: list[str] = []
        self._indent = 0
        self._names = Identifiers()
        self._temporary_numbers = itertools.count()
        self._thread = variable("this thread", function.threads)
        # Inside a nest of thread loops, the value of each one's variable as a digit of the thread's number.
        self._thread_digits: dict[Expr, Expr] = {}

    def kernel(self, name: str) -> DeviceKernel:
        function = self._function
        may_fail = instructions.may_fail(function.body)
        parameters = self._buffer_parameters() + [f"i64 {self._names[symbol]}" for symbol in function.symbols]
        if may_fail:
            parameters += ["GLOBAL int *failure", "int site"]
        signature = self._dialect.signature.format(threads=function.threads, name=name)
        has_dynamic_shared = function.shared_bytes > self._dialect.max_static_bytes
        with self._braces(f"{signature}({', '.join(parameters)})"):
            if self._dialect.pointer_setup:
                for buffer in function.buffers:
                    self._line(self._for_buffer(self._dialect.pointer_setup, buffer))
            if has_dynamic_shared:
                self._line("extern __shared__ ALIGNED u8 shared[];")
            elif function.shared_bytes:
                self._line(f"STATIC_SHARED ALIGNED u8 shared[{function.shared_bytes}];")
            self._declare_position()
            self._block(function.body)
        return DeviceKernel(
            name=name,
            source="\n".join(self._lines) + "\n",
            threads=function.threads,
            shared_bytes=function.shared_bytes,
            dynamic_bytes=function.shared_bytes if has_dynamic_shared else 0,
            pointers=len(function.buffers),
            sizes=len(function.symbols),
            may_fail=may_fail,
        )

    def _buffer_parameters(self) -> list[str]:
        outputs = set(instructions.written(self._function.body))
        parameters = []
        for buffer in self._function.buffers:
            if buffer in outputs:
                template = self._dialect.output_parameter
            elif buffer.scope == "constant":
                template = self._dialect.weight_parameter
            else:
                template = self._dialect.input_parameter
            parameters.append(self._for_buffer(template, buffer))
        return parameters

    def _for_buffer(self, template: str, buffer: Buffer) -> str:
        return template.format(type=type_of(buffer.dtype), name=self._names[buffer])

    def _declare_position(self) -> None:
        """Declares the thread's number, and the grid's variables as the digits of the block's number."""
        grid = self._function.grid
        block = variable("this block", self._function.tasks)
        self._line(f"const i32 {self._names[self._thread]} = THREAD;")
        if grid:
            self._line(f"const {value_type(block)} {self._names[block]} = BLOCK;")
        for i, digit in zip(grid, unflatten(block, [i.extent for i in grid]), strict=True):
            self._declare(i, digit)

    def _block(self, block: Block) -> None:
        for statement in block:
            self._statement(statement, is_alone=len(block) == 1)

    def _statement(self, statement: Statement, *, is_alone: bool) -> None:
        """Prints a statement. One that is alone in its block needs no scope of its own for what it declares."""
        match statement:
            case Store(target, value, reducer):
                value = reducer.combine(target, value) if reducer else value
                printer = self._printer(offset_of(target), value)
                self._line(f"{printer.element(target)} = {unbracketed(printer.text(value))};")
            case For(kind="thread"):
                with self._braces(skip=is_alone and bool(self._thread_digits)):
                    self._thread_loop(statement)
            case For():
                self._loop(statement)
            case While():
                with self._braces("while (true)"):  # the test may need temporaries
                    self._line(f"if ({self._text(~statement.condition)}) break;")
                    self._block(statement.body)
            case If():
                with self._braces(f"if ({self._text(statement.condition)})"):
                    self._block(statement.body)
                if statement.otherwise:
                    with self._braces("else"):
                        self._block(statement.otherwise)
            case Allocate():
                with self._braces(skip=is_alone):
                    self._line(self._allocation(statement.buffer))
                    self._block(statement.body)
            case Instruction():
                self._line(self._instruction(statement))

    def _loop(self, loop: For) -> None:
        i = loop.variable
        name = self._names[i]
        end = self._printer(loop.extent).text(loop.extent)
        # An unrolled loop runs to a fixed end, so that the arrays that it indexes can be registers.
        may_end_early = loop.kind == "unrolled" and not loop.extent.is_const
        fixed_end = i.hi + 1 if may_end_early else end
        if loop.kind == "unrolled":
            self._line("#pragma unroll")
        with self._braces(f"for ({value_type(i)} {name} = 0; {name} < {fixed_end}; {name}++)"):
            if not may_end_early:
                self._block(loop.body)
            elif instructions.BARRIER in loops.statements(loop.body):
                # PoCL can hang on a barrier in a step that is skipped, but not on one in a loop that is left early.
                self._line(f"if ({name} >= {end}) break;")
                self._block(loop.body)
            else:
                with self._braces(f"if ({name} < {end})"):
                    self._block(loop.body)

    def _thread_loop(self, loop: For) -> None:
        """Prints a thread loop as its body, under the condition that this thread has a step of it."""
        i = loop.variable
        has_step = i < loop.extent
        is_outermost = not self._thread_digits
        if is_outermost:
            variables = instructions.thread_variables((loop,))
            sizes = [typical(j.extent) for j in variables]
            self._thread_digits = dict(zip(variables, unflatten(self._thread, sizes), strict=True))
            has_step &= self._thread < math.prod(sizes)
        self._declare(i, self._thread_digits[i])
        with self._braces(f"if ({self._text(has_step)})", skip=has_step.is_const and bool(has_step)):
            self._block(loop.body)
        if is_outermost:
            self._thread_digits = {}

    def _allocation(self, buffer: Buffer) -> str:
        c_type, name = type_of(buffer.dtype), self._names[buffer]
        if buffer.scope == "shared":
            return f"SHARED {c_type} *{name} = (SHARED {c_type} *)(shared + {self._function.shared[buffer]});"
        return f"ALIGNED {c_type} {name}[{typical(buffer.size)}];"

    def _instruction(self, instruction: Instruction) -> str:
        name, args = instruction.name, instruction.args
        if instruction == instructions.BARRIER:
            return self._dialect.barrier
        if name == instructions.AWAIT_COPIES:
            return f"{name}<{args[0]}>();"
        if name == instructions.COPY:
            return self._copy(*args)
        if name == instructions.BACKGROUND_COPY:  # only CUDA has it, and its prelude calls it `background_copy`
            return "background_" + self._copy(*args)
        printer = self._printer(*args)
        return f"{name}({', '.join(unbracketed(printer.text(arg)) for arg in args)});"

    def _copy(self, target: Expr, source: Expr, condition: Expr, count: Expr) -> str:
        printer = self._printer(offset_of(target), offset_of(source), condition)
        return self._dialect.copy.format(
            target=printer.element(target),
            source=printer.element(source),
            condition=printer.text(condition),
            count=count,
            type=type_of(target.dtype),
        )

    def _printer(self, *roots: Expr) -> ExpressionPrinter:
        return ExpressionPrinter(roots, self._names, self._temporary, self._failure_call)

    def _text(self, e: Expr) -> str:
        return unbracketed(self._printer(e).text(e))

    def _failure_call(self, message: str) -> str:
        return f"fail(failure, site, {self._message_number(message)})"

    def _temporary(self, c_type: str, text: str) -> str:
        name = f"v{next(self._temporary_numbers)}"
        self._line(f"const {c_type} {name} = {text};")
        return name

    def _declare(self, i: Expr, value: Expr) -> None:
        self._line(f"const {value_type(i)} {self._names[i]} = {self._text(value)};")

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    @contextlib.contextmanager
    def _braces(self, head: str = "", *, skip: bool = False) -> Iterator[None]:
        if skip:
            yield
            return
        self._line(f"{head} {{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self._line("}")
