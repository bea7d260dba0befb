"""How every front end says which nodes it could not translate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from tilewright.errors import Error, ModelError
from tilewright.ir import builder
from tilewright.ir.graph import Origin


def unsupported(uses: Iterable[tuple[str, str]]) -> str:
    """The message for some operators, each with the name of a node that uses it."""
    return "these operators are not supported: " + ", ".join(f"{operator} (node {name!r})" for operator, name in uses)


@contextlib.contextmanager
def translating(origin: Origin) -> Iterator[None]:
    """What is built inside comes from a node, and errors name it."""
    try:
        with builder.originating(origin):
            yield
    except Error as error:
        raise type(error)(f"{origin}: {error}") from None
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
        # Handlers leave the plainer faults of a node, such as mixed types or a short list, to surface as these.
        raise ModelError(f"{origin} is invalid: {error}") from error
