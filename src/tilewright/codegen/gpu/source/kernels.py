"""A function of a kernel as source text, with the parameters that `DeviceKernel` describes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator

from tilewright.codegen.gpu import instructions
from tilewright.codegen.gpu.source.dialects import DIALECTS
from tilewright.codegen.gpu.source.expressions import ExpressionPrinter, Identifiers, bare, type_of, value_type
from tilewright.codegen.loops.function import GpuFunction
from tilewright.ir import loops
from tilewright.ir.expr import FAILURE, Expr, index, variable
from tilewright.ir.indexing import offset_of, typical, unflatten
from tilewright.ir.loops import Allocate, Block, For, If, Instruction, Statement, Store
from tilewright.runtime.executable import DeviceKernel
from tilewright.target import Gpu


def device_kernel(function: GpuFunction, name: str, gpu: Gpu, message_number: Callable[[str], int]) -> DeviceKernel:
    return _SourceWriter(function, gpu, message_number).kernel(name)


class _SourceWriter:
    def __init__(self, function: GpuFunction, gpu: Gpu, message_number: Callable[[str], int]) -> None:
        self._function, self._dialect, self._message_number = function, DIALECTS[gpu.api], message_number
        self._lines: list[str] = []
        self._depth = 0
        self._names = Identifiers()
        self._numbers = itertools.count()
        self._digits: dict[Expr, Expr] = {}  # the thread loops' variables, from the thread's number
        self._thread = variable("this thread", function.threads)

    def kernel(self, name: str) -> DeviceKernel:
        function, dialect = self._function, self._dialect
        outputs = set(instructions.written(function.body))
        may_fail = any(FAILURE in index(e).sources for e in loops.expressions(function.body))
        pointers = [{"type": type_of(buffer.dtype), "name": self._names[buffer]} for buffer in function.buffers]
        forms = (
            dialect.output if buffer in outputs else dialect.weight if buffer.scope == "constant" else dialect.input
            for buffer in function.buffers
        )
        parameters = [form.format(**pointer) for form, pointer in zip(forms, pointers, strict=True)]
        parameters += [f"i64 {self._names[symbol]}" for symbol in function.symbols]
        parameters += ["GLOBAL int *failure", "int site"] * may_fail
        is_dynamic = function.shared_bytes > dialect.max_static_bytes
        with self._braces(f"{dialect.head.format(threads=function.threads, name=name)}({', '.join(parameters)})"):
            for pointer in pointers if dialect.pointer else ():
                self._line(dialect.pointer.format(**pointer))
            if is_dynamic:
                self._line("extern __shared__ ALIGNED u8 shared[];")
            elif function.shared_bytes:
                self._line(f"STATIC_SHARED ALIGNED u8 shared[{function.shared_bytes}];")
            self._number_blocks()
            self._block(function.body)
        return DeviceKernel(
            name,
            "\n".join(self._lines) + "\n",
            function.threads,
            function.shared_bytes,
            function.shared_bytes * is_dynamic,
            len(function.buffers),
            len(function.symbols),
            may_fail,
        )

    def _number_blocks(self) -> None:
        grid = self._function.grid
        block = variable("this block", self._function.tasks)
        self._line(f"const i32 {self._names[self._thread]} = THREAD;")
        if grid:
            self._line(f"const {value_type(block)} {self._names[block]} = BLOCK;")
        for i, digit in zip(grid, unflatten(block, [i.extent for i in grid]), strict=True):
            self._bind(i, digit)

    def _block(self, block: Block) -> None:
        for statement in block:
            self._statement(statement, is_alone=len(block) == 1)

    def _statement(self, statement: Statement, is_alone: bool) -> None:
        match statement:
            case Store(target, value, reducer):
                value = reducer.combine(target, value) if reducer else value
                texts = self._expressions(offset_of(target), value)
                self._line(f"{texts.element(target)} = {bare(texts.text(value))};")
            case For(kind="thread"):
                with self._braces(skip=is_alone and bool(self._digits)):
                    self._thread_loop(statement)
            case For(i, extent):
                name, end = self._names[i], self._expressions(extent).text(extent)
                is_cut = statement.kind == "unrolled" and not extent.is_const
                # PoCL can hang on a barrier in a step that is skipped, but not on one in a loop that is left early.
                is_left = is_cut and instructions.BARRIER in loops.statements(statement.body)
                if statement.kind == "unrolled":  # to a fixed end, so that what it indexes can be registers
                    self._line("#pragma unroll")
                with (
                    self._braces(f"for ({value_type(i)} {name} = 0; {name} < {i.hi + 1 if is_cut else end}; {name}++)"),
                    self._braces(f"if ({name} < {end})", skip=not is_cut or is_left),
                ):
                    if is_left:
                        self._line(f"if ({name} >= {end}) break;")
                    self._block(statement.body)
            case If():
                with self._braces(f"if ({self._bare(statement.condition)})"):
                    self._block(statement.body)
                with self._braces("else", skip=not statement.otherwise):
                    self._block(statement.otherwise)
            case Allocate(buffer):
                kind, name = type_of(buffer.dtype), self._names[buffer]
                with self._braces(skip=is_alone):
                    if buffer.scope == "shared":
                        self._line(
                            f"SHARED {kind} *{name} = (SHARED {kind} *)(shared + {self._function.shared[buffer]});"
                        )
                    else:
                        self._line(f"ALIGNED {kind} {name}[{typical(buffer.size)}];")
                    self._block(statement.body)
            case Instruction():
                self._line(self._instruction(statement))

    def _thread_loop(self, loop: For) -> None:
        is_outermost, i = not self._digits, loop.variable
        inside = i < loop.extent
        if is_outermost:
            variables = instructions.thread_variables((loop,))
            sizes = [typical(v.extent) for v in variables]
            self._digits = dict(zip(variables, unflatten(self._thread, sizes), strict=True))
            inside &= self._thread < math.prod(sizes)
        self._bind(i, self._digits[i])
        with self._braces(f"if ({self._bare(inside)})", skip=inside.is_const and bool(inside)):
            self._block(loop.body)
        self._digits = {} if is_outermost else self._digits

    def _instruction(self, instruction: Instruction) -> str:
        name, args = instruction.name, instruction.args
        if instruction == instructions.BARRIER:
            return self._dialect.barrier
        if name == instructions.AWAIT_COPIES:
            return f"{name}<{args[0]}>();"
        if name in (instructions.COPY, instructions.BACKGROUND_COPY):
            texts = self._expressions(offset_of(args[0]), offset_of(args[1]), args[2])
            target, source, condition = texts.element(args[0]), texts.element(args[1]), texts.text(args[2])
            kind = type_of(args[0].dtype)
            call = self._dialect.copy.format(
                target=target, source=source, condition=condition, count=args[3], type=kind
            )
            return name.removesuffix(instructions.COPY) + call
        texts = self._expressions(*args)
        return f"{name}({', '.join(bare(texts.text(arg)) for arg in args)});"

    def _expressions(self, *roots: Expr) -> ExpressionPrinter:
        return ExpressionPrinter(
            roots, self._names, self._define, lambda message: f"fail(failure, site, {self._message_number(message)})"
        )

    def _bare(self, e: Expr) -> str:
        return bare(self._expressions(e).text(e))

    def _define(self, kind: str, text: str) -> str:
        self._line(f"const {kind} {(name := f'v{next(self._numbers)}')} = {text};")
        return name

    def _bind(self, i: Expr, value: Expr) -> None:
        self._line(f"const {value_type(i)} {self._names[i]} = {self._bare(value)};")

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextlib.contextmanager
    def _braces(self, head: str = "", skip: bool = False) -> Iterator[None]:
        if skip:
            yield
            return
        self._line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")
