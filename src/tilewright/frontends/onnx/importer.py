"""Translates an ONNX model, node by node: through a handler, a function of the model, or the operator's own body."""

from __future__ import annotations

import functools
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.faults import translating, unsupported
from tilewright.frontends.interface import Request, requested_ports
from tilewright.frontends.onnx import microsoft, operators, values  # noqa: F401  (importing registers the handlers)
from tilewright.frontends.onnx.attributes import check_attribute_types
from tilewright.frontends.onnx.call import HANDLERS, OnnxCall
from tilewright.frontends.onnx.functions import Functions, operator_name, opsets_of
from tilewright.frontends.onnx.interface import declared_port
from tilewright.frontends.onnx.ordering import MAX_NESTING, given_names, label, needed_nodes
from tilewright.frontends.onnx.reader import TensorReader
from tilewright.frontends.onnx.values import OnnxValue
from tilewright.frontends.survey import Survey, surveyed
from tilewright.frontends.typical_sizes import planned_sizes
from tilewright.ir import builder
from tilewright.ir.dtypes import FLOAT32, STRING
from tilewright.ir.expr import TRUE, Expr, symbols_in
from tilewright.ir.graph import Graph, Origin, Tensor
from tilewright.ir.program import SIZES_GUESSED, NeedsFeeds, Port, Program
from tilewright.ir.strings import StringTable

# From a node's inputs and attributes to its outputs.
CustomOperator = Callable[[Sequence[Tensor | None], Mapping[str, Any]], Sequence[Tensor]]


def input_ports(model: onnx.ModelProto, request: Request) -> list[Port]:
    return requested_ports(_declared_inputs(model, request), request)


def _declared_inputs(model: onnx.ModelProto, request: Request) -> list[Port]:
    stored = set(default_names(model)) - set(request.overridden)
    ports = [declared_port(info.name, info.type) for info in model.graph.input if info.name not in stored]
    if len({port.name for port in ports}) < len(ports):
        raise ModelError(f"two inputs share a name: {[port.name for port in ports]}")
    return ports


def output_ports(model: onnx.ModelProto, request: Request) -> list[Port]:
    """As the model declares them, for one that cannot be imported until it is fed."""
    declared = {info.name: info.type for info in (*model.graph.value_info, *model.graph.input, *model.graph.output)}
    names = [info.name for info in model.graph.output] if request.outputs is None else request.outputs
    return [
        declared_port(name, declared[name])
        if name in declared and declared[name].WhichOneof("value")
        else Port(name, FLOAT32, None)
        for name in names
    ]


def default_names(model: onnx.ModelProto) -> list[str]:
    """The inputs that have a stored default."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return [info.name for info in model.graph.input if info.name in stored]


def import_model(
    model: onnx.ModelProto, reader: TensorReader, request: Request, custom: Mapping[str, CustomOperator] | None = None
) -> Program:
    declared = _declared_inputs(model, request)
    translate = functools.partial(_translate_model, model, reader, request, custom or {}, arrays={})
    return surveyed(declared, request, translate)


def _translate_model(
    model: onnx.ModelProto,
    reader: TensorReader,
    request: Request,
    custom: Mapping[str, CustomOperator],
    inputs: Sequence[Port],
    *,
    arrays: dict[str, np.ndarray],
    may_assume: bool,
    survey: Survey | None = None,
) -> Program:
    """`arrays` keeps the values of the model's initializers, so that a second import need not read them again."""
    ports = [port for port in inputs if port.name not in request.pinned]
    names = [info.name for info in model.graph.output] if request.outputs is None else list(request.outputs)
    if not names:
        raise ModelError("the model has no outputs")
    with builder.scope() as scope:
        importer = _OnnxImporter(model, reader, custom)
        importer.may_assume, importer.survey = may_assume, survey
        importer.refuse_unknown(model.graph, names, chosen=request.outputs is not None)
        if unranked := [port.name for port in ports if port.shape is None]:
            raise NeedsFeeds(ranks=unranked)
        planned = planned_sizes(ports, request.typical)
        received = [values.receive(port, planned) for port in ports]
        given = {port.name: value for port, (value, _) in zip(ports, received, strict=True)}
        given.update((name, importer.stored(array)) for name, array in request.pinned.items())
        stored = importer.initializers([proto for proto in model.graph.initializer if proto.name not in given], arrays)
        weights = _opened(stored) if request.open_weights else {}
        given.update(stored)
        importer.pinnable = {port.name for port in ports if port.tensor_count == 1}
        importer.dynamic_sizes = {
            size: (port.name, axis)
            for port in ports
            for axis, size in enumerate(port.shape or ())
            if isinstance(size, str) and port.name in importer.pinnable
        }
        try:
            sent = list(map(values.send, names, importer.graph(model.graph, given, names)))
        except ModelError:
            if importer.guessed:
                raise NeedsFeeds(sizes=importer.guessed) from None
            raise
    graph = Graph(
        tuple(t for _, tensors in received for t in tensors),
        tuple(t for _, tensors in sent for t in tensors),
        tuple(scope.effects),
    )
    return Program(
        graph, tuple(ports), tuple(port for port, _ in sent), tuple(importer.strings.strings), weights=weights
    )


