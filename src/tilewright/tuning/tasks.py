"""The distinct kernels of a model, read off the compiler's own grouping without generating code."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.codegen.library import Library, flops_of
from tilewright.driver.records import kernel_key
from tilewright.frontends.typical_sizes import Typical, checked_typical, require_known_names
from tilewright.ir.expr import Expr, symbols_in
from tilewright.ir.graph import Graph
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.ordered import is_ordered
from tilewright.ir.rewrite import substitute
from tilewright.schedule.cost.fusion_tiles import best_fusion_tile
from tilewright.schedule.cost.stages import stage_cycles
from tilewright.schedule.default import default_schedule
from tilewright.schedule.gpu.tiles import LAUNCH_CYCLES
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.trace import take_steps
from tilewright.target import Target
from tilewright.tuning.search import Space
from tilewright.tuning.workload import Workload

MAX_CASES = 4  # settings of the dynamic sizes that a kernel is timed at
FLOPS_PER_CYCLE = 128  # that a GPU's multiprocessor reaches


@dataclass(frozen=True)
class Task:
    """A distinct kernel of a model, which can be tuned on its own.

    Attributes:
        name: Its name, as in the model's profile.
        count: How many times the model uses it.
        flops: The arithmetic operations in one use.
        weight: The share of the model's time that all its uses are expected to take.
        operators: The operators that it was made from.
    """

    name: str
    count: int
    flops: int
    weight: float
    operators: tuple[str, ...]
    _names: tuple[str, ...] = field(repr=False)  # in the model's profile
    _target: Target = field(repr=False)
    _workload: Workload = field(repr=False)
    _space: Space = field(repr=False)
    _key: str = field(repr=False)  # in the records
    _tuning_target: Any = field(repr=False)  # what it is a task of

    def schedule(self, *, default: bool = False) -> TaskSchedule:
        """Returns a schedule of this kernel, to change and then give to `compile` in a list.

        It has the steps and the attributes of a `te.Schedule`. Its stages are named "t0", "t1" and so on.

        Args:
            default: Whether to start from the steps of the compiler's own schedule, rather than from plain loops.

        Example:
            s = tw.tasks("model.onnx")[0].schedule()
            s["t0"].parallel(s["t0"].axes[0])
            model = tw.compile("model.onnx", schedule=[s])
        """
        schedule = TaskSchedule(self)
        if default:
            take_steps(schedule, default_schedule(schedule.kernel, self._target).steps)
        return schedule


class TaskSchedule(Schedule):
    """A schedule that knows which task it is for, so that a template's records can reach that task's model."""

    def __init__(self, task: Task) -> None:
        super().__init__(task._workload.kernel)
        self.task = task


@dataclass
class _KernelUses:
    kernel: Kernel
    operators: tuple[str, ...]
    names: dict[str, None] = field(default_factory=dict)
    arguments: list[Mapping[Expr, Expr]] = field(default_factory=list)


def tasks_of(graph: Graph, target: Target, typical_sizes: Typical, tuning_target: object) -> list[Task]:
    """Returns the tasks of a graph that is grouped into kernels, with the costliest first."""
    library = Library(graph, target)
    found: dict[str, _KernelUses] = {}
    for entry in library.entries:
        if isinstance(entry.definition, Kernel):
            operators = tuple(dict.fromkeys(origin.operator for origin in entry.nodes[0].origins))
            uses = found.setdefault(kernel_key(entry.definition), _KernelUses(entry.definition, operators))
            uses.names[entry.name] = None
            uses.arguments += [
                use.arguments
                for node in entry.nodes
                for use in library.uses[node.definition].versions
                if use.entry is entry
            ]
    settings = settings_of(graph, typical_sizes)
    costs = [_cycles(uses.kernel, target) * len(uses.arguments) for uses in found.values()]
    tasks = [
        Task(
            next(iter(uses.names)),
            len(uses.arguments),
            typical(flops_of(uses.kernel)),
            cost / sum(costs),
            uses.operators,
            tuple(uses.names),
            target,
            workload_of(uses.kernel, uses.arguments, settings),
            functools.partial(default_schedule, uses.kernel, target),
            key,
            tuning_target,
        )
        for (key, uses), cost in zip(found.items(), costs, strict=True)
    ]
    return sorted(tasks, key=lambda task: -task.weight)


def settings_of(graph: Graph, typical_sizes: Typical) -> list[dict[Expr, int]]:
    """Returns each combination of the typical values of the inputs' dynamic sizes."""
    symbols = {s.name: s for s in symbols_in(size for tensor in graph.inputs for size in tensor.shape)}
    given = checked_typical(typical_sizes)
    require_known_names(given, list(symbols))
    values = {symbols[name]: sizes for name, sizes in given.items()}
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def workload_of(
    kernel: Kernel, uses: Sequence[Mapping[Expr, Expr]], settings: Sequence[Mapping[Expr, int]]
) -> Workload:
    """Returns a kernel with a few of the sizes that the model uses it at, spread evenly from least to greatest."""
    symbols = Workload(kernel, ()).symbols
    by_name = [{symbol.name: size for symbol, size in arguments.items()} for arguments in uses]  # typical values vary
    formulas = dict.fromkeys(tuple(sizes[symbol.name] for symbol in symbols) for sizes in by_name)
    cases = sorted(
        {tuple(typical(substitute(size, setting)) for size in sizes) for sizes in formulas for setting in settings}
    )
    step = max((len(cases) - 1) / (MAX_CASES - 1), 1)
    return Workload(kernel, tuple(cases[round(n * step)] for n in range(min(len(cases), MAX_CASES))))


def _cycles(kernel: Kernel, target: Target) -> float:
    if target.gpu:
        return LAUNCH_CYCLES + typical(flops_of(kernel)) / (FLOPS_PER_CYCLE * target.gpu.multiprocessors)
    if len(kernel.results) > 1 or any(is_ordered(compute) for _, compute in kernel.stages):  # it has no fusion tile
        return sum(stage_cycles(compute, target) for _, compute in kernel.stages) + 1
    return best_fusion_tile(kernel, target).cycles
