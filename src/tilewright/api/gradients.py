"""The public function `grad`, which checks names and hands the graph to `passes/autodiff`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from tilewright.api.graph import ModelGraph, rewritten
from tilewright.errors import InputError
from tilewright.ir import builder, scalar
from tilewright.ir import graph as ir
from tilewright.ir.expr import symbol, symbols_in
from tilewright.ir.graph import Tensor
from tilewright.ir.instantiate import as_shape, instantiate
from tilewright.ir.program import Program, dense_port
from tilewright.passes.autodiff.reverse import Tape
from tilewright.passes.autodiff.rules import rule_of
from tilewright.passes.simplify import simplify

MAX_LISTED = 20  # names in an error message


def grad(
    graph: ModelGraph,
    of: str | None = None,
    *,
    wrt: str | Sequence[str],
    value: bool = False,
    cotangent: str | None = None,
) -> ModelGraph:
    """Differentiates the sum of one output of a graph, in reverse mode.

    Args:
        graph: The graph to differentiate.
        of: The name of the output. The default is the first.
        wrt: The names of the inputs and weights to find gradients for.
        value: Whether to return `of` itself too, as the first output.
        cotangent: A name for a new input, with the shape of `of`, that weighs each element of the sum.

    Returns:
        A `Graph` with the same inputs, and an output `d_NAME` for each name in `wrt`.

    Example:
        >>> x = te.placeholder((3,), name="x")
        >>> squares = te.graph([x], [ops.multiply(x, x)])
        >>> tw.compile(tw.grad(squares, wrt="x"))(np.float32([1, 2, 3]))
        array([2., 4., 6.], dtype=float32)
    """
    if not isinstance(graph, ModelGraph):
        raise InputError(f"grad takes a graph, from from_onnx or te.graph, not {type(graph).__name__}")
    program = graph._program
    names = [wrt] if isinstance(wrt, str) else wrt
    program.require_plain("differentiated")
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names) or not names:
        raise InputError(f"wrt must be a list of one or more names, but is {wrt!r}")
    if len(set(names)) < len(names):
        raise InputError(f"a name is repeated in wrt: {names}")
    outputs = {port.name: tensor for port, tensor in zip(program.outputs, program.graph.outputs, strict=True)}
    inputs = {port.name: tensor for port, tensor in zip(program.inputs, program.graph.inputs, strict=True)}
    weights = program.used_weights()
    of = program.outputs[0].name if of is None else of
    _require_float(of, outputs, "output")
    for name in names:
        _require_float(name, weights | inputs, "input or weight")
    if cotangent is not None and (not isinstance(cotangent, str) or cotangent in weights | inputs):
        raise InputError(f"cotangent must be a name that no input or weight has, but is {cotangent!r}")

    chosen_weights = [name for name in names if name not in inputs]
    with builder.scope() as scope:
        # Weights go in as inputs, so that the tape sees the ones it is given, and never copies of them.
        with_weights_fed = program.with_weights_fed(list(weights)).graph
        given = [*inputs.values(), *weights.values()]
        forward = _renumbered(with_weights_fed, list(outputs).index(of))
        tape = Tape(forward, given, [(weights | inputs)[name] for name in names], functools.cache(rule_of))
        (result,) = tape.outputs
        extra = {} if cotangent is None else {cotangent: _cotangent(cotangent, result, list(inputs.values()))}
        seed = builder.compute(result.shape, lambda *_: scalar.const(1, result.dtype))
        gradients = tape.backward([as_shape(extra[cotangent], result.shape) if cotangent in extra else seed])
    results = [(f"d_{name}", gradient) for name, gradient in zip(names, gradients, strict=True)]
    if value:
        results.insert(0, (of, result))
    made = Program(
        ir.Graph((*inputs.values(), *extra.values()), tuple(tensor for _, tensor in results), tuple(scope.effects)),
        (*program.inputs, *(dense_port(*item) for item in extra.items())),
        tuple(dense_port(*item) for item in results),
        weights={tensor: name for name, tensor in weights.items()},
        defaults=tuple(dict.fromkeys([*program.defaults, *chosen_weights])),
    )
    return ModelGraph(rewritten(made, simplify))


def _require_float(name: str, known: dict[str, Tensor], kind: str) -> None:
    if not isinstance(name, str) or name not in known:
        listed = ", ".join(map(repr, list(known)[:MAX_LISTED]))
        if len(known) > MAX_LISTED:
            listed += ", ..."
        raise InputError(f"the graph has no {kind} named {name!r}, only {listed}")
    if not known[name].dtype.is_float:
        raise InputError(f"the {kind} {name!r} is {known[name].dtype}, and only floats have gradients")


def _renumbered(graph: ir.Graph, output: int) -> ir.Graph:
    """Returns the part of a graph that one output needs. Its inner sizes are renamed, so that no new one clashes."""
    graph = ir.Graph(graph.inputs, (graph.outputs[output],), graph.effects)
    with builder.scope() as scope:
        copies = instantiate(graph, {tensor: ("", tensor) for tensor in graph.inputs})
    return ir.Graph(graph.inputs, (copies[graph.outputs[0]],), tuple(scope.effects))


def _cotangent(name: str, result: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Returns the input that weighs `result`. A size that is not plainly an input's is dynamic, and is checked."""
    known = symbols_in(size for tensor in inputs for size in tensor.shape)
    shape = [
        size if isinstance(size, int) or size in known else symbol(f"{name}.{n}") for n, size in enumerate(result.shape)
    ]
    for axis, (size, wanted) in enumerate(zip(shape, result.shape, strict=True)):
        builder.require(
            scalar.eq(size, wanted), f"axis {axis} of the cotangent must have size {{}}, not {{}}", wanted, size
        )
    return builder.placeholder(name, shape, result.dtype)
