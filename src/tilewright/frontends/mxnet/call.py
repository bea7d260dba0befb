"""What an operator's handler is given, and the table of handlers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.mxnet.arrays import ELEMENT_TYPES
from tilewright.ir.dtypes import DType
from tilewright.ir.graph import Tensor

_T = TypeVar("_T")
_REQUIRED: Any = object()
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_TYPES = {key: dtype for code, dtype in ELEMENT_TYPES.items() for key in (str(code), dtype.name)}
# These steer training, pick a library's algorithm, or repeat what the inputs show. None changes what inference gives.
_INERT = frozenset(
    {
        *("workspace", "ctx", "forward_stype", "stype", "num_args", "is_int"),
        *("momentum", "use_global_stats", "ndev", "key", "sparse_grad", "min_calib_range", "max_calib_range"),
        *("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha", "valid_thresh"),
        *("margin", "regularization_coefficient", "use_linear", "sparseness_target", "penalty"),
    }
)


@dataclass
class MxnetCall:
    """One node. Attributes are text, which is parsed as a handler asks. One that it never asks for is refused."""

    operator: str
    attributes: Mapping[str, str]
    inputs: Sequence[Tensor] = ()
    numpy_shapes: bool = False
    _read: set[str] = field(default_factory=set)

    def __getitem__(self, position: int) -> Tensor:
        if position >= len(self.inputs):
            raise ModelError(f"input {position} is missing")
        return self.inputs[position]

    def integer(self, name: str, default: int = _REQUIRED) -> int:
        return self._parsed(name, default, _integer, "an integer")

    def optional_integer(self, name: str) -> int | None:
        return self._parsed(name, None, _integer, "an integer")

    def real(self, name: str, default: float = _REQUIRED) -> float:
        return self._parsed(name, default, float, "a number")

    def flag(self, name: str, default: bool = False) -> bool:
        return self._parsed(name, default, lambda text: _FLAGS[text.lower()], "true or false")

    def integers(self, name: str, default: Sequence[int] = _REQUIRED) -> list[int]:
        """An empty list stands for the default too."""
        found = self._parsed(name, default, lambda text: list(map(_integer, _items(text))), "a list of integers")
        return list(found if found or default is _REQUIRED else default)

    def bounds(self, name: str) -> list[int | None]:
        def parse(text: str) -> list[int | None]:
            return [None if item == "None" else _integer(item) for item in _items(text)]

        return self._parsed(name, [], parse, "a list of integers")

    def dtype(self, name: str, default: DType = _REQUIRED) -> DType:
        return self._parsed(name, default, lambda text: default if text == "-1" else _TYPES[text], "an element type")

    def choice(self, name: str, options: Collection[str], default: str = _REQUIRED) -> str:
        if (text := self._parsed(name, default, str, "text")) not in options:
            raise UnsupportedError(f"{name}={text} is not supported, only {', '.join(options)}")
        return text

    def refuse(self, *flags: str) -> None:
        for name in flags:
            if self.flag(name):
                raise UnsupportedError(f"{name}=True is not supported")

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def refuse_unread(self) -> None:
        unread = [
            f"{name}={text}"
            for name, text in self.attributes.items()
            if name not in self._read
            and name not in _INERT
            and not name.startswith(("__", "cudnn_"))
            and text != "None"
        ]
        if unread:
            raise UnsupportedError(f"these attributes are not supported: {', '.join(unread)}")

    def _parsed(self, name: str, default: _T, parse: Callable[[str], _T], kind: str) -> _T:
        self._read.add(name)
        text = self.attributes.get(name, "None").strip()
        try:
            value = default if text == "None" else parse(text)
        except (ValueError, KeyError):
            raise ModelError(f"the attribute {name!r} must be {kind}, but is {text!r}") from None
        if value is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return value


def _integer(text: str) -> int:
    return int(text.removesuffix("L"))  # as Python 2 printed a long


def _items(text: str) -> list[str]:
    return text.strip("()[]").replace(",", " ").split()


Handler: TypeAlias = Callable[[MxnetCall], Tensor | Sequence[Tensor]]
HANDLERS = Handlers[Handler]()
handles = HANDLERS.handles
