"""A schedule written by hand, for all the computes of a graph as one kernel."""

from __future__ import annotations

import dataclasses
import keyword
import re
from collections.abc import Mapping, Sequence

from tilewright.api.graph import ModelGraph
from tilewright.api.public_names import known_as
from tilewright.api.symbolic.tensors import SymbolicTensor
from tilewright.api.te.reductions import ReduceAxis
from tilewright.errors import ScheduleError
from tilewright.ir import graph as ir
from tilewright.ir.definitions import Bind, Compute, Scan, Scatter
from tilewright.ir.kernel import Kernel, ordered_stages, pruned, reading
from tilewright.ir.loops import Buffer
from tilewright.ir.program import Program
from tilewright.ir.weights import Supplied
from tilewright.schedule import schedule
from tilewright.schedule.calls import Step
from tilewright.schedule.default import Scheduler, default_schedule
from tilewright.schedule.derived import redirected
from tilewright.schedule.trace import replay
from tilewright.target import Target

KERNEL_STAGE_NAME = r"t\d+"
SIZE_STAGE_PREFIX = "_"  # which starts no name that `_identifiers` gives
MAX_NAME_LENGTH = 40  # of a stage, whose name starts those of all its loops


@known_as("Schedule")
class GraphSchedule(schedule.Schedule):
    """The arrangement of a graph's loops, for `tw.compile(graph, schedule=s)`.

    It starts as plain loops, one compute after another. `s[tensor]` or `s["name"]` gives a compute's `Stage`, whose
    methods change them. It prints as the Python that repeats its steps.

    Args:
        graph: A graph that consists of computes, such as one from `te.graph`.

    Example:
        >>> x = te.placeholder((64,), name="x")
        >>> y = te.compute((64,), lambda i: x[i] + 1, name="y")
        >>> s = te.Schedule(te.graph([x], [y]))
        >>> outer, inner = s[y].split(s[y].axes[0], 8)
        >>> s[y].vectorize(inner)
    """

    def __init__(self, graph: ModelGraph) -> None:
        if not isinstance(graph, ModelGraph):
            raise ScheduleError(f"a schedule is made for a graph from te.graph, not for {type(graph).__name__}")
        self.graph = graph
        self._program, kernel, self._buffers = _as_one_kernel(graph._program)
        super().__init__(kernel)

    def __getitem__(self, key: SymbolicTensor | str) -> schedule.Stage:
        name = self.name_of(key)
        if re.fullmatch(KERNEL_STAGE_NAME, str(name)) and all(stage.name != name for stage in self.stages):
            raise ScheduleError(
                f"there is no stage {name!r}, only {self.stages}. The compiler's own schedules are for the kernels "
                "that its passes make: replay one on `task.schedule()`, with the task from `tw.tasks`"
            )
        return super().__getitem__(name)

    def axis_of(self, stage: schedule.Stage, key: schedule.Axis | ReduceAxis) -> schedule.Axis:
        if not isinstance(key, ReduceAxis):
            return super().axis_of(stage, key)
        # A cached write has the reduction of the stage that it is named after.
        owners = [t for t, b in self._buffers.items() if re.fullmatch(rf"{b.name}(_out\d+)*", stage.name)]
        owner = next((t for t in owners if not _is_field(t)), None)
        names = self.graph._program.reduce_axes.get(owner, ()) if owner else ()
        if key._name not in names or len(names) != len(stage.reduce_axes):
            raise ScheduleError(f"{stage} does not reduce over that axis; its own are {list(stage.reduce_axes)}")
        return stage.reduce_axes[names.index(key._name)]

    def name_of(self, key: SymbolicTensor | str) -> str:
        if isinstance(key, SymbolicTensor):
            if key._ir not in self._buffers:
                raise ScheduleError(f"{key} is no part of the graph's computes")
            return self._buffers[key._ir].name
        if any(stage.name == key for stage in self.stages):
            return key
        named = [t for t, name in self.graph._program.names.items() if name == key and t in self._buffers]
        return self._buffers[named[0]].name if len(named) == 1 else key


def scheduled(s: GraphSchedule) -> tuple[Program, Scheduler]:
    """Returns the graph of `s` as a program of one kernel, and a scheduler that repeats the steps taken so far."""
    return s._program, replaying(list(s.steps))


def replaying(steps: Sequence[Step]) -> Scheduler:
    def scheduler(kernel: Kernel, target: Target) -> schedule.Schedule:
        return default_schedule(kernel, target) if is_for_a_size(kernel) else replay(kernel, steps)

    return scheduler


def is_for_a_size(kernel: Kernel) -> bool:
    """Whether a kernel runs before the one that is scheduled by hand, to find a size that that one needs."""
    return kernel.results[0].name.startswith(SIZE_STAGE_PREFIX)


