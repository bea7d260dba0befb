"""`compile` and `load`, and the model that they return."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import onnx

from tilewright.api.graph import ModelGraph, by_name, described
from tilewright.api.state import State
from tilewright.api.symbolic.custom import custom_operators
from tilewright.api.te.schedule import GraphSchedule, scheduled
from tilewright.driver.by_hand import ByHand
from tilewright.driver.compiler import Compiler
from tilewright.driver.export.folder import export
from tilewright.driver.loaded import Loaded
from tilewright.driver.precision import Accuracy, Feeds, Precision, several_feeds
from tilewright.driver.records import RecordsPath
from tilewright.driver.variants import Variants, without_feeds
from tilewright.errors import InputError, ScheduleError
from tilewright.frontends.graph_source import GraphSource
from tilewright.frontends.interface import Request, Shapes, checked_request
from tilewright.frontends.opening import source_of
from tilewright.frontends.state_names import StateNames
from tilewright.frontends.typical_sizes import Typical, checked_typical, dynamic_sizes, require_known_names
from tilewright.ir.program import Port
from tilewright.runtime import measure, saved
from tilewright.runtime.files import path_of, refuse_overwriting
from tilewright.runtime.randomness import checked_seed
from tilewright.runtime.runner import Runner
from tilewright.runtime.state import StateStore
from tilewright.runtime.targets import parse_target
from tilewright.runtime.threads import Threads
from tilewright.tuning.tasks import TaskSchedule

OnnxModel = str | os.PathLike[str] | bytes | onnx.ModelProto
ModelSource = OnnxModel | ModelGraph
Operators = Mapping[str, Callable[..., Any]]
FilePath = str | os.PathLike[str]


class Tuned(NamedTuple):
    """How much of a model its tuning records cover.

    Attributes:
        matched: The number of distinct kernels that the records have a choice for.
        kernels: The number of distinct kernels in the model.
    """

    matched: int
    kernels: int


class Model:
    """A compiled model, from `compile` or `load`. Several threads may call it at once, and it can be pickled.

    Attributes:
        inputs: A `ValueInfo` for each input, in order.
        outputs: A `ValueInfo` for each output, in order.
        tuned: A `Tuned`, which says how many of its kernels the tuning records cover.

    Example:
        >>> x = te.placeholder((3,), name="x")
        >>> model = tw.compile(te.graph([x], [ops.relu(x)]))
        >>> model.inputs
        [ValueInfo(name='x', dtype=dtype('float32'), shape=(3,))]
    """

    def __init__(self, variants: Variants | Loaded) -> None:
        self._variants = variants
        # A model with no defaults and no state has one runner for all feeds, which saves a search on each call.
        self._only_runner = None if variants.defaults or variants.states else variants.usual
        self.inputs = list(map(described, variants.inputs))
        self.outputs = list(map(described, variants.outputs))
        self.tuned = Tuned(sum(variants.tuned), len(variants.tuned))

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._variants,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        """Code and weights never change, so a copy shares them. The two take turns at one sequence of random draws."""
        return Model(self._variants)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(repr(value.name) for value in values) for values in (self.inputs, self.outputs))
        return f"<tilewright model: {inputs} -> {outputs}>"

    def new_state(self, values: Mapping[str, Any] | None = None) -> State:
        """Makes a state for `run` to carry from call to call. That of a model with no state is empty.

        Args:
            values: Arrays to start with, by name. The others start as zeros with each growing axis empty, or as the
                values that the model stores for them.

        Example:
            state = model.new_state()
            (logits,) = model.run({"input_ids": prompt}, state=state)
        """
        if not isinstance(values, Mapping | State | None):
            raise InputError(f"a state's values must be a dict by name, not {type(values).__name__}")
        state = State(self._variants.stateful())
        for name, array in dict(values or {}).items():
            state[name] = array
        return state

    def run(
        self, feeds: Mapping[str, Any], out: Sequence[Any] | None = None, *, state: State | None = None
    ) -> list[Any]:
        """Runs the model.

        Args:
            feeds: An array for each input, by name. It may be anything with `__dlpack__`, and must have the input's
                element type.
            out: Arrays to write the outputs into. By default each call returns new ones.
            state: From `new_state`, for a model that keeps one. A call updates it, unless the call fails.

        Returns:
            A list of the outputs, in the graph's order.

        Example:
            >>> model.run({"x": np.float32([-1, 0, 2])})
            [array([0., 0., 2.], dtype=float32)]
        """
        if self._only_runner is not None and state is None:
            try:
                return self._only_runner.run(feeds, out)
            except InputError as error:
                return self._variants.run_specialised(feeds, lambda runner, rest: runner.run(rest, out), error)
        if state is None and self._variants.states:
            raise InputError(
                f"the model keeps state between calls, such as {self._variants.states[0].name!r}: make one with "
                "`state = model.new_state()`, and pass it to each call, as in `model.run(feeds, state=state)`"
            )
        return self._run(feeds, out, state, commits=True)

    def _run(
        self, feeds: Mapping[str, Any], out: Sequence[Any] | None, state: State | None, *, commits: bool
    ) -> list[Any]:
        """With no `state`, a model that keeps one starts afresh."""

        def run(runner: Runner, rest: Mapping[str, Any]) -> list[Any]:
            with _lent(state, runner, commits=commits) as store:
                return runner.run(rest, out, state=store)

        try:
            return run(*self._variants.select(feeds))
        except InputError as error:
            return self._variants.run_specialised(feeds, run, error)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Runs the model as a function.

        Args:
            *positional: Inputs, in the model's order.
            **named: Inputs, by name, and the `state` of a model that keeps one.

        Returns:
            The one output, or a tuple of several.

        Example:
            >>> model(np.float32([-1, 0, 2]))
            array([0., 0., 2.], dtype=float32)
        """
        names = [value.name for value in self.inputs]
        state = named.pop("state") if isinstance(named.get("state"), State) else None
        outputs = self.run(by_name("model", names, positional, named, InputError), state=state)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def profile(self, feeds: Mapping[str, Any], *, state: State | None = None) -> measure.Profile:
        """Times each kernel.

        Args:
            feeds: The inputs to run on, as for `run`.
            state: What each call starts from, by default a new state. It is left as it is.

        Returns:
            A `Profile` of the kernels in running order, with the nodes that each came from. It prints as a table.

        Example:
            slowest = max(model.profile(feeds), key=lambda kernel: kernel.seconds)
        """
        runner, rest = self._variants.select(feeds)
        with _lent(state, runner, commits=False) as store:
            return measure.profile(runner, rest, state=store)

    def benchmark(self, feeds: Mapping[str, Any], *, state: State | None = None) -> measure.Benchmark:
        """Times about a second of calls to `run`, and warns if the machine is too noisy.

        Args:
            feeds: The inputs to run on, as for `run`.
            state: What each call starts from, by default a new state. It is left as it is.

        Returns:
            A `Benchmark` of the latency.

        Example:
            seconds = model.benchmark(feeds).median
        """
        if state is None and not self._variants.states:
            latency = measure.benchmark(lambda: self.run(feeds))
        else:
            start = self.new_state() if state is None else state
            latency = measure.benchmark(lambda: self._run(feeds, None, start, commits=False))
        if noise := measure.noise_in(latency):
            warnings.warn(noise, stacklevel=2)
        return latency

    def accuracy(self, feeds: Feeds | Iterable[Feeds] | None = None) -> Accuracy:
        """Measures the error that compiling with a lower `precision` has caused.

        Args:
            feeds: One dict of inputs, or several, to compare on. The default is those given as `calibration`.

        Returns:
            An `Accuracy`, with the error in each output and the layers that cause it. It prints as a table.

        Example:
            print(tw.compile("model.onnx", precision="int8", calibration=samples).accuracy())
        """
        compiler, request = self._variants.origin()
        if compiler.precision.name == "f32":
            raise InputError("the model has its own precision: compile it with precision='bf16' or 'int8' to compare")
        with without_feeds():
            given = compiler.precision.calibration if feeds is None else feeds
            listed = several_feeds(given, "what accuracy is measured on")
            overridden = sorted(self._variants.defaults & {name for one in listed for name in one})
            return compiler.accuracy(dataclasses.replace(request, overridden=overridden), listed)

    def source(self, stage: str = "asm") -> str:
        """Returns the model as text, at one stage of compilation.

        Args:
            stage: "graph", "schedule", "loops", "llvm" or "asm"; for a GPU's kernels, "cuda" or "opencl".

        Example:
            >>> "def kernel0(" in model.source("loops")
            True
        """
        return source_text(*self._variants.origin(), stage)

    def save(self, path: FilePath, targets: Sequence[str] | None = None) -> None:
        """Writes the code and the weights to one file, for `load`.

        Args:
            path: The file to write, by convention ending in `.twm`.
            targets: Targets to include code for, of which `load` takes the best that can run. The default is the
                model's own.

        Example:
            model.save("model.twm", targets=["haswell", "x86-64"])
        """
        path = path_of(path)
        if targets is not None and not (isinstance(targets, list | tuple) and targets):
            raise InputError(f"targets must be a list of one or more, such as ['haswell', 'x86-64'], not {targets!r}")
        refuse_overwriting("saving", path, self._variants.files)
        saved.refuse_other_file(path)
        with without_feeds():
            saved.save(path, self._variants.executables(targets))

    def export(self, folder: FilePath, name: str = "model") -> None:
        """Writes a folder in which `make` builds the model as a library for C and C++ programs.

        Args:
            folder: The folder to write.
            name: The prefix of the library's functions.

        Example:
            model.export("out/", name="resnet50")
        """
        with without_feeds():
            export(*self._variants.origin(), path_of(folder), name)


