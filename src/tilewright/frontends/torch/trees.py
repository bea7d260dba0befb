"""The containers in which a model takes and gives its tensors, and the names that those get from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils._pytree import TreeSpec


def nested(spec: TreeSpec, leaves: Iterator[Any]) -> Any:
    """The leaves in the shape of `spec`, with a dict for each container: by its keys or fields, or else by position."""
    if spec.is_leaf():
        return next(leaves)
    keys = getattr(spec.context, "_fields", spec.context)
    return dict(zip(child_keys(keys, spec.num_children), (nested(c, leaves) for c in spec.children()), strict=True))


def child_keys(context: Any, count: int) -> Sequence[str | int]:
    """A dataclass has the keys first in its context, and a defaultdict has them last."""
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        is_list = isinstance(keys, list | tuple) and all(isinstance(key, str | int) for key in keys)
        if is_list and len(keys) == len(set(keys)) == count:
            return list(keys)
    return range(count)


def leaf_names(tree: Any, path: str = "") -> Iterator[str]:
    if not isinstance(tree, dict):
        yield path or "output"
        return
    for key, child in tree.items():
        yield from leaf_names(child, f"{path or 'output'}_{key}" if path or isinstance(key, int) else key)
