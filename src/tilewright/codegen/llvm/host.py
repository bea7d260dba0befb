"""The host program as LLVM text, with the signature of `tw_entry` in the runtime's header.

It may have a hundred thousand steps, so it is written for LLVM's fastest path: no value outlives its step.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewright.codegen.host import steps
from tilewright.codegen.host.program import HostProgram
from tilewright.codegen.host.steps import MAX_BYTES, NO_SITE, WORD_BYTES, FunctionName, Place, Step
from tilewright.codegen.llvm.code import Code, Value, integer
from tilewright.codegen.llvm.expressions import ExpressionWriter
from tilewright.codegen.llvm.machine import LlvmModule, module_text
from tilewright.codegen.loops.math_functions import plain_arithmetic
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr
from tilewright.runtime.state_table import ENTRY_WORDS
from tilewright.target import Target

# The layout of the structures in the runtime's header. A run starts with a failure's message, site and details.
MAX_DETAILS = 6
_RUN_BLOCKS_OFFSET = 64
_RUN_SERVICES_OFFSET = 72
_RUN_STATE_OFFSET = 80
_BLOCK_BYTES = 16
_TENSOR_BYTES = 272
_TENSOR_SHAPE_OFFSET = 16
# The members of tw_services, in order, with the parameters that follow the run and the site.
_SERVICE_PARAMETERS = {
    "launch": ("ptr", "ptr", "i64", "i64", "i64", "i64"),
    "reserve": ("i64", "i64", "i64"),
    "reserve_output": ("ptr", "i64"),
    "poll": (),
    "call_host": ("i64", "ptr"),
    "preserve": ("i64", "ptr", "i64", "i64"),
}
_RUN = Value("%run", "ptr")


def host_module(
    name: str,
    program: HostProgram,
    names: Mapping[FunctionName, str],
    target: Target,
    message_number: Callable[[str], int],
) -> LlvmModule:
    """Writes the host program as the function `name`. `names` has the symbol of each function that it launches."""
    declarations: dict[str, None] = {}
    code = Code(declarations)
    writer = _HostWriter(code, names, message_number)
    with code.nested() as body:
        writer.block(program.steps)
    code.allocations.append(f"%arguments = alloca [{writer.most_arguments} x i64]")
    fixed_blocks = {steps.ARENA: program.memory.arena_bytes, steps.VARIABLES: WORD_BYTES * len(writer.variables)}
    for block, size in fixed_blocks.items():
        writer.runtime("reserve", NO_SITE, integer(block), integer(min(size, MAX_BYTES)), integer(0))
    code.line(*body, "br label %exit", "exit:")
    entry = code.text(f"define void @{name}(ptr %run, ptr %weights, ptr %inputs, ptr %outputs) noinline optnone #0")
    bodies = [entry, *map(_service_text, writer.services)]
    return LlvmModule(module_text(bodies, declarations, target), is_optimised=False)


def _service_text(name: str) -> str:
    """Writes a stub that calls the runtime through the run's table, so that generated code needs no symbol of it."""
    types = ("i64", *_SERVICE_PARAMETERS[name])
    parameters = ", ".join(["ptr %run", *(f"{kind} %a{n}" for n, kind in enumerate(types))])
    code = Code({})
    services = code.here(
        f"load ptr, {code.here(f'getelementptr i8, {_RUN}, i64 {_RUN_SERVICES_OFFSET}', 'ptr')}", "ptr"
    )
    slot = code.here(f"getelementptr ptr, {services}, i64 {list(_SERVICE_PARAMETERS).index(name)}", "ptr")
    failure = code.here(f"tail call i64 {code.here(f'load ptr, {slot}', 'ptr').name}({parameters})", "i64")
    return code.text(f"define internal i64 @runtime_{name}({parameters}) #0", failure)


