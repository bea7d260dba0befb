"""`tilewright check`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from tilewright.api.cli import terminal
from tilewright.api.cli.comparison import difference, relative_error
from tilewright.api.cli.engines import blaming, onnxruntime_session, require_peer
from tilewright.api.cli.feeds import Feeds, read_feeds
from tilewright.api.cli.job import Job
from tilewright.frontends.onnx.functions import operator_name
from tilewright.frontends.onnx.ordering import label, names_read, needed_nodes


def check(job: Job, singles: Sequence[str], bundles: Sequence[Path]) -> bool:
    if job.precision != "f32":
        _say_accuracy(job, singles, bundles)
        return True
    require_peer("onnxruntime")
    model = job.onnx.parse(whole=True)[0]
    feeds = read_feeds(job.interface, singles, bundles, fill=True)
    wrong = []
    for name, (got, want) in _both(job, model, feeds, [output.name for output in model.graph.output]).items():
        if problem := difference(got, want):
            wrong.append(name)
            terminal.say(f"{name!r} differs from ONNX Runtime: {problem}")
        else:
            terminal.say(f"{name!r} agrees with ONNX Runtime: relative error {relative_error(got, want):.1e}")
    if wrong:
        terminal.say(_first_difference(job, model, feeds, wrong))
    return not wrong


def _say_accuracy(job: Job, singles: Sequence[str], bundles: Sequence[Path]) -> None:
    is_calibrated = job.calibration and not singles and not bundles
    feeds = None if is_calibrated else read_feeds(job.interface, singles, bundles, fill=True)
    with terminal.progress() as progress:
        model = job.compile()
        progress("comparing each layer with float32")
        found = model.accuracy(feeds)
    terminal.say(str(found))


def _first_difference(job: Job, model: onnx.ModelProto, feeds: Feeds, wrong: Sequence[str]) -> str:
    """Exposes every value that leads to a wrong output, in both engines."""
    graph = model.graph
    given = {*job.interface.ports, *(t.name for t in graph.initializer)}
    given.update(sparse.values.name for sparse in graph.sparse_initializer)
    nodes = needed_nodes(graph.node, wrong, given)
    used = {*wrong, *(name for node in nodes for name in names_read(node))}
    producers = {name: node for node in nodes for name in node.output if name in used}
    for name, (got, want) in _both(job, model, feeds, list(producers) or wrong).items():
        if name in producers and (problem := difference(got, want)):
            node = producers[name]
            return (
                f"the first node that differs is {operator_name(node)} node {label(node)!r}\n"
                f"  its inputs agree: {', '.join(map(repr, names_read(node))) or 'it has none'}\n"
                f"  its output {name!r} does not: {problem}"
            )
    return "no node differs when every value is exposed, so the difference comes from fusing nodes: try --debug"


def _both(job: Job, model: onnx.ModelProto, feeds: Feeds, names: Sequence[str]) -> dict[str, tuple[Any, Any]]:
    """Each value from tilewright, and from ONNX Runtime running node by node. It adds them to the model's outputs."""
    with terminal.progress() as progress:
        ours = job.compile_onnx(names).run(feeds)
        progress("running ONNX Runtime")
        declared = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
        with blaming("onnxruntime"):
            folder = job.path.absolute().parent
            session = onnxruntime_session(model.SerializeToString(), job.threads, optimise=False, folder=folder)
            theirs = session.run(list(names), feeds)
    return dict(zip(names, zip(ours, theirs, strict=True), strict=True))
