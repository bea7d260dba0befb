"""Compiles graphs that are built by hand, for any instruction set."""

from tilewright.driver.build import Build
from tilewright.ir.program import Port, Program
from tilewright.runtime.host import why_not_runnable
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.schedule.default import default_schedule
from tilewright.target import INSTRUCTION_SETS

RUNNABLE = [isa for isa in INSTRUCTION_SETS if not why_not_runnable(parse_target(isa.baseline).triple, isa)]


def compiled(graph, isa=RUNNABLE[0], debug=False, scheduler=default_schedule):
    """The graph as a function from arrays to a list of arrays."""
    build = Build(program := program_of(graph), parse_target(isa.baseline, 2), debug, scheduler=scheduler)
    runner = Runner(build.executable())
    return lambda *arrays: runner.run({port.name: x for port, x in zip(program.inputs, arrays, strict=True)})


def program_of(graph):
    return Program(graph, _ports("x", graph.inputs), _ports("y", graph.outputs))


def _ports(prefix, tensors):
    return tuple(Port(f"{prefix}{n}", t.dtype, tuple(map(str, t.shape))) for n, t in enumerate(tensors))
