"""Tells what kind of model a path holds, by content where that says. Nothing here runs or unpickles a file."""

from __future__ import annotations

import glob
import mmap
import os
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import InputError, ModelError
from tilewright.frontends.tensorflow.framework import Kind


@dataclass(frozen=True)
class TensorFlowFile:
    path: Path
    kind: Kind


@dataclass(frozen=True)
class TfliteFile:
    path: Path


@dataclass(frozen=True)
class TorchArchive:
    path: Path


@dataclass(frozen=True)
class MxnetCheckpoint:
    symbol: Path
    params: Path


Format = TensorFlowFile | TfliteFile | TorchArchive | MxnetCheckpoint

_HEAD = 4096  # bytes
_EXPORT = "export it with `torch.export.save(torch.export.export(module, inputs), 'model.pt2')`, or use `from_torch`"
_TORCH_PICKLE = (
    "a pickle from `torch.save`, such as a state dict. It holds no graph, and loading it could run any code: "
    f"build the module in PyTorch, load this into it, and {_EXPORT}"
)
_TORCHSCRIPT = f"a TorchScript module, which only PyTorch can load safely: take the original module, and {_EXPORT}"
_KERAS_WEIGHTS = (
    "an HDF5 file with no model in it, such as a Keras weights file: build the model in Keras, call `load_weights`, "
    "and then `model.save('model.keras')`"
)
_TENSORFLOW_CHECKPOINT = (
    "part of a TensorFlow checkpoint, which holds variables but no model to serve: restore it in TensorFlow, and "
    "export a SavedModel"
)
_ARRAYS = "NumPy data, not a model: arrays are fed to a model, with --input or --inputs"

# Each pattern is matched at the start of a file. No ONNX model starts with any.
_REFUSED = {
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _TORCH_PICKLE,
    rb"\x80[\x02-\x05]": "a Python pickle, and loading it could run any code: export the model from its own framework",
    rb".{4}\0{4}\{[\s\"]": f"a safetensors file, with weights but no graph: load it into its module, and {_EXPORT}",
    rb"GGUF": "a GGUF file, which holds weights but no graph: export the original model to ONNX or to a .pt2 file",
    rb"\x93NUMPY": _ARRAYS,
    rb".{4}ORTM": "in ONNX Runtime's own format: use the .onnx file that it was made from",
    rb".{4}ET\d\d": "an ExecuTorch program: save the exported program that it was made from, with `torch.export.save`",
}
_TENSORFLOW = {
    rb"\s*(#[^\n]*\n\s*)*node\s*:?\s*\{": Kind.GRAPH_TEXT,
    rb"\n[\x80-\xff]{0,4}[\0-\x7f]\n(?!\s*<)": Kind.GRAPH_DEF,  # a node, its length, and its name
}
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_MODEL_SUFFIXES = (".onnx", ".pt2", ".keras", ".h5", ".tflite", ".pb", "-symbol.json")


def identify(path: Path, label: str) -> Format | None:
    """None leaves the path to the ONNX reader, which also explains an unreadable or unknown file."""
    found: Format | str | None
    try:
        if os.path.isdir(path):
            found = _folder(path, label)
        elif os.path.isfile(path):
            found = _file(path)
        else:  # a prefix, or a pipe, which reading would use up
            found = None if os.path.exists(path) else _prefix(path)
    except OSError:
        return None
    if isinstance(found, str):
        raise ModelError(f"{label} is {found}")
    return found


def _folder(path: Path, label: str) -> Format | str:
    names = {entry.name for entry in path.iterdir()}
    if not names.isdisjoint(_SAVED_MODELS):
        return TensorFlowFile(path, Kind.SAVED_MODEL)
    if {"config.json", "metadata.json", "model.weights.h5"} <= names:
        return TensorFlowFile(path, Kind.KERAS)
    if models := sorted(name for name in names if name.endswith(_MODEL_SUFFIXES)):
        advice = f"name a model in it, such as {models[0]}"
    elif any(name.endswith(".index") for name in names):
        advice = f"it holds {_TENSORFLOW_CHECKPOINT}"
    elif any(name.endswith((".safetensors", ".bin", ".pt", ".pth")) for name in names):
        advice = f"it holds weights but no graph, so load them into their module, and {_EXPORT}"
    else:
        advice = "name a model's file"
    raise ModelError(f"cannot read {label}: it is a folder, and not a SavedModel; {advice}")


def _prefix(path: Path) -> Format | str | None:
    if os.path.isfile(symbol := Path(f"{path}-symbol.json")):
        return _with_params(symbol)
    return _TENSORFLOW_CHECKPOINT if os.path.isfile(f"{path}.index") else None


def _file(path: Path) -> Format | str | None:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    if head.startswith(b"PK\x03\x04"):
        return _archive(path)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return TensorFlowFile(path, Kind.KERAS_HDF5) if _holds(path, b"model_config\0") else _KERAS_WEIGHTS
    if head.startswith(b"\x12\x01\0\0\0\0\0\0") and head[8:9] != b"{":
        return _with_symbol(path)
    if head[4:8] == b"TFL3":
        return TfliteFile(path)
    if path.name in _SAVED_MODELS and re.match(rb"\x08\x01\x12|\x12|saved_model_schema_version|meta_graphs", head):
        return TensorFlowFile(path.parent, Kind.SAVED_MODEL)
    if re.search(r"\.(index|meta|data-\d+-of-\d+)$", path.name):
        return _TENSORFLOW_CHECKPOINT
    for pattern, found in (_REFUSED | _TENSORFLOW).items():
        if re.match(pattern, head, re.DOTALL):
            return TensorFlowFile(path, found) if isinstance(found, Kind) else found
    if re.match(rb"\s*\{\s*\"", head):
        is_symbol = path.name.endswith("-symbol.json") or _holds(path, b'"arg_nodes"')
        return _with_params(path) if is_symbol else "JSON, such as a model's settings, and not the model itself"
    return None


def _holds(path: Path, text: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data.find(text) >= 0


def _archive(path: Path) -> Format | str:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return "a zip archive that is cut short or damaged"
    names = {member.rpartition("/")[2] for member in members}
    if {"config.json", "metadata.json"} <= set(members):
        return TensorFlowFile(path, Kind.KERAS)
    if names & {"archive_format", "serialized_exported_program.json"}:
        return TorchArchive(path)
    if "data.pkl" in names:
        return _TORCHSCRIPT if "constants.pkl" in names else _TORCH_PICKLE
    return _ARRAYS if all(name.endswith(".npy") for name in names) else "a zip archive: unpack it first"


def _with_params(symbol: Path) -> Format | str:
    prefix = symbol.stem.removesuffix("-symbol")
    epochs = sorted(symbol.parent.glob(f"{glob.escape(prefix)}-[0-9][0-9][0-9][0-9].params"))
    if len(epochs) > 1:
        raise InputError(f"{symbol} has {len(epochs)} epochs: name the file of one, such as {epochs[-1].name}")
    return MxnetCheckpoint(symbol, epochs[0]) if epochs else f"an MXNet symbol with no {prefix}-0000.params beside it"


def _with_symbol(params: Path) -> Format | str:
    symbol = params.with_name(f"{re.sub(r'-[0-9]+$', '', params.stem)}-symbol.json")
    if symbol.is_file():
        return MxnetCheckpoint(symbol, params)
    return f"MXNet's weights, with no {symbol.name} beside it for the graph: Gluon writes both with `net.export`"