def _lent(state: State | None, runner: Runner, *, commits: bool) -> AbstractContextManager[StateStore | None]:
    if not isinstance(state, State | None):
        raise InputError(f"state must come from the model's `new_state`, but is a {type(state).__name__}")
    return nullcontext() if state is None else state._lent_to(runner, commits=commits)


def compile(
    model: ModelSource,
    shapes: Shapes | None = None,
    *,
    typical: Typical | None = None,
    target: str = "cpu",
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    threading: str = "pool",
    outputs: Sequence[str] | None = None,
    state: StateNames | None = None,
    ops: Operators | None = None,
    debug: bool = False,
    precision: str = "f32",
    calibration: Iterable[Feeds] | None = None,
    records: RecordsPath = None,
    schedule: GraphSchedule | Sequence[TaskSchedule] | None = None,
    seed: int | None = None,
) -> Model:
    """Compiles a model to native code, or takes the result from the cache.

    Args:
        model: A `Graph`, ONNX as bytes or a `ModelProto`, or a path. The file may be ONNX, PyTorch's .pt2, an MXNet
            checkpoint, or in any format that `from_tensorflow` takes.
        shapes: The shapes of some inputs, by name. A number fixes a size, and a string names a dynamic one.
        typical: The values to plan dynamic sizes for, such as `{"height": [320, 1280]}`. Every other value works too.
        target: "cpu" for this processor, the name of another, or "llvm -mtriple=... -mcpu=..."; "cuda" or "opencl" for
            this machine's GPU, or "cuda:sm_90" and the like for another.
        threads: How many threads to run on. The default is one for each of `cores`, or else `TILEWRIGHT_NUM_THREADS`,
            or else one for each core that this process may use.
        cores: The cores to pin the threads to. `TILEWRIGHT_BIND_THREADS=1` chooses some.
        threading: "pool" for tilewright's own threads, or "openmp" for those of the process's OpenMP runtime.
        outputs: The names of any values in the graph, to return instead of the model's own outputs.
        state: Inputs to keep between calls, each with the output that replaces it, such as `{"past.*": "present.*"}`.
            One `*` in each name stands for the same text. See `Model.new_state`.
        ops: Custom operators. For each "domain::Name", a function from `te` tensors and attributes to `te` tensors.
        debug: Whether to check every read and write as the model runs.
        precision: "f32" keeps the model's own precision. "bf16", "int8", "int4" and on a GPU "f16" lower that of
            its matrix products and convolutions; see `Model.accuracy`.
        calibration: Typical feeds, from which "int8" finds the scales for the inputs of convolutions.
        records: A file of tuning records, to apply instead of the user's own.
        schedule: A `te.Schedule` of the whole graph, to use in place of the default. Or a list of schedules from
            `Task.schedule`: every kernel like one of those takes it, and the others keep their defaults.
        seed: Makes the random operators that have no seed of their own repeat from process to process. Each run still
            draws new values.

    Returns:
        A `Model`.

    Example:
        model = tw.compile("resnet50.onnx", {"pixel_values": ("batch", 3, 224, 224)}, threads=4)
        logits = model(images)
    """
    checked_threads = Threads.of(threads, cores, threading)
    checked_precision = Precision.of(precision, calibration)
    seed = checked_seed(seed)
    whole, of_kernels = _sorted_schedules(schedule)
    compiler, request = prepare(
        model,
        shapes,
        target,
        checked_threads,
        outputs,
        debug,
        state=state,
        ops=ops,
        schedule=whole,
        precision=checked_precision,
    )
    if typical and whole is not None:
        raise InputError("a schedule by hand leaves nothing for typical sizes to decide: give one or the other")
    request = dataclasses.replace(request, typical=checked_typical(typical))
    if of_kernels:
        compiler = dataclasses.replace(compiler, by_hand=ByHand.of(of_kernels, request, compiler.target))
    return compiled(dataclasses.replace(compiler, seed=seed), request, records)