def _opened(stored: Mapping[str, Tensor]) -> dict[Tensor, str]:
    """Makes weights of the stored tensors, but for those that serve as attributes: scalars, and short integer lists."""
    weights = {}
    for name, tensor in stored.items():
        if tensor.contents is None or (tensor.dtype.is_float and tensor.rank):
            tensor.contents, weights[tensor] = None, name
    return weights


@dataclass
class _Frame:
    """What names mean in the graph or function being translated."""

    values: ChainMap[str, OnnxValue | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    prefix: str | None = ""  # of the names of nodes; None inside an operator's own body, which keeps its origin


class _OnnxImporter:
    def __init__(self, model: onnx.ModelProto, reader: TensorReader, custom: Mapping[str, CustomOperator]) -> None:
        from tilewright.frontends.onnx import ml  # noqa: F401  (registers its handlers, which few programs need)

        self.strings = StringTable()
        self.pinnable: set[str] = set()
        self.dynamic_sizes: Mapping[str, tuple[str, int]] = {}
        self.may_assume = False
        self.survey: Survey | None = None  # in a trial import
        self.guessed: list[tuple[str, int]] = []
        self._reader, self._custom = reader, custom
        self._functions = Functions(model)
        self._frames = [_Frame(ChainMap(), opsets_of(model.opset_import))]

    def refuse_unknown(self, graph: onnx.GraphProto, outputs: Sequence[str], chosen: bool) -> None:
        given = given_names(graph)
        defined = given | {name for node in graph.node for name in node.output}
        if chosen and (missing := [name for name in outputs if name not in defined]):
            raise InputError(f"the model has no value named {', '.join(map(repr, missing))}")
        nodes = needed_nodes(graph.node, outputs, given) if chosen else graph.node
        if unknown := self._functions.unknown_operators(nodes, self._frames[0].opsets, {*HANDLERS, *self._custom}):
            raise UnsupportedError(unsupported(unknown.items()))

    def stored(self, array: np.ndarray) -> Tensor:
        if array.dtype.kind in "OUS":
            return builder.constant(self.strings.encode(array), STRING)
        return builder.constant(array)

    def initializers(self, protos: Iterable[onnx.TensorProto], arrays: dict[str, np.ndarray]) -> dict[str, Tensor]:
        """The stored tensors by name. Their values come from `arrays`, or else are read and left there."""
        by_name = {proto.name: proto for proto in protos}
        arrays.update(self._reader.all_dense({name: proto for name, proto in by_name.items() if name not in arrays}))
        return {name: self.stored(arrays[name]) for name in by_name}

    def assume(self, condition: Expr, otherwise: str) -> bool:
        if condition.is_const:
            return condition is TRUE
        is_worthwhile = self.may_assume if self.survey is None else self.survey.has_products
        is_decided_by_feeds = not condition.sources and all(
            s.name in self.dynamic_sizes for s in symbols_in([condition])
        )
        if is_worthwhile and is_decided_by_feeds:
            builder.require(condition, f"{otherwise}, {SIZES_GUESSED}")
        return is_worthwhile and is_decided_by_feeds

    def guess_rank(self, size: Expr) -> None:
        """Notes that a rank rests on a guess about a size, so that a later fault may be the guess's."""
        self.guessed += [self.dynamic_sizes[s.name] for s in symbols_in([size]) if s.name in self.dynamic_sizes]

    def subgraph(self, graph: onnx.GraphProto, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
        if len(inputs) != len(graph.input):
            raise ModelError(f"the subgraph {graph.name!r} takes {len(graph.input)} inputs, but gets {len(inputs)}")
        given = {info.name: value for info, value in zip(graph.input, inputs, strict=True)}
        return self.graph(graph, given, [info.name for info in graph.output])

    def graph(self, graph: onnx.GraphProto, given: Mapping[str, OnnxValue], outputs: Sequence[str]) -> list[OnnxValue]:
        local: dict[str, OnnxValue | None] = dict(given)
        for tensor in graph.initializer:
            if tensor.name not in given:
                local[tensor.name] = self.stored(self._reader.dense(tensor))
        for sparse in graph.sparse_initializer:
            local[sparse.values.name] = self.stored(self._reader.sparse(sparse))
        outer = self._frames[-1]
        found = self._run(
            _Frame(outer.values.new_child(local), outer.opsets, outer.attributes, outer.prefix), graph.node, outputs
        )
        if missing := [name for name, value in zip(outputs, found, strict=True) if value is None]:
            raise ModelError(f"nothing gives the output {missing[0]!r} a value")
        return [value for value in found if value is not None]

    def _run(self, frame: _Frame, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[OnnxValue | None]:
        if len(self._frames) > MAX_NESTING:
            raise UnsupportedError(f"functions and subgraphs are nested more than {MAX_NESTING} deep")
        self._frames.append(frame)
        try:
            for node in needed_nodes(nodes, outputs, frame.values):
                results = list(self._node(node, frame))
                frame.values.update(zip(node.output, results, strict=False))
                if self.survey is not None:
                    self.survey.observe(results)
            return [frame.values.get(name) for name in outputs]
        finally:
            self._frames.pop()

    def _node(self, node: onnx.NodeProto, frame: _Frame) -> Iterable[OnnxValue | None]:
        if frame.prefix is None:
            return self._translate(node, frame)
        with translating(Origin(frame.prefix + label(node), operator_name(node), may_stay_wide=True)):
            try:
                return self._translate(node, frame)
            except NeedsFeeds as needs:
                if needs.sizes or (needs.values and self.pinnable.issuperset(needs.values)):
                    raise
                raise UnsupportedError("a rank or an axis depends on a value known only at run time") from None

    def _translate(self, node: onnx.NodeProto, frame: _Frame) -> Iterable[OnnxValue | None]:
        inputs = [frame.values.get(name) if name else None for name in node.input]
        attributes = {a.name: a for a in node.attribute if not a.ref_attr_name}
        attributes.update(
            (a.name, frame.attributes[a.ref_attr_name]) for a in node.attribute if a.ref_attr_name in frame.attributes
        )
        if (name := operator_name(node)) in self._custom or name in HANDLERS:
            check_attribute_types(name, frame.opsets[""], attributes)
            plain = {name: self._attribute(attribute) for name, attribute in attributes.items()}
            call = OnnxCall(node.op_type, frame.opsets[""], inputs, plain, [bool(name) for name in node.output], self)
            if name in self._custom:
                result: Any = self._custom[name]([call.optional(n) for n in range(len(inputs))], plain)
            else:
                result = HANDLERS[name](call)
            results = list(result) if isinstance(result, Sequence) else [result]
            if any(node.output[len(results) :]):
                raise ModelError(f"the operator has {len(results)} outputs, but {len(node.output)} are named")
            return results
        body = self._functions.body(node, frame.opsets, attributes, inputs)
        local = dict.fromkeys(body.function.input, None) | dict(zip(body.function.input, inputs, strict=False))
        prefix = f"{frame.prefix}{label(node)}/" if body.is_local and frame.prefix is not None else None
        wanted = [inner for inner, outer in zip(body.function.output, node.output, strict=False) if outer]
        found = iter(
            self._run(_Frame(ChainMap(local), body.opsets, body.attributes, prefix), body.function.node, wanted)
        )
        return [next(found, None) if name else None for name in node.output]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        is_numbers = attribute.type in (onnx.AttributeProto.INTS, onnx.AttributeProto.FLOATS)  # a forest has millions
        return value if is_numbers else self._plain(value)

    def _plain(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="surrogateescape")
            case onnx.TensorProto():
                return self._reader.dense(value)
            case onnx.SparseTensorProto():
                return self._reader.sparse(value)
            case list():
                return [self._plain(item) for item in value]
        return value
