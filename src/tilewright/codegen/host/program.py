"""The host program as a whole, and the builder that adds steps to it while planning its memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.codegen.host import steps
from tilewright.codegen.host.memory import Memory, MemoryPlan
from tilewright.codegen.host.steps import Place, Step
from tilewright.codegen.weights import WeightBlob
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT64, DType
from tilewright.ir.expr import ZERO, Expr, Shape, index, symbol
from tilewright.ir.graph import Node, Origin, Tensor, Type
from tilewright.ir.indexing import typical


@dataclass(frozen=True)
class HostSite:
    """The model's nodes, and the kernel if there is one, that an error or a profile attributes a step to."""

    origins: tuple[Origin, ...]
    kernel: str = ""


@dataclass
class HostProgram:
    steps: list[Step]
    sites: list[HostSite]  # by the number that steps give as their `site`
    calls: list[Node]  # the nodes that call Python
    memory: MemoryPlan
    weights: WeightBlob
    staging: MemoryPlan  # with a GPU, the CPU's memory for the nodes that run on the CPU


def size_in_bytes(value: Tensor | Type) -> Expr:
    return index(scalar.product(value.shape)) * value.dtype.bytes


class ProgramBuilder:
    def __init__(self) -> None:
        self.program = HostProgram(
            steps=[],
            sites=[HostSite(())],  # steps.NO_SITE
            calls=[],
            memory=MemoryPlan(),
            weights=WeightBlob(),
            staging=MemoryPlan("staging"),
        )
        self.plan = self.program.memory  # where new memory comes from
        self._block = self.program.steps  # where new steps go
        self._variable_numbers = itertools.count()

    def emit(self, step: Step) -> None:
        self._block.append(step)

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Step]]:
        """Collects the steps emitted meanwhile in a list of their own, for the body of a branch or a loop."""
        outer = self._block
        self._block = []
        yield self._block
        self._block = outer

    @contextlib.contextmanager
    def staging(self) -> Iterator[None]:
        """Allocates from the CPU's memory meanwhile, rather than from the GPU's."""
        self.plan = self.program.staging
        yield
        self.plan = self.program.memory

    def new_site(self, node: Node, kernel: str = "") -> int:
        self.program.sites.append(HostSite(node.origins, kernel))
        return len(self.program.sites) - 1

    def new_variable(self) -> Expr:
        return symbol(f"?host{next(self._variable_numbers)}")

    def read(self, place: Place, dtype: DType = INT64) -> Expr:
        """Reads a scalar from memory into a new variable, and returns the variable."""
        variable = self.new_variable()
        self.emit(steps.Read(variable, place, dtype))
        return variable

    def bind_sizes(self, symbols: Sequence[Expr], declared: Sequence[Shape], actual: Sequence[Shape]) -> None:
        """Sets each of `symbols` that is a size in the `declared` shapes to the matching size of the `actual` ones."""
        values = {
            size: index(value)
            for declared_shape, actual_shape in zip(declared, actual, strict=True)
            for size, value in zip(declared_shape, actual_shape, strict=True)
            if isinstance(size, Expr) and size in symbols
        }
        if values:
            self.emit(steps.Assign(tuple(values), tuple(values.values())))

    def allocate(self, value: Tensor | Type) -> Memory:
        """Plans memory for a value: in the arena if its size is static, and otherwise in a block."""
        size = size_in_bytes(value)
        return self.plan.fixed(size.value) if size.is_const else self.allocate_block(value)

    def allocate_block(self, value: Tensor | Type) -> Memory:
        return self.plan.growing(typical(size_in_bytes(value)))

    def release(self, *memories: Memory) -> None:
        for memory in memories:
            self.plan.release(memory)

    def reserve(self, site: int, memory: Memory, value: Tensor | Type) -> Memory:
        """Makes sure at run time that `memory` is large enough for a value, and returns it."""
        if memory.grows:
            self.emit(steps.Reserve(site, memory.place, size_in_bytes(value), kept=ZERO))
        return memory

    def copy(self, site: int, target: Memory, source: Memory, value: Tensor | Type) -> None:
        self.reserve(site, target, value)
        self.emit(steps.Copy(target.place, ZERO, source.place, size_in_bytes(value), site))

    def move(self, site: int, target: Memory, source: Memory, value: Tensor | Type, *, is_last_use: bool) -> None:
        """Puts a value in `target`: by swapping blocks if nothing else needs the source, and otherwise by a copy."""
        if is_last_use and source.is_block and target.is_block:
            self.emit(steps.Reserve(site, target.place, size=ZERO, kept=ZERO))  # a GPU swaps only blocks that exist
            self.emit(steps.Swap(target.place, source.place))
        else:
            self.copy(site, target, source, value)
