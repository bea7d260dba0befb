"""Emits the steps of the host program for one node of a graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from tilewright.codegen.host import steps
from tilewright.codegen.host.control_flow import ControlFlow, LowerRegion
from tilewright.codegen.host.launches import Instance
from tilewright.codegen.host.memory import Memory
from tilewright.codegen.host.program import ProgramBuilder, size_in_bytes
from tilewright.codegen.host.steps import Place
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS
from tilewright.ir.definitions import Append, Bind, Branch, HostCall, Let, Loop, Routine, Scan, Scatter
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import ZERO, Expr, index
from tilewright.ir.graph import Check, Definition, Node, Tensor, Type
from tilewright.ir.interpret import constant_value
from tilewright.ir.kernel import Alias, Kernel
from tilewright.ir.state import Preserve

FindMemory: TypeAlias = Callable[[Tensor], Memory]


class NodeLowering:
    """Its methods take two functions: `memory_of` says where an input is, and `allocate` where a result should go.

    They are asked only when needed, so that a weight of which a kernel reads only a packed copy is never stored.
    """

    def __init__(
        self, builder: ProgramBuilder, instances: Mapping[Definition, Instance], lower_region: LowerRegion
    ) -> None:
        self._builder = builder
        self._instances = instances
        self._control_flow = ControlFlow(builder, lower_region)

    def lower(
        self, node: Node, memory_of: FindMemory, allocate: FindMemory, expiring: Collection[Tensor] = ()
    ) -> Sequence[Memory]:
        """Returns the memory of the results. The `expiring` inputs have private memory, which no later node reads."""
        builder, definition = self._builder, node.definition
        match definition:
            case Alias():
                return [memory_of(node.inputs[0]).share()]
            case Kernel() | Routine() | Scan() | Scatter():
                return self._launch(node, memory_of, allocate)
            case Append():
                base, tail = map(memory_of, node.inputs)
                return [self._append(node, definition, base, tail, allocate(node.output))]
            case Preserve():
                return [self._preserve(node, definition, *map(memory_of, node.inputs))]
            case Let():
                builder.emit(steps.Assign((definition.symbol,), (definition.value,)))
                return []
            case Check():
                sizes = tuple(map(index, definition.sizes))
                builder.emit(steps.Require(builder.new_site(node), definition.condition, definition.message, sizes))
                return []
            case Bind():
                self._read_size(node, definition.symbol, memory_of(node.inputs[0]))
                return []
            case HostCall():
                return self._call_python(node, definition, list(map(memory_of, node.inputs)))
            case Branch():
                return self._control_flow.branch(node, definition, list(map(memory_of, node.inputs)), expiring)
            case Loop():
                return self._control_flow.loop(node, definition, list(map(memory_of, node.inputs)), expiring)
        raise NotImplementedError(type(definition).__name__)

    def lower_staged(self, node: Node, memory_of: FindMemory, allocate: FindMemory) -> Sequence[Memory]:
        """Runs a node on the CPU, between copies from the GPU and back. Weights need no copy, as both have them."""
        builder = self._builder
        download = builder.new_site(node, "download")
        with builder.staging():
            on_gpu = [tensor for tensor in dict.fromkeys(node.inputs) if memory_of(tensor).place.area != "weights"]
            staged_inputs = {tensor: builder.allocate(tensor) for tensor in on_gpu}
            for tensor, memory in staged_inputs.items():
                builder.copy(download, memory, memory_of(tensor), tensor)
            staged_results = self.lower(
                node, lambda tensor: staged_inputs.get(tensor) or memory_of(tensor), builder.allocate
            )
            builder.release(*staged_inputs.values(), *staged_results)
        upload = builder.new_site(node, "upload")
        results = list(map(allocate, node.outputs))
        for result, staged, tensor in zip(results, staged_results, node.outputs, strict=True):
            builder.copy(upload, result, staged, tensor)
        return results

    def _launch(self, node: Node, memory_of: FindMemory, allocate: FindMemory) -> list[Memory]:
        builder = self._builder
        instance = self._instances[node.definition]
        site = builder.new_site(node, instance.name)
        results = [builder.reserve(site, allocate(tensor), tensor) for tensor in node.outputs]
        if instance.few_rows is None:
            self._call_functions(node, instance, site, memory_of, results)
            return results

        condition, version = instance.few_rows
        with builder.nested() as few:
            self._call_functions(node, version, builder.new_site(node, version.name), memory_of, results)
        with builder.nested() as many:
            self._call_functions(node, instance, site, memory_of, results)
        builder.emit(steps.HostIf(condition, few, many))
        return results

    def _call_functions(
        self, node: Node, instance: Instance, site: int, memory_of: FindMemory, results: list[Memory]
    ) -> None:
        builder, interface = self._builder, instance.interface
        temporaries = [builder.reserve(site, builder.allocate(needed), needed) for needed in instance.temporaries]

        written = zip(interface.results + interface.temporaries, results + temporaries, strict=True)
        places = {buffer: memory.place for buffer, memory in written}
        operands = dict(zip(interface.operands, node.inputs, strict=True))
        for packing in interface.packings:
            sources = [constant_value(operands[buffer]) for buffer in packing.compute.operands]
            offset = builder.program.weights.place([array for array in sources if array is not None], packing)
            places[packing.buffer] = Place("weights", offset=offset)

        is_in_place = isinstance(node.definition, Scatter) and results[0] is memory_of(node.inputs[0])
        for position, (signature, sizes) in enumerate(zip(interface.signatures, instance.launches, strict=True)):
            if is_in_place and position == interface.base_copy:
                continue
            pointers = [places.get(buffer) or memory_of(operands[buffer]).place for buffer in signature.buffers]
            builder.emit(steps.Launch(site, steps.FunctionName(instance.name, position), tuple(pointers), sizes))
        builder.release(*temporaries)

    def _append(self, node: Node, append: Append, base: Memory, tail: Memory, result: Memory) -> Memory:
        builder = self._builder
        site = builder.new_site(node)
        kept_bytes = size_in_bytes(Type(append.kept_shape, append.type.dtype))
        if result is base:
            old_bytes = size_in_bytes(node.inputs[0]) if base.is_state else kept_bytes
            if old_bytes is not kept_bytes:
                builder.emit(steps.PreserveRange(site, base.place, kept_bytes, old_bytes - kept_bytes))
            builder.emit(steps.Reserve(site, result.place, size_in_bytes(append.type), kept=old_bytes))
        else:
            builder.reserve(site, result, append.type)
            builder.emit(steps.Copy(result.place, ZERO, base.place, kept_bytes, site))
        builder.emit(steps.Copy(result.place, kept_bytes, tail.place, size_in_bytes(node.inputs[1]), site))
        return result

    def _preserve(self, node: Node, preserve: Preserve, base: Memory, starts: Memory) -> Memory:
        if base.is_state:
            site, count = self._builder.new_site(node), index(node.inputs[1].size)
            row_bytes = index(scalar.product(preserve.row_bytes))
            self._builder.emit(steps.PreserveRows(site, base.place, starts.place, count, row_bytes))
        return base.share()

    def _read_size(self, node: Node, size: Expr, source: Memory) -> None:
        builder = self._builder
        builder.emit(steps.Read(size, source.place, INT64))
        # `<` would take the symbol's range on trust, and simplify the check away.
        is_valid = scalar.binary("lt", -1, size) & scalar.binary("lt", size, MAX_ELEMENTS)
        builder.emit(steps.Require(builder.new_site(node), is_valid, "a size is negative or too large: {}", (size,)))

    def _call_python(self, node: Node, call: HostCall, inputs: Sequence[Memory]) -> list[Memory]:
        """Calls twice: for the shapes of the results, and then to have the results written."""
        builder = self._builder
        site = builder.new_site(node)
        ask_shapes = 2 * len(builder.program.calls)
        write_results = ask_shapes + 1
        builder.program.calls.append(node)

        input_sizes = [index(size) for tensor in node.inputs for size in tensor.shape]
        result_sizes = [size for result in call.results for size in result.shape]
        blanks = [ZERO] * len(result_sizes)  # which Python fills in
        builder.emit(steps.CallHost(site, ask_shapes, _places(inputs), (*input_sizes, *blanks)))
        for position, size in enumerate(result_sizes, start=len(inputs) + len(input_sizes)):
            if isinstance(size, Expr) and size in call.fresh:
                builder.emit(steps.Read(size, Place("arguments").word(position), INT64))

        results = [builder.reserve(site, builder.allocate(result), result) for result in call.results]
        builder.emit(steps.CallHost(site, write_results, _places(results), tuple(map(index, result_sizes))))
        return results


def _places(memories: Sequence[Memory]) -> tuple[Place, ...]:
    return tuple(memory.place for memory in memories)
