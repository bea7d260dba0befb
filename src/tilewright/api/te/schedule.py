"""A schedule written by hand, for all the computes of a graph as one kernel."""

from __future__ import annotations

import dataclasses
import keyword
import re
from collections.abc import Mapping, Sequence

from tilewright.api.graph import ModelGraph
from tilewright.api.public_names import known_as
from tilewright.api.symbolic.values import SymbolicTensor
from tilewright.api.te.reductions import ReduceAxis
from tilewright.errors import ScheduleError
from tilewright.ir import graph as ir
from tilewright.ir.definitions import Compute
from tilewright.ir.kernel import Kernel, pruned, reading
from tilewright.ir.loops import Buffer
from tilewright.ir.program import Program
from tilewright.ir.weights import Supplied
from tilewright.schedule import schedule
from tilewright.schedule.default import Scheduler
from tilewright.schedule.trace import replay

KERNEL_STAGE_NAME = r"t\d+"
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
        owner = next((t for t, b in self._buffers.items() if re.fullmatch(rf"{b.name}(_out\d+)*", stage.name)), None)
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
    steps = list(s.steps)
    return s._program, lambda kernel, _: replay(kernel, steps)


def _as_one_kernel(program: Program) -> tuple[Program, Kernel, dict[ir.Tensor, Buffer]]:
    graph = program.graph
    for node in graph.nodes:
        if not isinstance(node.definition, Compute | ir.Constant | ir.Check | Supplied):
            raise ScheduleError(f"only computes can be scheduled by hand, and {node.origins[0]} is more than that")
    computes = {node.output: node.definition for node in graph.nodes if isinstance(node.definition, Compute)}
    if not computes:
        raise ScheduleError("the graph computes nothing, so there is nothing to schedule")
    operands = list(dict.fromkeys(t for tensor in computes for t in tensor.node.inputs if t not in computes))
    buffers = {
        t: Buffer(name, t.shape, t.dtype, "global" if t.array is None else "constant")
        for t, name in _identifiers([*computes, *operands], {**program.weights, **program.names}).items()
    }
    stages = [(buffers[t], reading(compute, [buffers[x] for x in t.node.inputs])) for t, compute in computes.items()]
    results = [t for t in dict.fromkeys(graph.outputs) if t in computes]
    kernel = pruned(Kernel(tuple(buffers[t] for t in operands), tuple(stages), tuple(buffers[t] for t in results)))
    node = ir.Node(kernel, operands, tuple(dict.fromkeys(origin for t in computes for origin in t.node.origins)))
    made = dict(zip(results, node.outputs, strict=True))
    grouped = ir.Graph(graph.inputs, tuple(made.get(t, t) for t in graph.outputs), graph.effects)
    return dataclasses.replace(program, graph=grouped, is_grouped=True), kernel, buffers


def _identifiers(tensors: Sequence[ir.Tensor], names: Mapping[ir.Tensor, str]) -> dict[ir.Tensor, str]:
    """Returns a distinct identifier for each tensor, as a schedule prints as Python. Named tensors choose first."""
    found: dict[ir.Tensor, str] = {}
    taken = {"s", *keyword.kwlist}
    counts: dict[str, int] = {}
    for tensor in sorted(tensors, key=lambda t: t not in names):
        wanted = names.get(tensor) or (tensor.node.origins[0].name if tensor.node.origins else "")
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:MAX_NAME_LENGTH]
        stem = re.sub(r"_(?=(i|r|f|in)\d)", "", stem)  # these endings are for a stage's axes and copies
        name = stem = stem if stem[:1].isalpha() else f"t{stem}"
        while name in taken:
            counts[stem] = counts.get(stem, 0) + 1
            name = f"{stem}_{counts[stem]}"
        taken.add(name)
        found[tensor] = name
    return found
