"""Gives a class the name that users know it by."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)


def known_as(name: str) -> Callable[[Class], Class]:
    """Makes error messages, Python's own among them, call a class by its public name.

    `__qualname__` keeps the private name, as pickle finds the class by it.
    """

    def rename(cls: Class) -> Class:
        cls.__name__ = name
        return cls

    return rename
