"""What the graph holds once its computes are grouped: kernels, and views of memory that cost nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tilewright.ir import loops, scalar
from tilewright.ir.definitions import Compute, Routine, Scan, Scatter
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import Expr, Shape, Size, as_size, symbol, variable
from tilewright.ir.graph import Definition, Type
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import scatter_stages
from tilewright.ir.rewrite import Rewriter, rebuild

MAX_BLOCK_LENGTH = 256  # a size that is capped this low keeps its cap in a kernel, as it bounds tiles and their memory


@dataclass(frozen=True)
class Alias(Definition):
    """The memory of its input, under another shape."""

    type: Type

    @property
    def types(self) -> tuple[Type, ...]:
        return (self.type,)


@dataclass(frozen=True)
class Kernel(Definition):
    """Computes that are scheduled together. Each stage fills a buffer, and reads operands and earlier stages."""

    operands: tuple[Buffer, ...]
    stages: tuple[tuple[Buffer, Compute], ...]
    results: tuple[Buffer, ...]

    @functools.cached_property
    def types(self) -> tuple[Type, ...]:
        return tuple(Type(result.shape, result.dtype) for result in self.results)

    @property
    def uses(self) -> Iterable[Size]:
        return [size for buffer, compute in self.stages for size in (*buffer.shape, *compute.uses)]


def pruned(kernel: Kernel) -> Kernel:
    """The kernel without the reads, and then the stages, that simplifying its expressions has made needless."""
    needed, stages = set(kernel.results), []
    for buffer, compute in reversed(kernel.stages):
        if buffer in needed:
            operands = tuple(source for source in compute.operands if source in compute.body.sources)
            stages.append((buffer, replace(compute, operands=operands)))
            needed.update(operands)
    return replace(kernel, stages=tuple(reversed(stages)))


def ordered_stages(
    definition: Scan | Scatter, operands: Sequence[Buffer], result: Buffer, copy_name: str
) -> list[tuple[Buffer, Compute]]:
    """Returns a scan or a scatter as stages that read `operands`. A scatter's first stage is named `copy_name`."""
    if isinstance(definition, Scan):
        return [(result, reading(definition.stage, operands))]
    copy = result._replace(name=copy_name)
    unnamed = result._replace(name="copy")  # which no operand is called
    buffers = dict(zip(definition.operands, operands, strict=True)) | {unnamed: copy}
    stages = [reading(stage, [buffers[b] for b in stage.operands]) for stage in scatter_stages(definition, unnamed)]
    return list(zip((copy, result), stages, strict=True))


def ordered_kernel(definition: Scan | Scatter) -> Kernel:
    """Returns a scan or a scatter as a kernel of its own."""
    result = Buffer("t0" if isinstance(definition, Scan) else "t1", *definition.types[0])
    stages = ordered_stages(definition, definition.operands, result, copy_name="t0")
    return Kernel(definition.operands, tuple(stages), (result,))


def reading(compute: Compute, buffers: Sequence[Buffer]) -> Compute:
    """The compute with other buffers, of the same types, as its operands."""
    new = dict(zip(compute.operands, buffers, strict=True))
    body = Rewriter(read=lambda source, indices: scalar.load(new[source], indices))(compute.body)
    return Compute(tuple(dict.fromkeys(buffers)), compute.shape, body, compute.reduce_shape, compute.reducer)


class SizeRewriter:
    """Replaces sizes throughout a definition: in its expressions, in its shapes, and in the extents of its axes."""

    def __init__(self, replacement_for: Callable[[Expr], Expr | None]) -> None:
        self._replacement_for = replacement_for
        self._done: dict[Expr, Expr] = {}

    def kernel(self, kernel: Kernel) -> Kernel:
        operands = self._buffers(kernel.operands)
        stages = tuple(
            (
                self._buffer(buffer),
                Compute(
                    self._buffers(c.operands),
                    self._shape(c.shape),
                    self._expr(c.body),
                    self._shape(c.reduce_shape),
                    c.reducer,
                ),
            )
            for buffer, c in kernel.stages
        )
        return pruned(Kernel(operands, stages, self._buffers(kernel.results)))

    def routine(self, routine: Routine) -> Routine:
        operands, results = self._buffers(routine.operands), self._buffers(routine.results)
        return Routine(operands, results, self._block(routine.body), suits_gpu=routine.suits_gpu)

    def _block(self, block: loops.Block) -> loops.Block:
        def declarations(block: loops.Block) -> loops.Block:
            renamed = []
            for statement in block:
                if isinstance(statement, loops.For):
                    statement = loops.For(
                        self._expr(statement.variable), statement.extent, statement.body, statement.kind
                    )
                elif isinstance(statement, loops.Allocate):
                    statement = loops.Allocate(self._buffer(statement.buffer), statement.body)
                renamed.append(loops.map_blocks(statement, declarations))
            return tuple(renamed)

        return loops.map_expressions(declarations(block), self._expr)

    def _buffers(self, buffers: Sequence[Buffer]) -> tuple[Buffer, ...]:
        return tuple(map(self._buffer, buffers))

    def _buffer(self, buffer: Buffer) -> Buffer:
        return buffer._replace(shape=self._shape(buffer.shape))

    def _shape(self, shape: Shape) -> Shape:
        return tuple(as_size(self._expr(size)) if isinstance(size, Expr) else size for size in shape)

    def _expr(self, e: Expr) -> Expr:
        if e not in self._done:
            self._done[e] = self._rename(e)
        return self._done[e]

    def _rename(self, e: Expr) -> Expr:
        if e.op == "var":
            return variable(e.name, *self._shape((e.extent,)))
        if (replacement := self._replacement_for(e)) is not None:
            return replacement
        args = [self._expr(arg) for arg in e.args]
        if e.op == "load":
            return scalar.load(self._buffer(e.value), args)
        return rebuild(e, args) if args else e


class SizeParameters(SizeRewriter):
    """Renames the sizes in a definition to s0, s1 and so on, so that kernels alike but for their symbols share code."""

    def __init__(self) -> None:
        super().__init__(self._parameter_for)
        self.arguments: dict[Expr, Expr] = {}  # by parameter

    def _parameter_for(self, e: Expr) -> Expr | None:
        if not _is_opaque_size(e):
            return None
        parameter = symbol(f"s{len(self.arguments)}", typical(e - int(e.lo)))
        self.arguments[parameter] = e - int(e.lo)  # a symbol is known only to be at least zero
        return parameter + int(e.lo)


def _is_opaque_size(e: Expr) -> bool:
    """Whether `e` is a size that says nothing a kernel could use, beyond its least value."""
    if e.dtype is not INDEX or e.op in ("const", "sum", "product") or e.sources or e.lo < -(2**31):
        return False
    if e.op == "min" and e.hi <= MAX_BLOCK_LENGTH:
        return False
    return not is_flag(e) and all(v.op == "symbol" for v in e.variables)


def is_flag(e: Expr) -> bool:
    """Whether `e` is a 0 or 1 that sizes decide, such as the step along an axis that may be broadcast."""
    return (
        e.op == "cast"
        and e.dtype is INDEX
        and e.args[0].dtype is BOOL
        and not e.sources
        and all(v.op == "symbol" for v in e.variables)
    )
