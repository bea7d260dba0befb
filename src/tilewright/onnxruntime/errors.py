"""ONNX Runtime's error types. Each is also one of tilewright's."""

# ruff: noqa: N818  (the names are ONNX Runtime's)

from __future__ import annotations

from tilewright.errors import Error, InputError, ModelError, UnsupportedError


class Fail(Error):
    """A failure that no other type describes."""


class InvalidArgument(InputError):
    """A feed, a name or an option is wrong."""


class NoSuchFile(ModelError):
    """The model's file does not exist."""


class InvalidProtobuf(ModelError):
    """The model cannot be parsed."""


class InvalidGraph(ModelError):
    """The model parses, but is invalid."""


class NotImplemented(UnsupportedError):
    """The model or an option needs something that tilewright lacks."""


class RuntimeException(Error):
    """Never raised. Programs name it in their `except` clauses."""


class EPFail(Error):
    """Never raised. Programs name it in their `except` clauses."""


class EngineError(Error):
    """Never raised. Programs name it in their `except` clauses."""


class NoModel(Error):
    """Never raised. Programs name it in their `except` clauses."""


def translated(error: Error) -> Error:
    """Returns one of tilewright's errors as the type that a program for ONNX Runtime expects."""
    if type(error).__module__ == __name__:
        return error
    kinds = {InputError: InvalidArgument, ModelError: InvalidGraph, UnsupportedError: NotImplemented}
    return kinds.get(type(error), Fail)(str(error))


def refused(what: str) -> NotImplemented:
    return NotImplemented(f"tilewright.onnxruntime does not support {what}")
