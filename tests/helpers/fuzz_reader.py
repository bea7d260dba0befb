"""Damages valid models, then compiles and runs them. Each must work, or raise a `tw.Error` soon and cheaply.

python tests/helpers/fuzz_reader.py SECONDS SEED [--keep FOLDER]
"""

import argparse
import itertools
import random
import resource
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.descriptor import FieldDescriptor
from isolation import isolated
from onnx_cases import cases, plain
from operator_checks import stored, with_dynamic_sizes
from random_graphs import random_case

import tilewright as tw

MEMORY_CAP = 3 << 30
SECONDS_A_FILE = 20
INTEGERS = [0, 0, 1, 1, -1, -1, 2, 3, -2, 5, 7, 33, 100, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.5, 1e-30, 1e30, float("inf"), float("nan")]
NOT_UTF8 = "<not utf-8>"  # protobuf will not store such text, so this is replaced in the file
TEXTS = ["", NOT_UTF8, NOT_UTF8, "{0} {x} %s", 'a"b\\\n\0', "?0", "\u202e\x1b[2J", "ai.onnx"]


class Mutant(NamedTuple):
    name: str
    data: bytes
    feeds: dict[str, Any] | None  # None if it is only to be compiled


class Original(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Any]


def operator_cases():
    for case in cases().values():
        names, inputs = [info.name for info in case.model.graph.input], map(plain, case.data_sets[0][0])
        yield Original(case.name, case.model, dict(zip(names, inputs, strict=False)))


def graphs(count):
    for seed, case in enumerate(map(random_case, range(count))):
        yield Original(f"random graph {seed}", case.model, case.feeds[0])


def mutants(seed, originals):
    originals = [original for original in originals if original.model.ByteSize() < 10_000]
    operators = sorted({node.op_type for original in originals for node in original.model.graph.node})
    for number in itertools.count():
        rng = random.Random(f"{seed} {number}")
        case = rng.choice(originals)
        model, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), case.feeds
        if rng.random() < 0.4:
            model, rest = stored(model, dict(rng.sample(list(feeds.items()), rng.randint(0, len(feeds)))))
            feeds = {info.name: feeds[info.name] for info in model.graph.input if info.name in feeds} | rest
        if rng.random() < 0.2:
            model = with_dynamic_sizes(model)
        changes = [rng.choice(CHANGES)(model, rng, operators) for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
        data = model.SerializeToString().replace(NOT_UTF8.encode(), b"\xff" * len(NOT_UTF8))
        name = f"{seed}-{number} ({case.name}: {', '.join(changes) or 'bytes'})"
        yield Mutant(name, data if changes else _damaged(data, rng), feeds)


def _damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data))
        flipped, other = bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1)
        data[at : at + 1] = rng.choice([flipped, flipped, flipped, other, other, b"", data[at : at + 9]])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in value if field.is_repeated else [value]:
                yield from _messages(inner)


def _all(model, kind):
    return [message for message in _messages(model) if isinstance(message, kind)]


def _scalar(model, field, rng):
    if field.enum_type:
        return rng.choice(field.enum_type.values).number
    if field.type == FieldDescriptor.TYPE_STRING:
        return rng.choice(TEXTS + [name for node in model.graph.node[:3] for name in (*node.input, *node.output)])
    if field.type == FieldDescriptor.TYPE_BYTES:
        return rng.choice([b"", b"\xff", rng.randbytes(8)])
    if field.type in (FieldDescriptor.TYPE_FLOAT, FieldDescriptor.TYPE_DOUBLE):
        return rng.choice(FLOATS)
    if field.type == FieldDescriptor.TYPE_INT64 and field.name != "version":
        return rng.choice(INTEGERS)
    return rng.randrange(30)  # an element type or an opset


def change_field(model, rng, _):
    """Drops, repeats or replaces any field of any message."""
    places = [(message, field) for message in _messages(model) for field, _ in message.ListFields()]
    kind = rng.choice(sorted({field.full_name for _, field in places}))
    message, field = rng.choice([place for place in places if place[1].full_name == kind])
    value, is_scalar = getattr(message, field.name), field.type != FieldDescriptor.TYPE_MESSAGE
    if field.is_repeated:
        at = rng.randrange(len(value))
        if is_scalar and rng.random() < 0.6:
            value[at] = _scalar(model, field, rng)
        elif rng.random() < 0.5:
            value.append(value[at])
        else:
            del value[at]
    elif is_scalar and rng.random() < 0.9:
        setattr(message, field.name, _scalar(model, field, rng))
    else:
        message.ClearField(field.name)
    return kind


