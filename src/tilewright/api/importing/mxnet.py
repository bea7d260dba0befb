"""`from_mxnet`."""

from __future__ import annotations

import glob
import numbers
import os
from collections.abc import Sequence
from pathlib import Path

from tilewright.api.graph import ModelGraph
from tilewright.errors import InputError, ModelError
from tilewright.frontends.interface import Shapes, checked_request

_SYMBOL_ENDING = "-symbol.json"


def from_mxnet(
    prefix: str | os.PathLike[str],
    epoch: int = 0,
    shapes: Shapes | None = None,
    *,
    outputs: Sequence[str] | None = None,
) -> ModelGraph:
    """Imports an MXNet checkpoint as a `Graph`. MXNet need not be installed.

    Args:
        prefix: The start of the paths of `PREFIX-symbol.json` and `PREFIX-0000.params`.
        epoch: The number in the name of the `.params` file.
        shapes: As for `compile`.
        outputs: As for `compile`.

    Example:
        graph = tw.from_mxnet("resnet-18", 0, {"data": (1, 3, 224, 224)})
    """
    if not isinstance(prefix, str | os.PathLike):
        raise InputError(f"prefix must be the path of a saved checkpoint, not {type(prefix).__name__}")
    if not isinstance(epoch, numbers.Integral) or epoch < 0:
        raise InputError(f"epoch must be a whole number, 0 or more, but is {epoch!r}")
    request = checked_request(shapes, outputs)
    stem = os.path.expanduser(os.fsdecode(prefix)).removesuffix(_SYMBOL_ENDING)
    symbol, params = Path(stem + _SYMBOL_ENDING), Path(f"{stem}-{epoch:04}.params")
    if os.path.isfile(symbol) and not os.path.exists(params):
        saved = sorted(map(os.path.basename, glob.glob(f"{glob.escape(stem)}-[0-9]*.params")))
        advice = f": choose the epoch of one of {', '.join(saved)}" if saved else ""
        raise ModelError(f"{params} does not exist{advice}")
    from tilewright.frontends.mxnet.checkpoint import read_checkpoint  # with its operators, which take time to import

    return ModelGraph(read_checkpoint(symbol, params, request.shapes, request.outputs))
