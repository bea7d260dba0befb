"""A lower precision that the user has asked for: calibrating it, applying it, and measuring what it costs."""

from __future__ import annotations

import copy
import functools
import math
import pickle
import random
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
from tilewright.passes.pipeline import run_passes
from tilewright.passes.quantize.int8 import Quantizer, Statistics, with_statistics
from tilewright.passes.quantize.layers import Layer, Rounding, layers_in, to_16_bits, with_rounding
from tilewright.passes.quantize.sensitivity import in_groups, sensitive_layers
from tilewright.runtime.dlpack import readable_array
from tilewright.runtime.randomness import RepeatingSource
from tilewright.runtime.runner import Runner
from tilewright.runtime.targets import parse_target
from tilewright.target import Target

Feeds = Mapping[str, Any]
NAMES = ("f32", "bf16", "f16", "int8")
MAX_LISTED_LAYERS = 10
PROBED_FEEDS = 4
_GROUP = "the layers to round"  # the name of an input


@dataclass(frozen=True)
class LayerError:
    name: str
    operator: str
    error: float


@dataclass(frozen=True)
class Accuracy:
    """Each error is the distance from float32's result, over that result's length. It prints as a table.

    `layers` has, from the worst, the error in the worst output when one layer alone is in the lower precision.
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
    name: str = "f32"
    calibration: tuple[Feeds, ...] = ()

    @staticmethod
    def of(name: object, calibration: object = None) -> Precision:
        if not isinstance(name, str) or name not in NAMES:
            raise InputError(f"the precision must be one of {', '.join(NAMES)}, not {name!r}")
        if calibration is not None and name != "int8":
            raise InputError(f"calibration is for the precision int8, not {name}")
        return Precision(name, () if calibration is None else several_feeds(calibration, "calibration"))

    @functools.cached_property
    def key(self) -> str:
        """Stands for it in the cache."""
        digest = xxhash.xxh3_128(self.name.encode())
        for feeds in self.calibration:
            digest.update(pickle.dumps(feeds))
        return digest.hexdigest()

    def applied(self, program: Program, target: Target, pinned: Collection[str]) -> Program:
        """The `pinned` inputs are compiled into the program already."""
        if self.name == "f32":
            return program
        return _rounded(program, self._rounding(program, target, pinned))

    def accuracy(self, program: Program, target: Target, pinned: Collection[str], feeds: Sequence[Feeds]) -> Accuracy:
        rule = self._rounding(program, target, pinned)
        groups = [[layer] for layer in layers_in(program.graph)]
        exact, alone = _probe(program, rule, groups, target, pinned, feeds)
        errors = _errors(map(_runner(_rounded(program, rule), target, pinned), feeds), exact)
        layers = []
        for (layer,), error in zip(groups, alone, strict=True):
            name, operator = layer.node.origins[-1][:2] if layer.node.origins else ("", "")
            layers += [LayerError(name, operator, error)] if error else []
        outputs = {program.outputs[n].name: error for n, error in errors.items()}
        return Accuracy(outputs, tuple(sorted(layers, key=lambda layer: -layer.error)))

    def _rounding(self, program: Program, target: Target, pinned: Collection[str]) -> Rounding:
        if self.name == "f16" and not target.gpu:
            raise InputError("the precision f16 is for GPUs: on a CPU use bf16, or else the target cuda or opencl")
        if self.name != "int8":
            return functools.partial(to_16_bits, FLOAT16 if self.name == "f16" else BFLOAT16, target)
        quantize = Quantizer(target, self._calibrate(program, target, pinned))
        if not self.calibration:
            return quantize
        groups = in_groups(list(layers_in(program.graph)))
        feeds = random.Random(0).sample(self.calibration, min(len(self.calibration), PROBED_FEEDS))
        spared = sensitive_layers(groups, lambda: _probe(program, quantize, groups, target, pinned, feeds)[1])
        return lambda layer, x, w: None if layer.node in spared else quantize(layer, x, w)

    def _calibrate(self, program: Program, target: Target, pinned: Collection[str]) -> dict[Node, Statistics]:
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
        found = {
            layer.node: Statistics.over([run[3 * n : 3 * n + 3] for run in runs]) for n, layer in enumerate(layers)
        }
        for node, seen in found.items():
            if not np.isfinite(seen).all():
                where = ", ".join(map(str, node.origins))
                raise InputError(f"the calibration feeds give no finite range to the data of {where}")
        return found


def several_feeds(given: object, what: str) -> tuple[Feeds, ...]:
    """Copies, which later changes to the caller's arrays cannot reach."""
    listed = [given] if isinstance(given, Mapping) else list(given) if isinstance(given, Iterable) else []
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


def _rounded(program: Program, rule: Rounding) -> Program:
    return replace(program, graph=run_passes(program.graph, [functools.partial(with_rounding, rounding=rule)]))


def _probe(
    program: Program,
    rule: Rounding,
    groups: Sequence[Sequence[Layer]],
    target: Target,
    pinned: Collection[str],
    feeds: Sequence[Feeds],
) -> tuple[list[list[Any]], list[float]]:
    """The outputs in float32, and for each group the error in the worst output when it alone is rounded."""
    only = builder.placeholder(_GROUP, (), INT64)
    switched = Graph((*program.graph.inputs, only), program.graph.outputs, program.graph.effects)
    inputs = (*program.inputs, dense_port(_GROUP, only))
    run = _runner(replace(program, graph=with_rounding(switched, rule, only, groups), inputs=inputs), target, pinned)

    def outputs(number: int) -> Iterator[list[Any]]:
        return (run({**one, _GROUP: np.int64(number)}) for one in feeds)

    exact = list(outputs(-1))
    return exact, [max(_errors(outputs(n), exact).values(), default=0.0) for n in range(len(groups))]


def _runner(program: Program, target: Target, pinned: Collection[str]) -> Callable[[Feeds], list[Any]]:
    """On this processor, whatever the model is compiled for. Every run draws alike, so that runs can be compared."""
    runner = Runner(Build(program, parse_target("cpu", target.threads)).executable(), random=RepeatingSource())
    return lambda feeds: runner.run({name: x for name, x in feeds.items() if name not in pinned})


def _errors(found: Iterator[list[Any]], exact: Sequence[list[Any]]) -> dict[int, float]:
    """For each output that is an array of numbers, over all the feeds together."""
    squares: dict[int, np.ndarray] = {}
    for outputs, references in zip(found, exact, strict=True):
        for n, (got, want) in enumerate(zip(outputs, references, strict=True)):
            if isinstance(want, np.ndarray) and want.dtype != object:
                kept = want.astype(np.float64)[is_finite := np.isfinite(want.astype(np.float64))]
                apart = (
                    np.square(got.astype(np.float64)[is_finite] - kept).sum() if got.shape == want.shape else math.inf
                )
                squares[n] = squares.get(n, 0) + np.array([apart, np.square(kept).sum()])
    return {n: math.sqrt(apart / (length or 1)) for n, (apart, length) in squares.items()}