def load(
    path: FilePath,
    *,
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    threading: str = "pool",
    mmap: bool = False,
    seed: int | None = None,
) -> Model:
    """Opens a saved model, and compiles nothing. The file is executable code, so load only what you trust.

    Args:
        path: A file that `Model.save` wrote.
        threads: As for `compile`, but by default no more than the model was compiled for.
        cores: As for `compile`.
        threading: As for `compile`.
        mmap: Whether to map the weights, so that processes share them. The file must then not be written to while the
            model lives. By default the model owns its memory, and no longer needs the file.
        seed: A seed for random operators, in place of any that the model was compiled with.

    Returns:
        A `Model`.

    Example:
        model = tw.load("resnet50.twm", threads=2)
    """
    return Model(Loaded(path_of(path), threads, cores, threading, mapped=bool(mmap), seed=checked_seed(seed)))


def _sorted_schedules(schedule: object) -> tuple[GraphSchedule | None, Sequence[TaskSchedule]]:
    """Returns what `schedule=` gives: a schedule of the whole graph, or those of some kernels."""
    if schedule is None or isinstance(schedule, GraphSchedule):
        return schedule, []
    listed: Sequence[Any] = schedule if isinstance(schedule, list | tuple) else [schedule]
    if strays := [type(one).__name__ for one in listed if not isinstance(one, TaskSchedule)]:
        raise InputError(f"schedule must be a te.Schedule, or a list of those from Task.schedule, not {strays[0]}")
    return None, listed


