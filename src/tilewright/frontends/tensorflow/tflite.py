"""Reduces a TFLite file to one signature, in the form that tf2onnx takes for granted."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
from tensorflow.lite.python import schema_py_generated as schema

from tilewright.errors import InputError, ModelError, UnsupportedError
from tilewright.frontends.tensorflow.ends import Ends, Shape, chosen, narrowed, plain
from tilewright.frontends.tensorflow.framework import Choice, failing_as


def load_tflite(path: Path, choice: Choice) -> tuple[bytes, Ends]:
    with failing_as(ModelError, "the TFLite model is cut short or damaged"):
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
        signatures = {signature.signatureKey.decode(): signature for signature in model.signatureDefs or ()}
        signature = signatures[choice.among(signatures)] if signatures or choice.signature is not None else None
        _keep_only(model, signature.subgraphIndex if signature else 0)
        _refuse_unread(model)
        main = model.subgraphs[0]
        tensors = _named_apart(main.tensors)

        def own(indices: Sequence[int], named: Sequence[Any]) -> dict[str, str]:
            names, tensor_names = {entry.tensorIndex: entry.name.decode() for entry in named}, list(tensors)
            return {names.get(n, plain(tensor_names[n])): tensor_names[n] for n in indices}

        def find(name: str) -> str | None:
            return next((tensor for tensor in (name, f"{name}:0") if tensor in tensors), None)

        inputs = chosen("inputs", own(main.inputs, (signature and signature.inputs) or ()), choice.inputs, find)
        outputs = chosen("outputs", own(main.outputs, (signature and signature.outputs) or ()), choice.outputs, find)
        if not outputs:
            raise InputError("outputs must name at least one tensor")
        shapes = narrowed({name: _shape_of(tensors[tensor]) for name, tensor in inputs.items()}, choice.shapes)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output()), Ends(inputs, outputs, shapes)


def _keep_only(model: Any, main: int) -> None:
    """Leaves that subgraph first, and after it only the bodies of its branches and loops."""
    kept = [main]
    for index in kept:
        for options, field in _references(model.subgraphs[index]):
            if (body := getattr(options, field)) not in kept:
                kept.append(body)
            setattr(options, field, kept.index(body))
    model.subgraphs, model.signatureDefs = [model.subgraphs[index] for index in kept], None


def _references(subgraph: Any) -> Iterator[tuple[Any, str]]:
    for options in filter(None, (operator.builtinOptions for operator in subgraph.operators or ())):
        yield from ((options, field) for field in vars(options) if field.endswith("SubgraphIndex"))


def _refuse_unread(model: Any) -> None:
    """What tf2onnx would pass over in silence."""
    for tensor in (tensor for subgraph in model.subgraphs for tensor in subgraph.tensors):
        if tensor.isVariable or tensor.sparsity or model.buffers[tensor.buffer].offset > 1:
            raise UnsupportedError(
                f"tensors that are variable, sparse or stored apart are not supported, such as {tensor.name.decode()!r}"
            )


def _named_apart(tensors: Sequence[Any]) -> dict[str, Any]:
    """TFLite tells tensors apart by number, and tf2onnx by name."""
    named: dict[str, Any] = {}
    for n, tensor in enumerate(tensors):
        name = (tensor.name or b"").decode()
        name = name if name and name not in named else f"{name}#{n}"
        tensor.name, named[name] = name.encode(), tensor
    return named


def _shape_of(tensor: Any) -> Shape:
    sizes = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return () if sizes is None else tuple(None if size < 0 else int(size) for size in sizes)
