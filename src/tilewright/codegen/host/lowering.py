"""Lowers a graph of kernels to the host program.

This module walks the graph and decides which memory each tensor has, and for how long. `nodes.py` emits the steps of
each node. For y = softmax(x @ w), as two kernels, where x has the dynamic shape [n, 64], the program does this:

    read n from the shape of x, and require that its second size is 64
    reserve a block for the matmul's result, and launch the first kernel on x, the packed w and that block
    reserve the output, and launch the second kernel on the block and the output
    write the shape of the output
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from tilewright.codegen.host import steps
from tilewright.codegen.host.launches import instance_of
from tilewright.codegen.host.memory import Memory
from tilewright.codegen.host.nodes import NodeLowering
from tilewright.codegen.host.output_reuse import OutputReuse
from tilewright.codegen.host.program import HostProgram, ProgramBuilder
from tilewright.codegen.host.state import hand_back, read_state_sizes, start_if_new
from tilewright.codegen.host.steps import NO_SITE, Place
from tilewright.codegen.host.updates import can_update_in_place, original, readers_first
from tilewright.codegen.kernels import KernelInterface
from tilewright.codegen.library import Library
from tilewright.codegen.weights import stored_form
from tilewright.errors import literally
from tilewright.ir import scalar
from tilewright.ir.definitions import Deferred, HostCall, Routine
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Expr, Shape, Size, index
from tilewright.ir.graph import Constant, Graph, Input, Node, Tensor
from tilewright.ir.state import StateInput, state_inputs
from tilewright.target import Target


def lower_graph(graph: Graph, library: Library, kernels: Mapping[str, KernelInterface], target: Target) -> HostProgram:
    """Returns the host program of a whole model. `kernels` has the interface of each entry of the library, by name."""

    def lower_region(region: Graph, inputs: Sequence[Memory], targets: Mapping[int, Memory]) -> list[Memory]:
        return _RegionLowering(builder, nodes, region, inputs, targets, has_gpu=target.gpu is not None).run()

    builder = ProgramBuilder()
    instances = {definition: instance_of(use, kernels) for definition, use in library.uses.items()}
    nodes = NodeLowering(builder, instances, lower_region)

    states = state_inputs(graph)
    fed = [tensor for tensor in graph.inputs if tensor not in states]
    results = graph.outputs[: len(graph.outputs) - len(states)]
    memory = {tensor: Memory(Place("input", n)) for n, tensor in enumerate(fed)}
    memory |= {tensor: Memory(builder.plan.set_aside(), is_state=True) for tensor in states}
    targets = [Memory(Place("output", n)) for n in range(len(results))]
    targets += [Memory(builder.plan.set_aside()) for _ in states]

    _receive_sizes(builder, fed, list(states.values()))
    for n, (tensor, state) in enumerate(states.items()):
        start_if_new(builder, n, state, memory[tensor])
    inputs = [memory[tensor] for tensor in graph.inputs]
    lowering = _RegionLowering(builder, nodes, graph, inputs, dict(enumerate(targets)), has_gpu=target.gpu is not None)
    lowering.run()
    _write_output_shapes(builder, results)
    for n, position in enumerate(range(len(results), len(graph.outputs))):
        hand_back(builder, n, graph.outputs[position], lowering.targets[position])
    return builder.program


def _receive_sizes(builder: ProgramBuilder, fed: Sequence[Tensor], states: Sequence[StateInput]) -> None:
    """Reads the sizes of each input and state, and checks those that the model or an earlier one settles."""
    first_seen: dict[Size, str] = {}

    def check(role: str, name: str, axis: int, shape: Shape, actual: Expr) -> None:
        size = shape[axis]
        why = f"to match {first_seen[size]}" if size in first_seen else f"in its shape {literally(list(shape))}"
        message = f"the {role} {name} has a size of {{}} on axis {axis}, where {{}} is expected {why}"
        builder.emit(steps.Require(NO_SITE, scalar.eq(actual, size), message, (actual, index(size))))

    for n, tensor in enumerate(fed):
        assert isinstance(tensor.node.definition, Input)
        name = literally(repr(tensor.node.definition.name))
        for axis, size in enumerate(tensor.shape):
            place = Place("input shape", n).word(axis)
            if isinstance(size, Expr) and size not in first_seen:
                first_seen[size] = f"axis {axis} of {name}"
                builder.emit(steps.Read(size, place, INT64))
            else:
                check("input", name, axis, tensor.shape, builder.read(place))
    for n, state in enumerate(states):
        name, shape = literally(repr(state.name)), state.declared(state.type.shape)
        for axis, actual in enumerate(state.declared(read_state_sizes(builder, n, state))):
            if isinstance(size := shape[axis], Expr) and size not in first_seen:
                first_seen[size] = f"axis {axis} of {name}"
                builder.emit(steps.Assign((size,), (actual,)))
            else:
                check("state", name, axis, shape, actual)


def _write_output_shapes(builder: ProgramBuilder, outputs: Sequence[Tensor]) -> None:
    for n, tensor in enumerate(outputs):
        for axis, size in enumerate(tensor.shape):
            builder.emit(steps.Write(Place("output shape", n).word(axis), index(size)))


class _RegionLowering:
    """Lowers one graph: the model, an arm of a branch, or the body of a loop."""

    def __init__(
        self,
        builder: ProgramBuilder,
        nodes: NodeLowering,
        graph: Graph,
        inputs: Sequence[Memory],
        targets: Mapping[int, Memory],
        *,
        has_gpu: bool,
    ) -> None:
        """`targets` has the memory that some of the outputs must end up in, by their position."""
        self._builder = builder
        self._nodes = nodes
        self._graph = graph
        self.targets = dict(targets)
        self._has_gpu = has_gpu
        self._memory = dict(zip(graph.inputs, inputs, strict=True))
        donated = [tensor for tensor, memory in self._memory.items() if memory.is_donated or memory.is_state]
        self._order = readers_first(graph.nodes, donated)
        self._last_reader = {tensor: node for node in self._order for tensor in node.inputs}
        self._output_counts = Counter(graph.outputs)
        self._written_to_target = {original(graph.outputs[n]): target for n, target in targets.items()}
        self._updated_in_place: dict[Tensor, Memory] = {}
        self._output_reuse = OutputReuse(graph, self._written_to_target)

    def run(self) -> list[Memory]:
        """Emits the steps, and returns the memory of the outputs that have no target, for the caller to release."""
        builder = self._builder
        for tensor in self._output_reuse.spaces:
            builder.reserve(builder.new_site(tensor.node), self._written_to_target[tensor], tensor)
        for node in self._order:
            if not isinstance(node.definition, Constant | Deferred):
                self._lower_node(node)
        return self._deliver_outputs()

    def _lower_node(self, node: Node) -> None:
        dead = [tensor for tensor in dict.fromkeys(node.inputs + node.outputs) if self._is_dead_after(tensor, node)]
        expiring = {tensor for tensor in dead if tensor in self._memory and self._memory[tensor].is_private}
        definition = node.definition
        needs_cpu = isinstance(definition, HostCall) or (isinstance(definition, Routine) and not definition.suits_gpu)
        if self._has_gpu and needs_cpu:
            results = self._nodes.lower_staged(node, self._memory_of, self._allocate)
        else:
            if can_update_in_place(node, dead, self._memory, self._written_to_target):
                self._updated_in_place[node.output] = self._memory[node.inputs[0]]
            results = self._nodes.lower(node, self._memory_of, self._allocate, expiring)
        self._memory.update(zip(node.outputs, results, strict=True))
        self._builder.release(*(self._memory[tensor] for tensor in dead))

    def _is_dead_after(self, tensor: Tensor, node: Node) -> bool:
        if stored_form(tensor) is not None or tensor in self._output_counts:
            return False
        return self._last_reader.get(tensor, node) is node

    def _deliver_outputs(self) -> list[Memory]:
        builder, outputs = self._builder, self._graph.outputs
        memories = list(map(self._memory_of, outputs))
        self._leave_states_in_place(memories)
        for n, target in self.targets.items():
            tensor, memory = outputs[n], memories[n]
            if memory is not target:
                is_last_use = self._output_counts[tensor] == 1 and memory.is_private
                builder.move(builder.new_site(tensor.node), target, memory, tensor, is_last_use=is_last_use)
        handed_over = [memory.share() for n, memory in enumerate(memories) if n not in self.targets]
        for tensor in dict.fromkeys(outputs):
            if stored_form(tensor) is None and not isinstance(tensor.node.definition, Input):
                builder.release(self._memory[tensor])
        return handed_over

    def _leave_states_in_place(self, memories: Sequence[Memory]) -> None:
        """Makes a state's own block the target of its new value, if the value is there already."""
        states = [self._memory[tensor] for tensor in state_inputs(self._graph)]
        for n, own in enumerate(states, start=len(memories) - len(states)):
            if memories[n] is own:
                self.targets[n] = own

    def _memory_of(self, tensor: Tensor) -> Memory:
        if (stored := stored_form(tensor)) is None:
            return self._memory[tensor]
        return Memory(Place("weights", offset=self._builder.program.weights.place(*stored)))

    def _allocate(self, tensor: Tensor) -> Memory:
        if tensor in self._updated_in_place:
            return self._updated_in_place[tensor].share()
        if tensor in self._written_to_target:
            return self._written_to_target[tensor].share()
        return self._output_reuse.take(tensor) or self._builder.allocate(tensor)
