"""Shows what each of the compiler's passes gives, and how long it takes."""

from __future__ import annotations

from tilewright.driver.build import Build
from tilewright.driver.compiler import Compiler
from tilewright.driver.variants import without_feeds
from tilewright.errors import InputError
from tilewright.frontends.interface import Request
from tilewright.ir.graph import Graph
from tilewright.ir.instrument import recording, run_pass
from tilewright.ir.loops import Statement
from tilewright.ir.printer import block_lines, graph_text
from tilewright.schedule.schedule import Schedule


def pass_report(compiler: Compiler, request: Request, after: str | None, with_times: bool) -> str:
    """Compiles the model without the cache. Gives the output of each run of the pass `after`, and every pass's time."""

    def import_model() -> Build:
        return compiler.build(request)

    with without_feeds(), recording(keep=after) as record:
        run_pass(import_model).executable()
    if after is not None and not record.outputs:
        raise InputError(f"no pass named {after!r} ran: choose one of {', '.join(record.seconds)}")
    sections = [f"# after {after}{kernel and f', in {kernel}'}\n{_text(output)}" for kernel, output in record.outputs]
    if with_times:
        sections.append(record.table())
    return "\n\n".join(sections)


def _text(output: object) -> str:
    match output:
        case Build():
            return graph_text(output.program.graph)
        case Graph():
            return graph_text(output)
        case Schedule():
            return str(output)
        case tuple() if all(isinstance(statement, Statement) for statement in output):
            return "\n".join(block_lines(output))
    raise InputError("that step gives no graph, schedule or loops: use --stage to see the later forms")
