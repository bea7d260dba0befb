"""The table that each front end keeps of the operators that it can translate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Handler = TypeVar("_Handler", bound=Callable[..., Any])
_Kind = TypeVar("_Kind")


class Handlers(dict[str, _Kind]):
    def handles(self, *operators: str) -> Callable[[_Handler], _Handler]:
        """A decorator that enters a function under these names."""

        def register(handler: Any) -> Any:
            self.update(dict.fromkeys(operators, handler))
            return handler

        return register
