"""A lower precision that the user has asked for: calibrating it, applying it, and measuring what it costs."""

from __future__ import annotations

import copy
import functools
import math
import pickle
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from tilewright.driver import notices
from tilewright.driver.build import Build
from tilewright.errors import InputError
from tilewright.ir import builder
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, INT64
from tilewright.ir.graph import Graph, Node
from tilewright.ir.program import Program, dense_port
from tilewright.passes.pipeline import Pass, run_passes
from tilewright.passes.quantize.fed_products import round_attention
from tilewright.passes.quantize.int4 import Int4Rounding
from tilewright.passes.quantize.int8 import ChannelStatistics, Quantizer, with_statistics
from tilewright.passes.quantize.layers import Layer, Rounding, layers_in, to_16_bits, with_rounding
from tilewright.passes.quantize.sensitivity import in_groups, sensitive_layers
from tilewright.passes.state.start import with_start_feeds
from tilewright.runtime.dlpack import readable_array
from tilewright.runtime.randomness import RepeatingSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.target import Target

Feeds = Mapping[str, Any]
NAMES = ("f32", "bf16", "f16", "int8", "int4")
MAX_LISTED_LAYERS = 10
MAX_SENSITIVITY_FEEDS = 4  # each is run once for every group of layers
_SELECTOR = "the layers to round"  # the name of the extra input that numbers the group of layers to round
_NO_GROUP = -1


@dataclass(frozen=True)
class LayerError:
    """The error that one node of the model causes by itself."""

    name: str
    operator: str
    error: float


@dataclass(frozen=True)
class Accuracy:
    """How far a model in low precision is from the same model in float32. It prints as a table.

    Each error is relative: the L2 norm of the difference, over that of the float32 result. `outputs` maps each output's
    name to its error. `layers` lists, worst first, the largest such error when that layer alone is in low precision.
    """

    outputs: dict[str, float]
    layers: tuple[LayerError, ...]

    def __str__(self) -> str:
        lines = [f"{error:8.2e}  in the output {name!r}" for name, error in self.outputs.items()]
        squares = sum(layer.error**2 for layer in self.layers) or 1  # independent errors add as squares
        lines += [
            f"{layer.error:8.2e}  {layer.error**2 / squares:4.0%} from {layer.operator} node {layer.name!r}"
            for layer in self.layers[:MAX_LISTED_LAYERS]
        ]
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Precision:
    """A precision by name, with the feeds that calibrate it if it is int8."""

    name: str = "f32"
    calibration: tuple[Feeds, ...] = ()

    @staticmethod
    def of(name: object, calibration: object = None) -> Precision:
        """Checks the `precision` and `calibration` arguments as a user gave them."""
        if not isinstance(name, str) or name not in NAMES:
            raise InputError(f"the precision must be one of {', '.join(NAMES)}, not {name!r}")
        if calibration is not None and name != "int8":
            raise InputError(f"calibration is for the precision int8, not {name}")
        return Precision(name, () if calibration is None else several_feeds(calibration, "calibration"))

    @functools.cached_property
    def key(self) -> str:
        """A hash of the name and the calibration feeds, for the cache of compiled models."""
        digest = xxhash.xxh3_128(self.name.encode())
        for feeds in self.calibration:
            digest.update(pickle.dumps(feeds))
        return digest.hexdigest()

    def applied(self, program: Program, target: Target, pinned: Collection[str]) -> Program:
        """Returns the program with its layers rounded. The `pinned` inputs are compiled into it already."""
        if self.name == "f32":
            return program
        return self._rounded(program, self._rounding(program, target, pinned), target)

    def accuracy(self, program: Program, target: Target, pinned: Collection[str], feeds: Sequence[Feeds]) -> Accuracy:
        """Runs the feeds in float32, in this precision, and with each layer alone in this precision."""
        rounding = self._rounding(program, target, pinned)
        layers = list(layers_in(program.graph))
        groups = [[layer] for layer in layers]
        exact, errors_alone = _errors_by_group(program, rounding, groups, target, pinned, feeds)
        run_rounded = _runner(self._rounded(program, rounding, target), target, pinned)
        errors = _relative_errors(map(run_rounded, feeds), exact)
        layer_errors = []
        for layer, error in zip(layers, errors_alone, strict=True):
            if error != 0:
                name, operator = layer.node.origins[-1][:2] if layer.node.origins else ("", "")
                layer_errors.append(LayerError(name, operator, error))
        outputs = {program.outputs[position].name: error for position, error in errors.items()}
        return Accuracy(outputs, tuple(sorted(layer_errors, key=lambda layer: -layer.error)))

    def _rounded(self, program: Program, rounding: Rounding, target: Target) -> Program:
        passes: list[Pass] = [functools.partial(with_rounding, rounding=rounding)]
        if isinstance(rounding, Int4Rounding):
            passes.append(rounding.with_tables_rounded)
        if self.name == "bf16":
            passes.append(functools.partial(round_attention, target=target))
        return replace(program, graph=run_passes(program.graph, passes))

    def _rounding(self, program: Program, target: Target, pinned: Collection[str]) -> Rounding:
        if self.name == "f16" and not target.gpu:
            raise InputError("the precision f16 is for GPUs: on a CPU use bf16, or else the target cuda or opencl")
        if self.name == "int4":
            return Int4Rounding()
        if self.name != "int8":
            return functools.partial(to_16_bits, FLOAT16 if self.name == "f16" else BFLOAT16, target)
        quantize = Quantizer(target, self._calibrate(program, target, pinned))
        if not self.calibration:
            return quantize
        groups = in_groups(list(layers_in(program.graph)))
        feeds = random.Random(0).sample(self.calibration, min(len(self.calibration), MAX_SENSITIVITY_FEEDS))

        def measure() -> list[float]:
            _, errors = _errors_by_group(program, quantize, groups, target, pinned, feeds)
            return errors

        sensitive = sensitive_layers(groups, measure)
        return lambda layer, x, w: None if layer.node in sensitive else quantize(layer, x, w)

    def _calibrate(self, program: Program, target: Target, pinned: Collection[str]) -> dict[Node, ChannelStatistics]:
        layers = list(layers_in(program.graph))
        if not self.calibration and any(layer.has_taps for layer in layers):
            notices.warn("convolutions stay in float32, as int8 needs calibration for them")
        if not layers or not self.calibration:
            return {}
        graph = with_statistics(program.graph, layers)
        ports = tuple(dense_port(str(n), tensor) for n, tensor in enumerate(graph.outputs))
        run = _runner(replace(program, graph=graph, outputs=ports), target, pinned)
        try:
            runs = list(map(run, self.calibration))
        except InputError as error:
            raise InputError(f"in the calibration feeds: {error}") from None
        statistics = {}
        count = len(ChannelStatistics._fields)
        for i, layer in enumerate(layers):
            of_layer = ChannelStatistics.over([outputs[count * i : count * (i + 1)] for outputs in runs])
            if not np.isfinite(of_layer).all():
                where = ", ".join(map(str, layer.node.origins))
                raise InputError(f"the calibration feeds give no finite range to the data of {where}")
            statistics[layer.node] = of_layer
        return statistics