def compiled(compiler: Compiler, request: Request, records: RecordsPath) -> Model:
    """Returns the model with the records applied."""
    if compiler.scheduler is None:
        compiler = compiler.with_records(records)
    elif records is not None:
        raise InputError("a schedule by hand leaves nothing for records to decide: give one or the other")
    variants = Variants(compiler, request)
    states = [Port(port.name, port.dtype, port.shape) for port in variants.states]
    require_known_names(request.typical, dynamic_sizes([*variants.inputs, *states]))
    return Model(variants)


def prepare(
    model: ModelSource,
    shapes: Shapes | None,
    target: str,
    threads: Threads | int | None,
    outputs: Sequence[str] | None,
    debug: bool,
    *,
    state: StateNames | None = None,
    ops: Operators | None = None,
    schedule: GraphSchedule | None = None,
    precision: Precision | None = None,
) -> tuple[Compiler, Request]:
    """Checks the options of `compile`, and returns a compiler for the model and the request to give it."""
    if not isinstance(threads, Threads):
        threads = Threads.of(threads)
    request = checked_request(shapes, outputs, state)
    options = (parse_target(target, threads.count), threads, bool(debug))
    if ops and isinstance(model, ModelGraph):
        raise InputError("a graph's operators are defined already: give ops to from_onnx")
    if schedule is None:
        source = (
            GraphSource(model._program) if isinstance(model, ModelGraph) else source_of(model, custom_operators(ops))
        )
        return Compiler(source, *options, precision=precision or Precision()), request
    if schedule.graph is not model:
        raise ScheduleError("the schedule was made for another graph")
    if request != Request() or (precision and precision.name != "f32"):
        raise InputError(
            "a schedule is for a graph as it stands, so it cannot go with shapes or outputs, a state or a precision"
        )
    program, scheduler = scheduled(schedule)
    return Compiler(GraphSource(program), *options, scheduler), request


def source_text(compiler: Compiler, request: Request, stage: str) -> str:
    with without_feeds():
        return compiler.build(request).text(stage)
