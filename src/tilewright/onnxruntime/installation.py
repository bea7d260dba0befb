"""Makes `import onnxruntime` give this package."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from tilewright.onnxruntime import capi
from tilewright.onnxruntime.environment import INTERFACE_VERSION

NAME = "onnxruntime"
# The parts of ONNX Runtime that are plain Python and only edit models. Optimum imports them in order to start.
MODEL_TOOLS = ("datasets", "quantization", "tools", "transformers")


def install() -> None:
    """Makes `import onnxruntime` give `tilewright.onnxruntime`, in this process. Call it before such an import."""
    package = sys.modules[__name__.rpartition(".")[0]]
    if sys.modules.get(NAME) is package:
        return
    if sys.modules.get(NAME) is not None:
        warnings.warn("onnxruntime is imported already, and the modules that imported it keep using it", stacklevel=2)
    for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
        del sys.modules[name]
    sys.modules.update({NAME: package, f"{NAME}.capi": capi})
    sys.modules.update({module.__name__: module for module in capi.MODULES})
    sys.meta_path.insert(0, _SubmoduleFinder())
    sys.meta_path.append(_DistributionFinder())


class _SubmoduleFinder:
    """Takes the tools from ONNX Runtime's own folder, if it is installed, and refuses all its other modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        parent, _, child = name.rpartition(".")
        if parent != NAME:
            return None
        if child not in MODEL_TOOLS:
            raise ModuleNotFoundError(f"tilewright.onnxruntime has no {name}", name=name)
        real = PathFinder.find_spec(NAME)
        if real is None or real.submodule_search_locations is None:
            raise ModuleNotFoundError(f"{name} is one of ONNX Runtime's own tools, so it needs that package", name=name)
        return PathFinder.find_spec(name, real.submodule_search_locations)


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return (
            f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {INTERFACE_VERSION}\n" if filename == "METADATA" else None
        )

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent.parent / path


class _DistributionFinder:
    """Answers the libraries that ask `importlib.metadata` whether ONNX Runtime is installed, where it is not."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        """Finds no modules."""

    def find_distributions(self, context: importlib.metadata.DistributionFinder.Context) -> Iterator[_Distribution]:
        if context.name == NAME:
            yield _Distribution()