def several_feeds(given: object, what: str) -> tuple[Feeds, ...]:
    """Returns copies of one dict of feeds or of several, so that later changes to the caller's arrays do not matter."""
    listed = []
    if isinstance(given, Mapping):
        listed = [given]
    elif isinstance(given, Iterable):
        listed = list(given)
    if not listed or not all(isinstance(feeds, Mapping) for feeds in listed):
        raise InputError(f"{what} must be a list of one or more feeds, each a dict from input names to arrays")

    def copied(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(copied, x))
        if hasattr(x, "__dlpack__"):
            return np.array(x if isinstance(x, np.ndarray) else readable_array(x))
        return copy.deepcopy(x)

    try:
        return tuple({name: copied(x) for name, x in feeds.items()} for feeds in listed)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"an array in {what} cannot be read: {error}") from None


def _errors_by_group(
    program: Program,
    rounding: Rounding,
    groups: Sequence[Sequence[Layer]],
    target: Target,
    pinned: Collection[str],
    feeds: Sequence[Feeds],
) -> tuple[list[list[Any]], list[float]]:
    """Returns the outputs in float32, and for each group the error in the worst output when it alone is rounded.

    One compiled model serves all the groups: an extra input selects the group on each run.
    """
    selector = builder.placeholder(_SELECTOR, (), INT64)
    graph = Graph((*program.graph.inputs, selector), program.graph.outputs, program.graph.effects)
    inputs = (*program.inputs, dense_port(_SELECTOR, selector))
    selectable = replace(program, graph=with_rounding(graph, rounding, selector, groups), inputs=inputs)
    run = _runner(selectable, target, pinned)

    def outputs(group: int) -> Iterator[list[Any]]:
        return (run({**one, _SELECTOR: np.int64(group)}) for one in feeds)

    exact = list(outputs(_NO_GROUP))
    errors = [max(_relative_errors(outputs(group), exact).values(), default=0.0) for group in range(len(groups))]
    return exact, errors


def _runner(program: Program, target: Target, pinned: Collection[str]) -> Callable[[Feeds], list[Any]]:
    """Compiles for this CPU, whatever the target. Every run draws the same random numbers, so runs can be compared."""
    runner = Runner(Build(program, parse_target("cpu", target.threads)).executable(), random=RepeatingSource())

    def run(feeds: Feeds) -> list[Any]:
        return runner.run(with_start_feeds(program, {name: x for name, x in feeds.items() if name not in pinned}))

    return run


def _relative_errors(runs: Iterator[list[Any]], exact: Sequence[list[Any]]) -> dict[int, float]:
    """Returns the error over all the runs of each output that is an array of numbers, by the output's position."""
    squared_errors: dict[int, float] = defaultdict(float)
    squared_norms: dict[int, float] = defaultdict(float)
    for outputs, references in zip(runs, exact, strict=True):
        for position, (output, reference) in enumerate(zip(outputs, references, strict=True)):
            if not isinstance(reference, np.ndarray) or reference.dtype == object:
                continue
            expected = reference.astype(np.float64)
            is_finite = np.isfinite(expected)
            squared_norms[position] += np.square(expected[is_finite]).sum()
            if output.shape == expected.shape:
                squared_errors[position] += np.square(output.astype(np.float64)[is_finite] - expected[is_finite]).sum()
            else:
                squared_errors[position] += math.inf
    return {position: math.sqrt(error / (squared_norms[position] or 1)) for position, error in squared_errors.items()}
