"""Reads what `torch.export.save` writes, and runs none of it.

`torch.export.load` unpickles the sample inputs and some weights, evaluates the formulas of sizes as Python, and imports
the modules that containers name. Here the weights are read as plain bytes, and PyTorch sees the graph only once it has
been checked and cut down to what a compiler needs.
"""

from __future__ import annotations

import json
import re
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export import ExportedProgram

from tilewright.errors import Error, ModelError, UnsupportedError
from tilewright.frontends.torch.call import HANDLERS, operator_name
from tilewright.frontends.torch.exported import import_exported
from tilewright.frontends.torch.trees import child_keys
from tilewright.ir.program import Program

_NAME = re.compile(r"[\w.\-/: ]*")  # PyTorch writes names into Python source
_FORMULA_WORDS = """
    Symbol Integer Rational Float Add Mul Pow Mod Min Max Abs Eq Ne And Or Not Equality Unequality LessThan GreaterThan
    StrictLessThan StrictGreaterThan Piecewise ExprCondPair FloorDiv CleanDiv CeilDiv PythonMod ModularIndexing Where
    CeilToInt FloorToInt TruncToInt RoundToInt TruncToFloat ToFloat RoundDecimal LShift RShift PowByNatural FloatPow
    FloatTrueDiv IntTrueDiv Identity floor ceiling True False true false oo positive negative nonnegative integer real
    precision
"""
_SYMBOL, _NUMBER = r"[a-z]{1,2}\d+", r"\d+(?:\.\d*)?(?:e[+-]?\d+)?"
_FORMULA_TOKEN = re.compile(
    rf"'(?:{_SYMBOL}|-?{_NUMBER})'|\b(?:{'|'.join(_FORMULA_WORDS.split())}|{_SYMBOL}|{_NUMBER})\b|[-+*/(),<>=&|~ ]"
)


def read_archive(path: Path) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            exported, guards = _exported(archive)
        return import_exported(exported, guards)
    except Error as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ModelError(f"{path} is damaged or cut short: {error}") from None


def _exported(archive: zipfile.ZipFile) -> tuple[ExportedProgram, list[str]]:
    """The guards are kept from PyTorch, which would run them."""
    models = [match for name in archive.namelist() if (match := re.fullmatch(r"([^/]*/)models/([^/]+)\.json", name))]
    if len(models) != 1:
        raise ModelError(
            f"expected one exported program, but found {len(models)}: "
            "write the file with torch.export.save, in PyTorch 2.9 or later"
        )
    member, root, name = models[0].group(0, 1, 2)
    try:
        if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != sys.byteorder.encode():
            raise UnsupportedError("it was written on a machine of the other byte order")
        weights, constants = (_tensors(archive, f"{root}data/{kind}/", name, kind) for kind in ("weights", "constants"))
        unknown: dict[str, None] = {}
        document = json.loads(archive.read(member), object_hook=lambda fields: _vetted(fields, unknown))
        if unknown:
            raise UnsupportedError(f"these operators are not supported: {', '.join(unknown)}")
        document["graph_module"]["module_call_graph"][1:] = []
        guards = list(map(str, document.pop("guards_code", ())))
        program = serialize._dict_to_dataclass(schema.ExportedProgram, document)
        return serialize.ExportedProgramDeserializer().deserialize(program, weights, constants), guards
    except (Error, OSError, zipfile.BadZipFile):
        raise
    except Exception as error:  # PyTorch's share no other base
        reason = str(error).strip().rpartition("\n")[2]
        raise ModelError(f"it is not a program that PyTorch {torch.__version__} can read: {reason}") from error


def _tensors(archive: zipfile.ZipFile, folder: str, model: str, kind: str) -> dict[str, torch.Tensor]:
    if f"{folder}{model}.pt" in archive.namelist():
        raise UnsupportedError(f"its {kind} are pickled, and so are not loaded: save it again in PyTorch 2.9 or later")
    tensors, memory = {}, dict[str, bytearray]()
    for name, entry in json.loads(archive.read(f"{folder}{model}_{kind}_config.json"))["config"].items():
        if entry["use_pickle"]:
            raise UnsupportedError(f"{name!r} is a pickled object, and so is not loaded: store it as a plain tensor")
        meta = serialize._dict_to_dataclass(schema.TensorMeta, entry["tensor_meta"])
        dtype = serialize.deserialize_scalar_type(meta.dtype)
        shape, strides = ([size.as_int for size in sizes] for sizes in (meta.sizes, meta.strides))
        if (member := folder + entry["path_name"]) not in memory:
            memory[member] = bytearray(archive.read(member))
        flat = torch.frombuffer(memory[member], dtype=dtype) if memory[member] else torch.empty(0, dtype=dtype)
        tensor = flat.as_strided(shape, strides, meta.storage_offset.as_int)
        tensors[_checked_name(name)] = torch.nn.Parameter(tensor, meta.requires_grad) if entry["is_param"] else tensor
    return tensors


def _vetted(fields: dict[str, Any], unknown: dict[str, None]) -> dict[str, Any]:
    """One object of the document, made safe for PyTorch to read. Operators that it must not resolve are noted."""
    for key, value in fields.items():
        if key == "metadata" and isinstance(value, dict) and all(isinstance(v, str) for v in value.values()):
            fields[key] = {}
        elif not isinstance(value, str | list):  # such as the entry for a node that has one of these names
            continue
        elif key == "expr_str" and _FORMULA_TOKEN.sub("", str(value)):
            raise ModelError(f"{value!r} is not the formula of a size")
        elif key in ("in_spec", "out_spec"):
            protocol, tree = json.loads(str(value))
            fields[key] = json.dumps([protocol, _with_plain_containers(tree)])
        elif key in ("target", "as_operator") and not _is_operator(str(value)):
            unknown[str(value)] = None
        elif key.endswith(("name", "names")):
            for name in [value] if isinstance(value, str) else value:
                _checked_name(name)
    if set(fields) == {"type", "index"}:  # a device, which this machine need not have
        return {"type": "cpu", "index": None}
    return fields


def _checked_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ModelError(f"{name!r} is not a valid name")
    return name


def _is_operator(target: str) -> bool:
    """Whether it is one that PyTorch has registered, or arithmetic on sizes, rather than just any function."""
    match target.split("."):
        case ["torch", "ops", "higher_order", name]:
            return hasattr(torch.ops.higher_order, name)
        case ["torch", "ops", space, name, overload]:
            found = getattr(getattr(getattr(torch.ops, space, None), name, None), overload, None)
            return isinstance(found, torch._ops.OpOverload) and not _reaches_outside(found)
        case [module, name]:
            return f"{module.lstrip('_')}::{name}" in HANDLERS or target == "_operator.getitem"
    return False


def _reaches_outside(target: Any) -> bool:
    """Decomposing a graph runs the operators whose arguments are all constants."""
    return operator_name(target).partition(".")[0] in ("from_file", "save", "_print", "debugprims::load_tensor")


def _with_plain_containers(tree: dict[str, Any]) -> dict[str, Any]:
    """Tuples and dicts in place of the model's own classes, which need not be importable here."""
    if tree["type"] is None:
        return {"type": None, "context": None, "children_spec": []}
    children, context = list(map(_with_plain_containers, tree["children_spec"])), tree["context"]
    keys = child_keys(json.loads(context) if str(context).startswith("[") else context, len(children))
    if isinstance(keys, range) and tree["type"] != "builtins.dict":
        return {"type": "builtins.tuple", "context": "null", "children_spec": children}
    return {"type": "builtins.dict", "context": json.dumps(list(keys)), "children_spec": children}