def _as_one_kernel(program: Program) -> tuple[Program, Kernel, dict[ir.Tensor, Buffer]]:
    graph = program.graph
    for node in graph.nodes:
        if not isinstance(node.definition, Compute | Scan | Scatter | Bind | ir.Constant | ir.Check | Supplied):
            raise ScheduleError(f"only computes can be scheduled by hand, and {node.origins[0]} is more than that")
    computed = [node.output for node in graph.nodes if isinstance(node.definition, Compute | Scan | Scatter)]
    results = [t for t in dict.fromkeys(graph.outputs) if t in computed]
    if not results:
        raise ScheduleError("the graph computes nothing, so there is nothing to schedule")
    operands = list(dict.fromkeys(t for tensor in computed for t in tensor.node.inputs if t not in computed))
    buffers = {
        t: Buffer(name, t.shape, t.dtype, "global" if t.array is None else "constant")
        for t, name in _identifiers([*computed, *operands], {**program.weights, **program.names}).items()
    }
    stages = [
        stage
        for t in computed
        for stage in _stages_of(t.node.definition, [buffers[x] for x in t.node.inputs], buffers[t])
    ]
    for tensor in filter(_is_field, computed):  # its readers take the field straight from the reduction
        element = dict(stages)[buffers[tensor]].body
        stages = [(buffer, redirected(compute, buffers[tensor], element)) for buffer, compute in stages]
    kernel = pruned(Kernel(tuple(buffers[t] for t in operands), tuple(stages), tuple(buffers[t] for t in results)))

    effects = _with_their_kernels(graph.effects)
    node = ir.Node(kernel, operands, tuple(dict.fromkeys(origin for t in computed for origin in t.node.origins)))
    made = dict(zip(results, node.outputs, strict=True))
    grouped = ir.Graph(graph.inputs, tuple(made.get(t, t) for t in graph.outputs), effects)
    stage_buffers = {t: buffers[t.node.inputs[0]] if _is_field(t) else buffer for t, buffer in buffers.items()}
    return dataclasses.replace(program, graph=grouped, is_grouped=True), kernel, stage_buffers


def _stages_of(definition: ir.Definition, operands: Sequence[Buffer], result: Buffer) -> list[tuple[Buffer, Compute]]:
    if isinstance(definition, Compute):
        return [(result, reading(definition, operands))]
    assert isinstance(definition, Scan | Scatter)
    return ordered_stages(definition, operands, result, copy_name=f"{result}_base")


def _is_field(tensor: ir.Tensor) -> bool:
    """Whether a tensor is one of the values of a reduction that has several."""
    definition = tensor.node.definition
    if not isinstance(definition, Compute) or definition.reducer or definition.body.op != "field":
        return False
    return definition.body.args[0] is definition.operands[0].at(*definition.axes)


def _with_their_kernels(effects: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
    """Returns copies of the checks and bindings, with a kernel for each compute that a size from data needs."""
    copies: dict[ir.Tensor, ir.Tensor] = {}
    copied_effects = []
    for node in ir.reachable(effects, lambda node: [tensor.node for tensor in node.inputs]):
        definition = node.definition
        if isinstance(definition, Compute | Scan | Scatter):
            result = Buffer(f"{SIZE_STAGE_PREFIX}size", *node.output.type)
            stages = _stages_of(definition, definition.operands, result)
            definition = Kernel(definition.operands, tuple(stages), (result,))
        elif not node.inputs and not ir.is_effect(node):
            continue
        copied = ir.Node(definition, [copies.get(tensor, tensor) for tensor in node.inputs], node.origins)
        copies.update(zip(node.outputs, copied.outputs, strict=True))
        if ir.is_effect(copied):
            copied_effects.append(copied)
    return tuple(copied_effects)


def _identifiers(tensors: Sequence[ir.Tensor], names: Mapping[ir.Tensor, str]) -> dict[ir.Tensor, str]:
    """Returns a distinct identifier for each tensor, as a schedule prints as Python. Named tensors choose first."""
    found: dict[ir.Tensor, str] = {}
    taken = {"s", *keyword.kwlist}
    counts: dict[str, int] = {}
    for tensor in sorted(tensors, key=lambda t: t not in names):
        wanted = names.get(tensor) or (tensor.node.origins[0].name if tensor.node.origins else "")
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:MAX_NAME_LENGTH]
        stem = re.sub(r"_(?=(i|r|f|in)\d|base$)", "", stem)  # these endings are for a stage's axes and copies
        name = stem = stem if stem[:1].isalpha() else f"t{stem}"
        while name in taken:
            counts[stem] = counts.get(stem, 0) + 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        found[tensor] = name
    return found
