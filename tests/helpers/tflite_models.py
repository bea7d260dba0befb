"""Writes TFLite models operator by operator, and compares what we make of them with TFLite's reference kernels."""

import dataclasses
import re
import warnings

import flatbuffers
import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers
from tensorflow.lite.python import schema_py_generated as schema

import tilewright as tw
from tilewright.frontends.interface import Request
from tilewright.frontends.opening import source_of
from tilewright.ir.dtypes import STRING
from tilewright.ir.interpret import Interpreter
from tilewright.ir.strings import StringTable

# The tables of options whose names do not follow from their operators'.
OPTION_TABLES = {
    r".*_POOL_2D": "Pool2D",
    r"SUM|MEAN|REDUCE_.*": "Reducer",
    r"CONV_3D_TRANSPOSE": "Conv3D",
    r"UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    r"L2_NORMALIZATION": "L2Norm",
    r"RANDOM_.*|MULTINOMIAL": "Random",
}
# The reference kernels lack some operators, which then have only one kernel among the default ones.
KERNELS = {
    "reference": tf.lite.experimental.OpResolverType.BUILTIN_REF,
    "default": tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "XNNPACK": tf.lite.experimental.OpResolverType.AUTO,
}
ENUMERATIONS = (schema.Padding, schema.ActivationFunctionType, schema.MirrorPadMode, schema.LSTMKernelType)


@dataclasses.dataclass(frozen=True)
class Type:
    """An element type, with its quantisation if it has one."""

    dtype: object
    scale: object = None
    zero_point: object = 0
    axis: int = 0

    @property
    def name(self):
        return self.dtype if isinstance(self.dtype, str) else np.dtype(self.dtype).name.replace("object", "string")


@dataclasses.dataclass(frozen=True)
class Value:
    position: int
    type: Type


def made(kind, **fields):
    thing = kind()
    assert fields.keys() <= vars(thing).keys(), fields
    vars(thing).update(fields)
    return thing


def as_type(given):
    return given if isinstance(given, Type) else Type(given)


class Net:
    """A subgraph. Every result of `case` is an output, so that one model holds many cases."""

    def __init__(self, model=None):
        self.rng = np.random.default_rng(0)
        self.model = model or made(schema.ModelT, version=3, operatorCodes=[], subgraphs=[], buffers=[schema.BufferT()])
        self.graph = made(schema.SubGraphT, tensors=[], inputs=[], outputs=[], operators=[])
        self.position = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)
        self.feeds, self.steps = {}, {}

    def subgraph(self):
        return Net(self.model)

    def random(self, shape, kind=np.float32):
        dtype = np.dtype(as_type(kind).dtype)
        if dtype.kind == "f":
            return self.rng.standard_normal(shape).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize <= 2 else (-50, 50)
        return np.asarray(self.rng.integers(low, high, shape, endpoint=True)).astype(dtype)

    def tensor(self, shape, kind, name=None, **fields):
        kind, position = as_type(kind), len(self.graph.tensors)
        tensor = made(schema.TensorT, name=f"t{position}" if name is None else name, shape=list(shape), **fields)
        tensor.type = getattr(schema.TensorType, kind.name.upper())
        if kind.scale is not None:
            scales = np.float32(kind.scale).ravel()
            zeros = np.broadcast_to(np.int64(kind.zero_point), scales.shape).copy()
            tensor.quantization = made(
                schema.QuantizationParametersT, scale=scales, zeroPoint=zeros, quantizedDimension=kind.axis
            )
        self.graph.tensors.append(tensor)
        return Value(position, kind)

    def _contents(self, given, kind):
        """A tuple is a shape, to fill at random. A list of Python's numbers gets 32 bits."""
        if isinstance(given, tuple):
            return self.random(given, kind or np.float32)
        array = np.asarray(given, None if kind is None else as_type(kind).dtype)
        is_plain = kind is None and not isinstance(given, np.ndarray | np.generic)
        return array.astype({"f": np.float32, "i": np.int32}.get(array.dtype.kind, array.dtype)) if is_plain else array

    def input(self, given, kind=None, open_axes=(), name=None):
        array = self._contents(given, kind)
        example = [1 if axis in open_axes else size for axis, size in enumerate(array.shape)]
        signature = [-1 if axis in open_axes else size for axis, size in enumerate(array.shape)]
        value = self.tensor(example, kind or array.dtype, name, shapeSignature=signature if open_axes else None)
        self.graph.inputs.append(value.position)
        self.feeds[value.position] = array
        return value

    def stored(self, given, kind=None, name=None):
        array = self._contents(given, kind)
        if array.dtype.kind != "O":
            return self.stored_bytes(array.tobytes(), array.shape, kind or array.dtype, name)
        texts = [text.encode() for text in array.flat]
        offsets = 4 * (len(texts) + 2) + np.cumsum([0, *map(len, texts)])
        return self.stored_bytes(
            np.int32([len(texts), *offsets]).tobytes() + b"".join(texts), array.shape, object, name
        )

    def stored_bytes(self, data, shape, kind, name=None, **fields):
        self.model.buffers.append(made(schema.BufferT, data=np.frombuffer(data, np.uint8)))
        return self.tensor(shape, kind, name, buffer=len(self.model.buffers) - 1, **fields)

    def variable(self, shape, kind=np.float32, name=None):
        return self.tensor(shape, kind, name, isVariable=True)

    def op(self, kind, *operands, out=None, shape=(), custom=None, intermediates=(), **options):
        """An operand that is not a `Value` is stored. `out` is the type of the result, or a list of several types."""
        values = [x if x is None or isinstance(x, Value) else self.stored(x) for x in operands]
        kinds = out if isinstance(out, list) else [out or values[0].type]
        results = [self.tensor(shape, one, f"{kind}_{len(self.graph.tensors)}") for one in kinds]
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code = made(schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.version = 2 if kind == "BROADCAST_TO" else 1  # which alone has no first version
        operator = made(
            schema.OperatorT,
            opcodeIndex=len(self.model.operatorCodes),
            inputs=[-1 if value is None else value.position for value in values],
            outputs=[result.position for result in results],
            intermediates=[self.tensor((0,), one).position for one in intermediates],
        )
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode, operator.customOptions = kind, list(custom or flexbuffers.Dumps(options))
        else:
            _set_options(operator, kind, options)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)
        return results if isinstance(out, list) else results[0]

    def case(self, kind, *operands, steps=0, **options):
        """`steps` is by how much an integer may differ."""
        results = self.op(kind, *operands, **options)
        self.output(*(results if isinstance(results, list) else [results]), steps=steps)
        return results

    def output(self, *values, steps=0):
        self.graph.outputs += [value.position for value in values]
        self.steps.update((value.position, steps) for value in values)

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        (path := folder / "model.tflite").write_bytes(self.content())
        return path