class _HostWriter(ExpressionWriter):
    def __init__(self, code: Code, names: Mapping[FunctionName, str], message_number: Callable[[str], int]) -> None:
        super().__init__(code)
        self.variables: dict[Expr, int] = {}
        self.most_arguments = 0
        self.services: dict[str, None] = {}
        self._names = names
        self._message_number = message_number

    def leaf(self, e: Expr) -> Value:
        return self.code.here(f"load i64, {self._variable(e)}", "i64")

    def block(self, block: Sequence[Step]) -> None:
        for step in block:
            with self.code.nested() as lines:
                self._step(step)
            self.code.line(*lines)

    def runtime(self, name: str, site: int, *arguments: Value) -> None:
        """Calls the runtime, and leaves if it fails."""
        self.services[name] = None
        listed = ", ".join(map(str, (_RUN, integer(site), *arguments)))
        failure = self.code.here(f"call i64 @runtime_{name}({listed})", "i64")
        failed, label = self.code.here(f"icmp ne {failure}, 0", "i1"), self.code.fresh("ok")
        self.code.line(f"br {failed}, label %exit, label %{label}", f"{label}:")

    def _step(self, step: Step) -> None:
        code, size = self.code, self._size
        match step:
            case steps.Launch():
                self._launch(step)
            case steps.CallHost():
                self.runtime("call_host", step.site, integer(step.number), self._arguments(step.places, step.sizes))
            case steps.Require():
                self._require(step)
            case steps.Assign():
                for symbol, value in zip(step.symbols, list(map(size, step.values)), strict=True):
                    code.line(f"store {value}, {self._variable(symbol)}")
            case steps.Read():
                element = "i8" if step.dtype is BOOL else "i64"
                value = self.convert("zext", code.here(f"load {element}, {self._address(step.place)}", element), "i64")
                code.line(f"store {value}, {self._variable(step.symbol)}")
            case steps.Write():
                code.line(f"store {size(step.value)}, {self._address(step.place)}")
            case steps.Reserve(place=Place(area="output")):
                self.runtime("reserve_output", step.site, self._holder(step.place), size(step.size))
            case steps.Reserve():
                self.runtime("reserve", step.site, integer(step.place.number), size(step.size), size(step.kept))
            case steps.Copy():
                self._copy(step)
            case steps.Clear():
                address, zero, is_volatile = self._address(step.place), integer(0, "i8"), integer(0, "i1")
                code.line(code.call("llvm.memset.p0.i64", "void", address, zero, size(step.size), is_volatile))
            case steps.PreserveRange():
                starts = self._arguments((), [step.start])
                self.runtime("preserve", step.site, integer(step.place.number), starts, integer(1), size(step.size))
            case steps.PreserveRows():
                block, starts = integer(step.place.number), self._address(step.starts)
                self.runtime("preserve", step.site, block, starts, size(step.count), size(step.size))
            case steps.Swap():
                self._swap(step)
            case steps.HostIf():
                condition = size(step.condition)
                code.known.clear()
                code.if_else(condition, self._lines_of(step.then), self._lines_of(step.otherwise))
            case steps.HostWhile():
                with code.nested() as test:
                    self.runtime("poll", step.site)
                    condition = size(step.condition)
                code.while_loop(test, condition, self._lines_of(step.body))

    def _launch(self, step: steps.Launch) -> None:
        name, sizes = self._names[step.function], step.sizes
        self.code.declarations[f"declare void @{name}(ptr, i64, i64, ptr, ptr)"] = None
        arguments = self._arguments(step.places, sizes.arguments)
        counts = map(self._size, (sizes.tasks, sizes.scratch_bytes, sizes.flops, sizes.traffic_bytes))
        self.runtime("launch", step.site, Value(f"@{name}", "ptr"), arguments, *counts)

    def _require(self, step: steps.Require) -> None:
        code = self.code
        condition = self._size(step.condition)
        with code.nested() as report:
            message = integer(self._message_number(step.message))
            details = [self._size(detail) for detail in step.details[:MAX_DETAILS]]
            for n, field in enumerate([message, integer(step.site), *details]):
                code.line(f"store {field}, {self._offset(_RUN, WORD_BYTES * n)}")
            code.line("br label %exit", f"{code.fresh('unreached')}:")
        code.if_else(condition, then=[], otherwise=report)

    def _copy(self, step: steps.Copy) -> None:
        code = self.code
        target = code.here(f"getelementptr i8, {self._address(step.target)}, {self._size(step.offset)}", "ptr")
        source = self._address(step.source)
        is_volatile = integer(0, "i1")
        code.line(code.call("llvm.memmove.p0.p0.i64", "void", target, source, self._size(step.size), is_volatile))

    def _swap(self, step: steps.Swap) -> None:
        code = self.code
        first, second = self._holder(step.first), self._holder(step.second)
        first_block = code.here(f"load <2 x i64>, {first}, align 8", "i64", width=2)
        second_block = code.here(f"load <2 x i64>, {second}, align 8", "i64", width=2)
        code.line(f"store {first_block}, {second}, align 8", f"store {second_block}, {first}, align 8")

    def _lines_of(self, block: Sequence[Step]) -> list[str]:
        with self.code.nested() as lines:
            self.block(block)
        return lines

    def _size(self, e: Expr) -> Value:
        return self.value(plain_arithmetic(e))

    def _arguments(self, places: Sequence[Place], sizes: Sequence[Expr]) -> Value:
        values = [*map(self._address, places), *map(self._size, sizes)]
        self.most_arguments = max(self.most_arguments, len(values))
        for n, value in enumerate(values):
            self.code.line(f"store {value}, {self._address(Place('arguments').word(n))}")
        return Value("%arguments", "ptr")

    def _variable(self, symbol: Expr) -> Value:
        position = self.variables.setdefault(symbol, len(self.variables))
        return self._address(Place("block", steps.VARIABLES).word(position))

    def _address(self, place: Place) -> Value:
        if place.area in ("weights", "arguments"):
            return self._offset(Value(f"%{place.area}", "ptr"), place.offset)
        if place.area == "state":
            table = self.code.here(f"load ptr, {self._offset(_RUN, _RUN_STATE_OFFSET)}", "ptr")
            return self._offset(table, WORD_BYTES * ENTRY_WORDS * place.number + place.offset)
        if place.area.endswith("shape"):
            return self._offset(self._holder(place), _TENSOR_SHAPE_OFFSET + place.offset)
        key = (place.area, place.number)
        data = self.code.known.get(key)
        if data is None:
            data = self.code.remember(key, self.code.here(f"load ptr, {self._holder(place)}", "ptr"))
        return self._offset(data, place.offset)

    def _holder(self, place: Place) -> Value:
        """Returns the tw_block or tw_tensor that a place is in. Either starts with a pointer to its data."""
        if place.area == "block":
            return self._offset(
                self.code.here(f"load ptr, {self._offset(_RUN, _RUN_BLOCKS_OFFSET)}", "ptr"),
                _BLOCK_BYTES * place.number,
            )
        tensors = Value("%inputs" if place.area.startswith("input") else "%outputs", "ptr")
        return self._offset(tensors, _TENSOR_BYTES * place.number)

    def _offset(self, address: Value, offset: int) -> Value:
        return self.code.here(f"getelementptr i8, {address}, {integer(offset)}", "ptr") if offset else address
