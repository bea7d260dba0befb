"""A TFLite model as a program: its inputs, weights, state and outputs, by the names that its user knows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.interface import Request, distinct_names, input_tensor, requested_ports
from tilewright.frontends.tensorflow.ends import Shape, narrowed, plain
from tilewright.frontends.tensorflow.framework import Choice
from tilewright.frontends.tflite.model import COMPLEX, Model, Operator, Subgraph, TensorInfo
from tilewright.frontends.tflite.pruning import needed_operators
from tilewright.frontends.tflite.state import start_variables
from tilewright.frontends.tflite.translator import Translator, refuse_missing_operators
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir import builder
from tilewright.ir.graph import Graph, Tensor
from tilewright.ir.program import Port, Program, dense_port


@dataclass(frozen=True)
class ModelPart:
    """The part of a model that its user chose."""

    model: Model
    main: Subgraph
    operators: Sequence[Operator]
    inputs: Mapping[Port, int]  # each with the position of its tensor
    outputs: Mapping[Port, int]  # with no shapes


def chosen_part(model: Model, choice: Choice) -> ModelPart:
    has_signature = bool(model.signatures) or choice.signature is not None
    signature = model.signatures[choice.among(model.signatures)] if has_signature else None
    main = model.subgraphs[signature.subgraph if signature else 0]
    inputs = _chosen("inputs", main, _own(main, main.inputs, signature.inputs if signature else {}), choice.inputs)
    outputs = _chosen("outputs", main, _own(main, main.outputs, signature.outputs if signature else {}), choice.outputs)
    if not outputs:
        raise InputError("outputs must name at least one tensor")
    operators = needed_operators(model, main, inputs.values(), outputs.values())
    refuse_missing_operators(model, main, operators)

    declared = {name: _declared_shape(main.tensors[n], name in choice.shapes) for name, n in inputs.items()}
    shapes = narrowed(declared, choice.shapes)
    output_names = distinct_names([*inputs, *outputs])[len(inputs) :]
    return ModelPart(
        model,
        main,
        operators,
        {_port(name, main.tensors[n], shapes[name]): n for name, n in inputs.items()},
        {_port(name, main.tensors[n], None): n for name, n in zip(output_names, outputs.values(), strict=True)},
    )


def _own(main: Subgraph, positions: Sequence[int], signature: Mapping[str, int]) -> dict[str, int]:
    """Names the inputs or the outputs of a subgraph, in its order. A signature may give one tensor two names."""
    named = [
        (name, position)
        for position in dict.fromkeys(positions)
        for name in [name for name, n in signature.items() if n == position] or [plain(main.tensors[position].name)]
    ]
    return dict(zip(distinct_names([name for name, _ in named]), (position for _, position in named), strict=True))


def _chosen(role: str, main: Subgraph, own: Mapping[str, int], names: Sequence[str] | None) -> dict[str, int]:
    if names is None:
        return dict(own)
    positions = {info.name: position for position, info in enumerate(main.tensors)}
    known = {plain(name): position for name, position in positions.items()} | positions | dict(own)
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"there is no tensor named {unknown[0]!r}: the model's own {role} are {list(own)}")
    return {plain(name): known[name] for name in names}


def _declared_shape(info: TensorInfo, is_given: bool) -> Shape | None:
    """Older files write a scalar as newer ones write an unknown rank."""
    return () if info.open_shape is None and not is_given else info.open_shape


def _port(name: str, info: TensorInfo, shape: Shape | None) -> Port:
    if info.dtype is COMPLEX:
        raise UnsupportedError(f"an input or an output cannot be complex, as {name!r} is")
    if shape is None:
        return Port(name, info.dtype, None)
    return Port(name, info.dtype, tuple(f"{name}.{axis}" if size is None else size for axis, size in enumerate(shape)))


def import_part(part: ModelPart, request: Request) -> Program:
    declared = requested_ports(list(part.inputs), request)
    ports = [port for port in declared if port.name not in request.pinned]
    with builder.scope() as scope:
        translator = Translator(part.model, ports, open_weights=request.open_weights)
        planned = planned_sizes(ports, request.typical)
        inputs = {port.name: input_tensor(port, planned) for port in ports}
        given = inputs | {name: translator.tensorflow.stored(array) for name, array in request.pinned.items()}
        states = start_variables(translator, part.main, part.operators, [p.name for p in (*declared, *part.outputs)])
        arguments = {position: given[port.name] for port, position in part.inputs.items()}
        with translator.tensorflow.blaming_guesses():
            values = translator.run(part.main, part.operators, arguments)
        results = {port.name: translator.value(part.main, values, n) for port, n in part.outputs.items()}
    outputs = {name: result for name, result in results.items() if isinstance(result, Tensor)}
    if len(outputs) < len(results):
        raise ModelError("an output must be a tensor, and not a resource or a list")
    outputs |= {state.pair.output: translator.resources.read(state.variable) for state in states}
    names = {value: plain(part.main.tensors[n].name) for n, value in values.items() if isinstance(value, Tensor)}
    ends = {*inputs.values(), *outputs.values(), *translator.weights}
    return Program(
        Graph((*inputs.values(), *(state.input for state in states)), tuple(outputs.values()), tuple(scope.effects)),
        (*ports, *(dense_port(state.pair.input, state.input) for state in states)),
        tuple(dense_port(name, tensor) for name, tensor in outputs.items()),
        tuple(translator.tensorflow.strings.strings),
        names={tensor: name for tensor, name in names.items() if tensor not in ends and name not in outputs},
        weights=translator.weights,
        state_pairs=tuple(state.pair for state in states),
    )
