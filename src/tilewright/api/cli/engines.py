"""The engines that `bench` and `check` compare. The peers are optional, and imported only when asked for."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tilewright.api.cli.feeds import Feeds
from tilewright.api.cli.job import Job
from tilewright.api.model import Model
from tilewright.errors import Error, InputError, ResourceError
from tilewright.runtime.threads import thread_count

Run = Callable[[Feeds], list[Any]]

PEERS = ("onnxruntime", "openvino")


def require_peer(name: str) -> None:
    if name not in PEERS:
        raise InputError(f"there is no engine {name!r} to compare with: choose from {', '.join(PEERS)}")
    if importlib.util.find_spec(name) is None:
        raise ResourceError(f"{name} is not installed: run `pip install {name}`")


@contextlib.contextmanager
def blaming(engine: str) -> Iterator[None]:
    """The peers' exceptions share no base but Exception."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or engine not in PEERS:
            raise
        raise ResourceError(f"{engine} cannot run the model: {str(error).strip()}") from None


def onnxruntime_session(
    model: Path | bytes, threads: int | None, optimise: bool = True, folder: Path | None = None
) -> Any:
    """`folder` is where a model given as bytes keeps its external data."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the import itself would start it
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = thread_count(threads)
    settings.log_severity_level = 4  # its errors are raised as well as logged
    if not optimise:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if folder is not None:
        settings.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    return onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"], enable_fallback=False)


def _onnxruntime(job: Job, onnx: Path | bytes) -> Run:
    session = onnxruntime_session(onnx, job.threads)
    return lambda feeds: session.run(None, feeds)


def _openvino(job: Job, onnx: Path | bytes) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # so that it uses its silent stand-in
    import openvino

    core = openvino.Core()
    model = core.read_model(onnx)
    shapes = {name: [size if isinstance(size, int) else -1 for size in shape] for name, shape in job.shapes.items()}
    if shapes := {name: shapes[name] for port in model.inputs for name in port.get_names() if name in shapes}:
        model.reshape({name: openvino.PartialShape(shape) for name, shape in shapes.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # it would choose bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": thread_count(job.threads),
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).to_tuple())


def afresh(model: Model) -> Run:
    """Returns a run that starts from a new state each time, if the model keeps one."""
    return (lambda feeds: model.run(feeds, state=model.new_state())) if len(model.new_state()) else model.run


def _tilewright(job: Job) -> Run:
    return afresh(job.compile())


def loaders(job: Job, engines: Iterable[str]) -> dict[str, Callable[[], Run]]:
    peers = {"onnxruntime": _onnxruntime, "openvino": _openvino}
    return {
        engine: functools.partial(peers[engine], job, job.onnx.for_peers())
        if engine in peers
        else functools.partial(_tilewright, job)
        for engine in engines
    }