def change_attribute(model, rng, _):
    """Gives a node one of its operator's attributes, with an odd value and sometimes of the wrong type."""
    nodes = [node for node in _all(model, onnx.NodeProto) if onnx.defs.has(node.op_type)]
    places = [(node, *item) for node in nodes for item in sorted(onnx.defs.get_schema(node.op_type).attributes.items())]
    if not places:
        return "nothing"
    node, name, declared = rng.choice(places)
    values = {
        "INT": rng.choice(INTEGERS),
        "INTS": [rng.choice([1, 1, 2, rng.choice(INTEGERS)]) for _ in range(rng.choice([1, 2, 2, 3, 4]))],
        "FLOAT": rng.choice(FLOATS),
        "FLOATS": rng.sample(FLOATS, 2),
        "STRING": rng.choice(TEXTS),
        "STRINGS": rng.sample(TEXTS, 2),
        "TENSOR": onnx.numpy_helper.from_array(np.zeros(rng.choice([(), 0, (2, 2)]), np.float32)),
    }
    kind = declared.type.name if declared.type.name in values and rng.random() < 0.8 else rng.choice(list(values))
    node.attribute.append(onnx.helper.make_attribute(name, values[kind]))
    return f"{name}={values[kind] if kind != 'TENSOR' else kind!a}"


def change_weight(model, rng, _):
    """Changes one stored number, which may be a size, an axis or a position."""
    tensors = [tensor for tensor in _all(model, onnx.TensorProto) if len(tensor.raw_data) >= 8]
    if not tensors:
        return "nothing"
    tensor = rng.choice(tensors)
    number = np.float32(rng.choice(FLOATS)) if tensor.data_type == tensor.FLOAT else np.int64(rng.choice(INTEGERS))
    at = rng.randrange(len(tensor.raw_data) // number.itemsize) * number.itemsize
    tensor.raw_data = tensor.raw_data[:at] + number.tobytes() + tensor.raw_data[at + number.itemsize :]
    return f"{tensor.name!a} holds {number}"


def change_name(model, rng, _):
    """Renames a value everywhere, so that the model stays valid."""
    old, new = rng.choice([info.name for info in _all(model, onnx.ValueInfoProto)] or [""]), rng.choice(TEXTS)
    for message in _all(model, onnx.ValueInfoProto | onnx.TensorProto):
        message.name = new if message.name == old else message.name
    for names in (names for node in _all(model, onnx.NodeProto) for names in (node.input, node.output)):
        names[:] = [new if name == old else name for name in names]
    return f"{old!a} named {new!a}"


def change_operator(model, rng, operators):
    operator = rng.choice(operators)
    rng.choice(model.graph.node or [onnx.NodeProto()]).op_type = operator
    return operator


CHANGES = [*[change_field] * 4, *[change_attribute] * 2, *[change_weight] * 2, change_name, change_operator]


def _feeds(model, original):
    """The case's own feeds where they still fit, and otherwise ones."""
    feeds = {}
    for info in model.inputs:
        given = original.get(info.name)
        shape = [size if isinstance(size, int) else 2 for size in info.shape or ()]
        fits = isinstance(given, np.ndarray) and given.dtype == info.dtype and given.ndim == len(shape)
        fits = fits and all(isinstance(a, str) or a == b for a, b in zip(info.shape or (), given.shape, strict=True))
        if fits or isinstance(given, list):
            feeds[info.name] = given
        elif np.prod(np.maximum(shape, 1), dtype=float) < 1e6:
            feeds[info.name] = np.full(shape, "a" if info.dtype.kind == "O" else 1, info.dtype)
    return feeds


def fault(mutant):
    try:
        try:
            model = tw.compile(mutant.data, threads=1)
        except tw.ResourceError as error:
            return f"a huge allocation: {error}"
        if mutant.feeds is not None and b"Loop" not in mutant.data:
            model.run(_feeds(model, mutant.feeds))
    except tw.Error as error:
        str(error).encode()  # as it would be to print it
    except Exception as error:
        places = " < ".join(
            f"{Path(f.filename).name}:{f.lineno}" for f in traceback.extract_tb(error.__traceback__)[:-5:-1]
        )
        return f"{type(error).__name__} at {places}: {str(error)[:200]!a}"
    return None


def _confine():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("error")


def trials(chosen):
    return isolated(fault, chosen, SECONDS_A_FILE, _confine)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seconds", type=float)
    parser.add_argument("seed", type=int)
    parser.add_argument("--keep", type=Path, help="a folder for the files that show a fault")
    arguments = parser.parse_args()
    chosen = mutants(arguments.seed, [*operator_cases(), *graphs(300)])
    end, outcomes = time.monotonic() + arguments.seconds, []
    for mutant, found in trials(itertools.takewhile(lambda _: time.monotonic() < end, chosen)):
        outcomes.append(bool(found))
        if found:
            print(f"{mutant.name}: {found}", flush=True)
        if found and arguments.keep:
            arguments.keep.mkdir(parents=True, exist_ok=True)
            (arguments.keep / f"{mutant.name.split()[0]}.onnx").write_bytes(mutant.data)
    print(f"{sum(outcomes)} faults in {len(outcomes)} files")
    return any(outcomes)


if __name__ == "__main__":
    sys.exit(main())
