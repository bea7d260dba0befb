"""Operators on strings."""

from __future__ import annotations

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import BOOL, STRING
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.reducer import MINIMUM
from tilewright.operators import text
from tilewright.operators.conversion import convert
from tilewright.operators.elementwise import elementwise
from tilewright.operators.reduction import reduce
from tilewright.operators.views import reshape

_BASIC_PLANE = 0x10000  # of Unicode, beyond which every letter changes case one for one
_PLAIN_FORMAT = {"precision": -1, "scientific": False, "shortest": False, "width": -1, "fill": ""}


@handles("StringJoin")
def join(call: TfCall) -> Tensor:
    separator = call.attribute("separator")
    joined, *rest = call.tensors
    for part in rest:
        if separator:
            joined = text.concatenate(joined, _stored_text(call, separator))
        joined = text.concatenate(joined, part)
    return joined


@handles("StringLower", "StringUpper")
def change_case(call: TfCall) -> Tensor:
    """With no encoding, only ASCII's letters change."""
    x, case = call[0], call.operator.removeprefix("String").lower()
    is_unicode = call.choice("encoding", ("", "utf-8")) == "utf-8"
    if is_unicode:
        is_plain = reduce(MINIMUM, text.full_match(x, f"[^{_irregular_letters(case)}]*"), range(x.rank))
        require_of_data(
            is_plain[()], f"the {case} case of a letter is not supported, as it is not just one other letter"
        )
    words = text.normalize(reshape(x, [x.size]), [], case_sensitive=True, case=case, locale="" if is_unicode else "C")
    require(scalar.le(x.size, words.size), "a string was lost in changing its case")
    return compute(x.shape, lambda *i: words[flatten(i, x.shape)])


def _irregular_letters(case: str) -> str:
    """Returns those that become several letters, and the sigma that is written otherwise at the end of a word."""
    change = str.lower if case == "lower" else str.upper
    several = "".join(letter for letter in map(chr, range(_BASIC_PLANE)) if len(change(letter)) > 1)
    return several + ("\N{GREEK CAPITAL LETTER SIGMA}" if case == "lower" else "")


@handles("StaticRegexFullMatch")
def full_match(call: TfCall) -> Tensor:
    return text.full_match(call[0], call.attribute("pattern"))


@handles("StringToNumber")
def parse(call: TfCall) -> Tensor:
    return convert(call[0], call.dtype("out_type"))


@handles("AsString")
def write(call: TfCall) -> Tensor:
    for name, default in _PLAIN_FORMAT.items():
        call.choice(name, [default])
    x = call[0]
    if x.dtype.is_float:
        raise UnsupportedError("floats cannot be written as text")
    if x.dtype is BOOL:
        return elementwise(scalar.where, x, _stored_text(call, "true"), _stored_text(call, "false"))
    return convert(x, STRING)


def _stored_text(call: TfCall, value: str) -> Tensor:
    return call.context.stored(np.array(value, object))
