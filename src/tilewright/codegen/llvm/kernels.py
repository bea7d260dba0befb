"""A function of a kernel as LLVM text, with the signature of `tw_kernel` in the runtime's header."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilewright.codegen.llvm.code import Code, Value, integer
from tilewright.codegen.llvm.interleaving import MAX_JOINED, as_words
from tilewright.codegen.llvm.machine import LlvmModule, module_text
from tilewright.codegen.llvm.memory import STACK_SLACK, ZEROS, MemoryWriter
from tilewright.codegen.llvm.tiles import TileWriter
from tilewright.codegen.llvm.transposes import preload_squares, vector_step
from tilewright.codegen.loops.function import Function
from tilewright.codegen.loops.matrix_tiles import written_by
from tilewright.ir import loops
from tilewright.ir.expr import ONE, TRUE, Expr, index
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Allocate, Block, Buffer, For, If, Instruction, Prefetch, Statement, Store, While
from tilewright.target import Target

# The arguments of llvm.prefetch that ask to read, into L2, data rather than instructions.
_READ_INTO_L2 = (integer(0, "i32"), integer(2, "i32"), integer(1, "i32"))


def kernel_module(names: Mapping[Function, str], target: Target, message_number: Callable[[str], int]) -> LlvmModule:
    """Writes the functions of one kernel. `message_number` gives what a failure with some message reports."""
    declarations = dict.fromkeys([f"{ZEROS.name} = internal constant [128 x i8] zeroinitializer, align 64"])
    bodies = [_function_text(name, function, target, declarations, message_number) for function, name in names.items()]
    features = dict.fromkeys(feature for function in names for feature in function.features)
    return LlvmModule(module_text(bodies, declarations, target), tuple(features))


def _function_text(
    name: str, function: Function, target: Target, declarations: dict[str, None], message_number: Callable[[str], int]
) -> str:
    code = Code(declarations)
    writer = _KernelWriter(code, target, message_number)
    for n, parameter in enumerate([*function.buffers, *function.symbols]):
        element = "ptr" if isinstance(parameter, Buffer) else "i64"
        slot = code.here(f"getelementptr i64, ptr %arguments, i64 {n}", "ptr")
        argument = code.here(f"load {element}, {slot}", element)
        if isinstance(parameter, Buffer):
            writer.bases[parameter] = argument
        else:
            code.remember(parameter, argument)
    for buffer, start in function.scratch.starts.items():
        writer.bases[buffer] = code.here(f"getelementptr i8, ptr %scratch, {writer.value(start)}", "ptr")
    if any(isinstance(statement, Instruction) for statement in loops.statements(function.body)):
        writer.tiles = TileWriter(writer)
    begin, end = Value("%begin", "i64"), Value("%end", "i64")
    with code.counting(begin, end, is_certain=True, written=_written(function.body)) as task:
        for variable in reversed(function.grid):  # the task's number is an offset in the grid, in row-major order
            extent = writer.value(index(variable.extent))
            if variable is function.grid[0]:
                code.remember(variable, task)
            else:
                code.remember(variable, writer.floor_division("mod", task, extent, is_nonnegative=True))
                task = writer.floor_division("floordiv", task, extent, is_nonnegative=True)
        writer.block(function.body)
    if writer.tiles:
        writer.tiles.release()
    return code.text(f"define hidden void @{name}(ptr %arguments, i64 %begin, i64 %end, ptr %scratch, ptr %run) #0")


def _written(block: Block) -> dict[Buffer, None]:
    buffers: list[Buffer] = []
    for statement in loops.statements(block):
        if isinstance(statement, Store):
            buffers.append(statement.buffer)
        elif isinstance(statement, Instruction):
            buffers += written_by(statement)
    return dict.fromkeys(buffers)


def _lanes(statement: Statement) -> tuple[Expr, Expr] | None:
    step = vector_step(statement)
    return step and (step.loop.variable, step.loop.extent)


class _KernelWriter(MemoryWriter):
    tiles: TileWriter | None = None

    def block(self, block: Block) -> None:
        for lanes, group in itertools.groupby(block, _lanes):
            if lanes is None:
                self._statements(group)
                continue
            steps = [step for step in map(vector_step, group) if step]
            if lanes[1].sources:  # what a ragged extent reads is read once, and under no mask
                self.value(lanes[1])
            self.lane, self.active_lanes = lanes
            preload_squares(self, steps, self._target.isa.has_mask_registers)
            for condition, alike in itertools.groupby(steps, lambda step: step.condition):
                self._vectors_if(condition, [step.loop for step in alike])
            self.lane, self.active_lanes = None, ONE

    def _vectors_if(self, condition: Expr, vectors: Sequence[For]) -> None:
        if condition is TRUE:
            self._vectors(vectors)
            return
        holds = self.value(condition)
        with self.code.nested() as lines:
            self._vectors(vectors)
        self.code.if_else(holds, lines, [])

    def _vectors(self, vectors: Sequence[For]) -> None:
        position = 0
        while position < len(vectors):
            if joined := as_words(vectors[position : position + MAX_JOINED]):
                self.store_words(joined.target, joined.words)
            else:
                self._statements(vectors[position].body)
            position += joined.loops if joined else 1

    def _statements(self, statements: Iterable[Statement]) -> None:
        code = self.code
        for statement in statements:
            match statement:
                case Store():
                    self.store(statement)
                case For():
                    end = self.value(statement.extent)
                    written = _written(statement.body)
                    self.forget(written)
                    with code.counting(integer(0), end, is_certain=statement.extent.lo > 0, written=written) as i:
                        code.remember(statement.variable, i)
                        self.block(statement.body)
                case While():
                    self.forget(_written(statement.body))
                    with code.nested() as test:
                        condition = self.value(statement.condition)
                    code.while_loop(test, condition, self._lines_of(statement.body))
                case If():
                    code.if_else(
                        self.value(statement.condition),
                        self._lines_of(statement.body),
                        self._lines_of(statement.otherwise),
                    )
                case Allocate(buffer):
                    if buffer.scope == "stack":
                        self.bases[buffer] = code.allocate((typical(buffer.size) + STACK_SLACK) * buffer.dtype.bytes)
                    self.block(statement.body)
                    self.forget([buffer])
                case Prefetch():
                    address = self.address(statement.buffer, statement.offset)
                    code.line(code.call("llvm.prefetch.p0", "void", address, *_READ_INTO_L2))
                case Instruction():
                    assert self.tiles is not None
                    self.tiles.write(statement)

    def _lines_of(self, block: Block) -> list[str]:
        with self.code.nested() as lines:
            self.block(block)
        return lines
