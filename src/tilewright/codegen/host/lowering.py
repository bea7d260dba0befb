"""Lowers a graph of kernels to the host program."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.host import steps
from tilewright.codegen.host.launches import Instance, instance_of
from tilewright.codegen.host.memory import Memory, MemoryPlan
from tilewright.codegen.host.output_reuse import OutputReuse
from tilewright.codegen.host.steps import Place, Step
from tilewright.codegen.host.updates import original, readers_first
from tilewright.codegen.kernels import Lowered
from tilewright.codegen.library import Library
from tilewright.codegen.weights import WeightBlob
from tilewright.errors import literally
from tilewright.ir import scalar
from tilewright.ir.builder import MAX_ELEMENTS
from tilewright.ir.definitions import Append, Bind, Branch, HostCall, Let, Loop, Routine, Scatter
from tilewright.ir.dtypes import BOOL, INT64, DType
from tilewright.ir.expr import ZERO, Expr, Shape, Size, index, symbol
from tilewright.ir.graph import Check, Constant, Definition, Graph, Input, Node, Origin, Tensor, Type
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Alias, Kernel
from tilewright.ir.loops import Buffer
from tilewright.target import Target

MIN_SWAPPED_BYTES = 4096  # a smaller result of a branch is copied, which keeps it in the arena

_Finder = Callable[[Tensor], Memory]


@dataclass(frozen=True)
class HostSite:
    origins: tuple[Origin, ...]
    kernel: str = ""


@dataclass
class HostProgram:
    steps: list[Step]
    sites: list[HostSite]
    calls: list[Node]
    memory: MemoryPlan
    weights: WeightBlob
    staging: MemoryPlan  # with a GPU, the host's memory for the nodes that it computes itself


def lower_graph(graph: Graph, library: Library, kernels: Mapping[str, Lowered], target: Target) -> HostProgram:
    """`kernels` has each entry of the library, lowered, by its name."""
    instances = {definition: instance_of(use, kernels[use.entry.name]) for definition, use in library.uses.items()}
    lowering = _Lowering(instances, has_gpu=target.gpu is not None)
    lowering.bind_inputs(graph.inputs)
    inputs = [Memory(Place("input", n)) for n in range(len(graph.inputs))]
    lowering.graph(graph, inputs, {n: Memory(Place("output", n)) for n in range(len(graph.outputs))})
    for n, tensor in enumerate(graph.outputs):
        lowering.steps += [
            steps.Write(Place("output shape", n, 8 * axis), index(size)) for axis, size in enumerate(tensor.shape)
        ]
    return HostProgram(
        lowering.steps, lowering.sites, lowering.calls, lowering.plan, lowering.weights, lowering.staging
    )


def size_in_bytes(value: Tensor | Type | Buffer) -> Expr:
    return index(scalar.product(value.shape)) * value.dtype.bytes


class _Lowering:
    def __init__(self, instances: Mapping[Definition, Instance], has_gpu: bool) -> None:
        self.steps: list[Step] = []
        self.sites = [HostSite(())]
        self.calls: list[Node] = []
        self.plan, self.staging, self.weights = MemoryPlan(), MemoryPlan("staging"), WeightBlob()
        self._instances, self._has_gpu = instances, has_gpu
        self._numbers = itertools.count()

    def bind_inputs(self, inputs: Sequence[Tensor]) -> None:
        """Reads each input's sizes, and checks those that the model or an earlier input settles."""
        first_seen: dict[Size, str] = {}
        for n, tensor in enumerate(inputs):
            assert isinstance(tensor.node.definition, Input)
            name = literally(repr(tensor.node.definition.name))
            for axis, size in enumerate(tensor.shape):
                place = Place("input shape", n, 8 * axis)
                if isinstance(size, Expr) and size not in first_seen:
                    first_seen[size] = f"axis {axis} of {name}"
                    self.steps.append(steps.Read(size, place, INT64))
                    continue
                found = self._read(place)
                why = (
                    f"to match {first_seen[size]}"
                    if size in first_seen
                    else f"in its shape {literally(list(tensor.shape))}"
                )
                self.steps.append(
                    steps.Require(
                        0,
                        scalar.eq(found, size),
                        f"the input {name} has a size of {{}} on axis {axis}, where {{}} is expected {why}",
                        (found, index(size)),
                    )
                )

    def graph(self, graph: Graph, inputs: Sequence[Memory], targets: Mapping[int, Memory]) -> list[Memory]:
        """Leaves the outputs with a target in that memory, and returns the others' for the caller to release."""
        held = dict(zip(graph.inputs, inputs, strict=True))
        nodes = readers_first(graph.nodes, [tensor for tensor, memory in held.items() if memory.is_donated])
        last_reader = {tensor: node for node in nodes for tensor in node.inputs}
        kept = Counter(graph.outputs)
        direct = {original(graph.outputs[n]): target for n, target in targets.items()}

        output_reuse = OutputReuse(graph, direct)
        for tensor in output_reuse.spaces:
            self._reserve(self._site(tensor.node), direct[tensor], tensor)

        in_place: dict[Tensor, Memory] = {}  # the results that take the memory of their base

        def memory_for(tensor: Tensor) -> Memory:
            if tensor in in_place:
                return self._shared(in_place[tensor])
            return (
                self._shared(direct[tensor])
                if tensor in direct
                else output_reuse.take(tensor) or self._memory_for(tensor)
            )

        def memory_of(tensor: Tensor) -> Memory:
            # Weights are placed when first used, as a kernel may want only a packed copy.
            return (
                held[tensor]
                if tensor.array is None
                else Memory(Place("weights", 0, self.weights.place([tensor.array])))
            )

        for node in nodes:
            if isinstance(node.definition, Constant):
                continue
            finished = [
                tensor
                for tensor in dict.fromkeys(node.inputs + node.outputs)
                if tensor.array is None and tensor not in kept and last_reader.get(tensor, node) is node
            ]
            spent = {tensor for tensor in finished if tensor in held and held[tensor].is_private}
            if self._has_gpu and isinstance(node.definition, Routine | Scatter | HostCall):
                results = self._staged(node, memory_of, memory_for)
            else:
                if _can_update_in_place(node, spent, held, direct):
                    in_place[node.output] = held[node.inputs[0]]
                results = self._node(node, memory_of, memory_for, spent)
            held.update(zip(node.outputs, results, strict=True))
            for tensor in finished:
                self.plan.release(held[tensor])
        outputs = [memory_of(tensor) for tensor in graph.outputs]
        for n, target in targets.items():
            if outputs[n] is not target:
                tensor = graph.outputs[n]
                is_spent = kept[tensor] == 1 and outputs[n].is_private
                self._move(self._site(tensor.node), target, outputs[n], tensor, is_spent)
        rest = [self._shared(memory) for n, memory in enumerate(outputs) if n not in targets]
        for tensor in dict.fromkeys(graph.outputs):
            if tensor.array is None and not isinstance(tensor.node.definition, Input):
                self.plan.release(held[tensor])
        return rest

    def _node(
        self, node: Node, memory_of: _Finder, memory_for: _Finder, spent: Collection[Tensor] = ()
    ) -> Sequence[Memory]:
        """Returns the memory of the results. The `spent` inputs have private memory, which no later node reads."""
        match definition := node.definition:
            case Alias():
                return [self._shared(memory_of(node.inputs[0]))]
            case Kernel() | Routine() | Scatter():
                return self._launch(node, self._instances[definition], memory_of, memory_for)
            case Append():
                return [self._append(node, definition, list(map(memory_of, node.inputs)), memory_for(node.output))]
            case Let():
                self.steps.append(steps.Assign((definition.symbol,), (definition.value,)))
                return []
            case Check():
                self.steps.append(
                    steps.Require(
                        self._site(node), definition.condition, definition.message, tuple(map(index, definition.sizes))
                    )
                )
                return []
            case Bind():
                self.steps.append(steps.Read(size := definition.symbol, memory_of(node.inputs[0]).place, INT64))
                # The simplifier takes a symbol's range on trust, so this asks without it.
                is_size = scalar.binary("lt", -1, size) & scalar.binary("lt", size, MAX_ELEMENTS)
                self.steps.append(
                    steps.Require(self._site(node), is_size, "a size is negative or too large: {}", (size,))
                )
                return []
            case HostCall():
                return self._call_host(node, definition, list(map(memory_of, node.inputs)))
            case Branch():
                return self._branch(node, definition, list(map(memory_of, node.inputs)), spent)
            case Loop():
                return self._loop(node, definition, list(map(memory_of, node.inputs)), spent)
        raise NotImplementedError(type(definition).__name__)

    def _staged(self, node: Node, memory_of: _Finder, memory_for: _Finder) -> Sequence[Memory]:
        """Runs a node on the CPU, between copies from the GPU and back. It reads weights where the host has them."""
        device_plan, self.plan, download = self.plan, self.staging, self._site(node, "download")
        moved = [tensor for tensor in dict.fromkeys(node.inputs) if memory_of(tensor).place.area != "weights"]
        operands = {tensor: self._memory_for(tensor) for tensor in moved}
        for tensor, memory in operands.items():
            self._copy(download, memory, memory_of(tensor), tensor)
        staged = self._node(node, lambda tensor: operands.get(tensor) or memory_of(tensor), self._memory_for)
        for memory in (*operands.values(), *staged):
            self.plan.release(memory)
        self.plan, upload = device_plan, self._site(node, "upload")
        results = list(map(memory_for, node.outputs))
        for result, memory, tensor in zip(results, staged, node.outputs, strict=True):
            self._copy(upload, result, memory, tensor)
        return results

    def _launch(self, node: Node, instance: Instance, memory_of: _Finder, memory_for: _Finder) -> list[Memory]:
        lowered, site = instance.lowered, self._site(node, instance.name)
        results = [self._reserve(site, memory_for(tensor), tensor) for tensor in node.outputs]
        if isinstance(node.definition, Scatter) and results[0] is not memory_of(node.inputs[0]):
            self.steps.append(
                steps.Copy(results[0].place, ZERO, memory_of(node.inputs[0]).place, size_in_bytes(node.output))
            )
        kinds = [Type(instance.actual.shape(buffer.shape), buffer.dtype) for buffer in lowered.temporaries]
        temporaries = [self._reserve(site, self._memory_for(kind), kind) for kind in kinds]
        places = {
            buffer: memory.place
            for buffer, memory in zip(lowered.results + lowered.temporaries, results + temporaries, strict=True)
        }
        operands = dict(zip(lowered.operands, node.inputs, strict=True))
        for packing in lowered.packings:
            arrays = [array for source in packing.compute.operands if (array := operands[source].array) is not None]
            places[packing.buffer] = Place("weights", 0, self.weights.place(arrays, packing))
        for function, sizes in zip(lowered.functions, instance.launches, strict=True):
            pointers = tuple(places[b] if b in places else memory_of(operands[b]).place for b in function.buffers)
            self.steps.append(steps.Launch(site, function, pointers, sizes))
        for memory in temporaries:
            self.plan.release(memory)
        return results

    def _append(self, node: Node, append: Append, inputs: Sequence[Memory], result: Memory) -> Memory:
        site, (base, tail) = self._site(node), inputs
        kept_bytes = size_in_bytes(Type(append.kept_shape, append.type.dtype))
        if result is base:
            self.steps.append(steps.Reserve(site, result.place, size_in_bytes(append.type), kept_bytes))
        else:
            self._reserve(site, result, append.type)
            self.steps.append(steps.Copy(result.place, ZERO, base.place, kept_bytes, site))
        self.steps.append(steps.Copy(result.place, kept_bytes, tail.place, size_in_bytes(node.inputs[1]), site))
        return result

    def _call_host(self, node: Node, call: HostCall, inputs: Sequence[Memory]) -> list[Memory]:
        """Calls twice: for the shapes of the results, and then to have them written."""
        site, number = self._site(node), 2 * len(self.calls)
        self.calls.append(node)
        found = [size for kind in call.results for size in kind.shape]
        given = [index(size) for tensor in node.inputs for size in tensor.shape]
        self.steps.append(steps.CallHost(site, number, tuple(m.place for m in inputs), (*given, *[ZERO] * len(found))))
        for n, size in enumerate(found, len(inputs) + len(given)):
            if isinstance(size, Expr) and size in call.fresh:
                self.steps.append(steps.Read(size, Place("arguments", 0, 8 * n), INT64))
        results = [self._reserve(site, self._memory_for(kind), kind) for kind in call.results]
        self.steps.append(steps.CallHost(site, number + 1, tuple(m.place for m in results), tuple(map(index, found))))
        return results

    def _branch(self, node: Node, branch: Branch, inputs: Sequence[Memory], spent: Collection[Tensor]) -> list[Memory]:
        condition = scalar.ne(self._read(inputs[0].place, BOOL), 0)
        donated = {t for t, memory in zip(node.inputs, inputs, strict=True) if t in spent and memory.is_block}
        results = [
            self._growing(kind)
            if donated and typical(size_in_bytes(kind)) >= MIN_SWAPPED_BYTES
            else self._memory_for(kind)
            for kind in branch.results
        ]
        split, arms = 1 + len(branch.then.inputs), []
        for region, span in ((branch.then, slice(1, split)), (branch.otherwise, slice(split, None))):
            uses = Counter(node.inputs[span])
            given = [
                memory.for_region(is_donated=tensor in donated and uses[tensor] == 1)
                for tensor, memory in zip(node.inputs[span], inputs[span], strict=True)
            ]
            with self._nested() as arm:
                self.graph(region, given, dict(enumerate(results)))
                self._bind(branch.fresh, [kind.shape for kind in branch.results], [t.shape for t in region.outputs])
            arms.append(arm)
        self.steps.append(steps.HostIf(condition, *arms))
        return results

    def _loop(self, node: Node, loop: Loop, inputs: Sequence[Memory], spent: Collection[Tensor]) -> list[Memory]:
        site, body, carried = self._site(node), loop.body, loop.carried
        kinds, stacked_kinds = loop.results[:carried], loop.results[carried:]
        updated, stacked = body.outputs[1 : 1 + carried], body.outputs[1 + carried :]
        limit, proceed, count = self._read(inputs[0].place), self._read(inputs[1].place, BOOL), self._variable()
        self.steps.append(steps.Assign((count, *loop.fresh), (ZERO,) * (1 + len(loop.fresh))))
        self._bind(loop.fresh, [kind.shape for kind in kinds], [t.shape for t in node.inputs[2 : 2 + carried]])
        current, following, stacks = (
            [self._growing(kind) for kind in group] for group in (kinds, kinds, stacked_kinds)
        )
        uses = Counter(node.inputs)
        for memory, tensor, initial, kind in zip(current, node.inputs[2:], inputs[2:], kinds, strict=False):
            self._move(site, memory, initial, kind, is_spent=tensor in spent and uses[tensor] == 1)
        self.steps += [steps.Reserve(site, stack.place, ZERO, ZERO) for stack in stacks]
        iteration = self.plan.fixed(8)
        changed = [n for n, tensor in enumerate(updated) if tensor is not body.inputs[1 + n]]
        given = [
            iteration.for_region(),
            *(memory.for_region(is_donated=n in changed) for n, memory in enumerate(current)),
            *(memory.for_region() for memory in inputs[2 + carried :]),
        ]
        with self._nested() as repeated:
            self.steps.append(steps.Write(iteration.place, count))
            rest = self.graph(body, given, {1 + n: following[n] for n in changed})
            self.steps.append(steps.Read(proceed, rest[0].place, BOOL))
            for stack, kind, tensor, memory in zip(
                stacks, stacked_kinds, stacked, rest[len(rest) - len(stacks) :], strict=True
            ):
                same = scalar.all_of(map(scalar.eq, kind.shape[1:], tensor.shape))
                self.steps.append(
                    steps.Require(site, same | scalar.eq(count, 0), "a value that a loop stacks must keep its shape")
                )
                self._bind(loop.fresh, [kind.shape[1:]], [tensor.shape])
                row = size_in_bytes(tensor)
                self.steps.append(steps.Reserve(site, stack.place, row * (count + 1), row * count))
                self.steps.append(steps.Copy(stack.place, row * count, memory.place, row))
            self._bind(loop.fresh, [kind.shape for kind in kinds], [tensor.shape for tensor in updated])
            self.steps += [steps.Swap(current[n].place, following[n].place) for n in changed]
            self.steps.append(steps.Assign((count,), (count + 1,)))
        self.steps.append(steps.HostWhile(site, scalar.ne(proceed, 0) & scalar.binary("lt", count, limit), repeated))
        self._bind(loop.fresh, [kind.shape[:1] for kind in stacked_kinds], [(count,)] * len(stacks))
        for memory in (iteration, *following, *rest):
            self.plan.release(memory)
        return current + stacks

    @contextlib.contextmanager
    def _nested(self) -> Iterator[list[Step]]:
        outer, self.steps = self.steps, []
        yield self.steps
        self.steps = outer

    def _bind(self, fresh: Sequence[Expr], shapes: Sequence[Shape], actual: Sequence[Shape]) -> None:
        values = {
            size: index(value)
            for shape, found in zip(shapes, actual, strict=True)
            for size, value in zip(shape, found, strict=True)
            if isinstance(size, Expr) and size in fresh
        }
        if values:
            self.steps.append(steps.Assign(tuple(values), tuple(values.values())))

    def _site(self, node: Node, kernel: str = "") -> int:
        self.sites.append(HostSite(node.origins, kernel))
        return len(self.sites) - 1

    def _variable(self) -> Expr:
        return symbol(f"?host{next(self._numbers)}")

    def _read(self, place: Place, dtype: DType = INT64) -> Expr:
        self.steps.append(steps.Read(variable := self._variable(), place, dtype))
        return variable

    def _shared(self, memory: Memory) -> Memory:
        memory.users += 1
        return memory

    def _memory_for(self, value: Tensor | Type) -> Memory:
        size = size_in_bytes(value)
        return self.plan.fixed(size.value) if size.is_const else self._growing(value)

    def _growing(self, value: Tensor | Type) -> Memory:
        return self.plan.growing(typical(size_in_bytes(value)))

    def _reserve(self, site: int, memory: Memory, value: Tensor | Type) -> Memory:
        if memory.grows:
            self.steps.append(steps.Reserve(site, memory.place, size_in_bytes(value), ZERO))
        return memory

    def _copy(self, site: int, target: Memory, source: Memory, value: Tensor | Type) -> None:
        self.steps.append(
            steps.Copy(self._reserve(site, target, value).place, ZERO, source.place, size_in_bytes(value), site)
        )

    def _move(self, site: int, target: Memory, source: Memory, value: Tensor | Type, is_spent: bool) -> None:
        """Puts a value in `target`, by swapping blocks if nothing else needs the source."""
        if is_spent and source.is_block and target.is_block:
            self.steps.append(steps.Reserve(site, target.place, ZERO, ZERO))  # a GPU can swap only blocks that exist
            self.steps.append(steps.Swap(target.place, source.place))
        else:
            self._copy(site, target, source, value)


def _can_update_in_place(
    node: Node, spent: Collection[Tensor], held: Mapping[Tensor, Memory], targets: Mapping[Tensor, Memory]
) -> bool:
    """Whether a node is a scatter or an append that should write into the memory of its first input."""
    definition = node.definition
    if not isinstance(definition, Scatter | Append):
        return False
    base, *others = node.inputs
    # Later readers of the base do not mind an append that leaves all of it as it is.
    only_adds = isinstance(definition, Append) and definition.kept == base.shape[definition.axis]
    is_available = base in spent or (only_adds and base in held and held[base].is_private)
    if not is_available or base in others:
        return False
    if node.output in targets and not (held[base].is_block and targets[node.output].is_block):
        return False  # the result would have to be copied anyway
    if isinstance(definition, Append):
        return held[base].is_block
    formulas = (*definition.indices, definition.value, definition.condition)
    return not any(definition.operands[0] in formula.sources for formula in formulas)
