"""What can be said of a file without importing TensorFlow, and the setting in which that is imported."""

from __future__ import annotations

import contextlib
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from tilewright.errors import Error, InputError, ResourceError
from tilewright.frontends.interface import Shapes
from tilewright.runtime import forking

# Those that have a hand in opening a file. TensorFlow goes by several names.
DISTRIBUTIONS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "keras", "keras-hub")

_LOGGERS = ("tensorflow", "absl")
_loading = forking.Lock()  # the settings that silence TensorFlow belong to the whole process


class Kind(Enum):
    SAVED_MODEL = "a SavedModel"
    GRAPH_DEF = "a frozen GraphDef"
    GRAPH_TEXT = "a frozen GraphDef in text"
    KERAS = "a Keras model"
    KERAS_HDF5 = "a Keras model in HDF5"


@dataclass(frozen=True)
class Choice:
    """The part of a file that its user wants."""

    shapes: Shapes = field(default_factory=dict)
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    signature: str | None = None

    def among(self, signatures: Mapping[str, object]) -> str:
        names = sorted(name for name in signatures if not name.startswith("__"))
        if self.signature is None and len(names) == 1:
            return names[0]
        if (name := "serving_default" if self.signature is None else self.signature) not in names:
            raise InputError(f"there is no signature {name!r}: give from_tensorflow a signature from {names}")
        return name


@contextlib.contextmanager
def tensorflow_imported() -> Iterator[None]:
    """Imports TensorFlow, and silences it meanwhile: all that matters in its logs is raised as well."""
    quiet = contextlib.redirect_stdout(io.StringIO())
    with _loading, quiet, warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if "tensorflow" not in sys.modules:
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        try:
            importlib.import_module("tensorflow")
        except ImportError as error:
            raise ResourceError(
                f"TensorFlow's formats need tensorflow: run `pip install 'tilewright[tensorflow]'` ({error})"
            ) from None
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


@contextlib.contextmanager
def failing_as(error_type: type[Error], what: str) -> Iterator[None]:
    """The exceptions of TensorFlow and Keras share no base but Exception."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise error_type(f"{what}: {' '.join(str(error).split()) or type(error).__name__:.600}") from error


def has_custom_keras_objects() -> bool:
    """Whether this process has told Keras of its own classes, so that a file alone does not define a model."""
    if (keras := sys.modules.get("keras")) is None:
        return False
    with keras.saving.custom_object_scope({}) as scope:
        return bool(keras.saving.get_custom_objects() or scope.backup)