def _set_options(operator, kind, options):
    table = next((name for pattern, name in OPTION_TABLES.items() if re.fullmatch(pattern, kind)), kind)
    wanted = f"{table.replace('_', '')}Options".lower()
    for union, suffix in ((schema.BuiltinOptions, ""), (schema.BuiltinOptions2, "2")):
        for name in (name for name in vars(union) if name.lower() == wanted):
            fields = {re.sub("_(.)", lambda m: m[1].upper(), key): _encoded(value) for key, value in options.items()}
            setattr(operator, f"builtinOptions{suffix}", made(getattr(schema, f"{name}T"), **fields))
            setattr(operator, f"builtinOptions{suffix}Type", getattr(union, name))
            return
    assert not options, kind


def _encoded(value):
    found = [getattr(kind, value) for kind in ENUMERATIONS if isinstance(value, str) and hasattr(kind, value)]
    return found[0] if found else value


def reference_results(content, calls, kernels="reference"):
    """Runs TFLite on each list of inputs in turn, with its state kept."""
    with warnings.catch_warnings(action="ignore"):
        lite = tf.lite.Interpreter(model_content=content, experimental_op_resolver_type=KERNELS[kernels])
    results = []
    for arrays in calls:
        inputs = list(zip(lite.get_input_details(), arrays, strict=True))
        for detail, array in inputs:
            if tuple(detail["shape"]) != array.shape:
                lite.resize_tensor_input(detail["index"], array.shape)
        lite.allocate_tensors()
        for detail, array in inputs:
            lite.set_tensor(detail["index"], array)
        lite.invoke()
        results.append([lite.get_tensor(detail["index"]) for detail in lite.get_output_details()])
    return results


def compiled_results(path, calls):
    model = tw.compile(path)
    state, names = model.new_state(), [port.name for port in model.inputs]
    return [model.run(dict(zip(names, arrays, strict=True)), state=state) for arrays in calls]


def interpreted_results(path, calls):
    program = source_of(path).load(Request()).program
    strings, results = StringTable(program.strings), []
    held = program.graph.inputs[len(calls[0]) :]
    state = [
        np.zeros(tensor.shape, tensor.dtype.numpy) if pair.initial is None else pair.initial
        for pair, tensor in zip(program.state_pairs, held, strict=True)
    ]
    for arrays in calls:
        inputs = [strings.encode(array) if array.dtype.kind == "O" else array for array in arrays]
        outputs = Interpreter(strings).run(program.graph, [*inputs, *state])
        outputs = [strings.decode(y) if p.dtype is STRING else y for p, y in zip(program.outputs, outputs, strict=True)]
        count = len(outputs) - len(state)
        results.append(outputs[:count])
        state = outputs[count:]
    return results


def difference(got, want, steps=0, tolerance=2e-5):
    """Describes how two results differ, if by more than `steps` for integers, or a share of the peak for floats."""
    got = np.asarray(got)
    if want.dtype.kind in "OS":
        texts = [text.decode() for text in want.flat]
        return None if got.ravel().tolist() == texts else f"{got} is not {texts}"
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.dtype}{got.shape} is not {want.dtype}{want.shape}"
    allowed = (
        tolerance * np.abs(want[np.abs(want) < np.float64(1e30)]).max(initial=0) if want.dtype.kind == "f" else steps
    )
    got, want = got.astype(float), want.astype(float)
    wrong = ~np.isclose(got, want, rtol=0, atol=allowed, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} differ: {got[wrong][:4]} for {want[wrong][:4]}" if wrong.any() else None
