"""`from_torch`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.api.graph import ModelGraph
from tilewright.errors import InputError, ModelError
from tilewright.frontends.torch import require_torch


def from_torch(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ModelGraph:
    """Imports a PyTorch module as a `Graph`, by tracing it with `torch.export`.

    Args:
        module: A `torch.nn.Module`, or a `torch.export.ExportedProgram`, which needs no other argument.
        args: Example arguments to trace the module with.
        kwargs: Example keyword arguments.
        dynamic_shapes: The sizes that are dynamic, as `torch.export.export` takes them.

    Example:
        graph = tw.from_torch(torch.nn.Linear(8, 4).eval(), (torch.randn(2, 8),))
    """
    require_torch()
    import torch

    from tilewright.frontends.torch.exported import import_exported

    if isinstance(module, torch.export.ExportedProgram):
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise InputError("an ExportedProgram has its inputs already: give it alone")
        return ModelGraph(import_exported(module))
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"from_torch takes a torch.nn.Module or an ExportedProgram, not {type(module).__name__}; "
            "a .pt2 file goes to tilewright.compile"
        )
    if not isinstance(args, tuple | list | None):
        raise InputError(f"the example arguments must be a tuple, such as (x,), not {type(args).__name__}")
    if args is None and kwargs is None:
        raise InputError("a module needs example arguments to be traced with: from_torch(module, (x,))")
    examples = tuple(args or ()), dict(kwargs or {})
    trace = functools.partial(torch.export.export, module, *examples, dynamic_shapes=dynamic_shapes)
    try:
        try:
            with torch.enable_grad():  # or the trace would not show the module's own `no_grad` blocks
                exported = trace()
        except RuntimeError:  # autograd refuses some code that is fine for inference, such as a call with `out=`
            with torch.no_grad():
                exported = trace()
    except Exception as error:  # from PyTorch, or from the module's own code
        raise ModelError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
    return ModelGraph(import_exported(exported))
