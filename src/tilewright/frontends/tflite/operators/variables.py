"""Resource variables and lookup tables."""

from __future__ import annotations

from tilewright.errors import UnsupportedError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.resources import Handle, Table, variable_handle
from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, literal, reduce_axis
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.interpret import constant_value
from tilewright.ir.reducer import MINIMUM
from tilewright.operators.views import reshape


@handles("VAR_HANDLE")
def handle(call: TfliteCall) -> Handle:
    call.redundant("container", "shared_name")  # which `variable_handle` reads
    return variable_handle(call.operator)


@handles("READ_VARIABLE")
def read(call: TfliteCall) -> Tensor:
    return call.context.resources.read(call.handle(0))


@handles("ASSIGN_VARIABLE")
def assign(call: TfliteCall) -> list[Tensor]:
    call.context.resources.assign(call.handle(0), call[1])
    return []


@handles("HASHTABLE")
def table_handle(call: TfliteCall) -> Handle:
    call.redundant("key_dtype", "value_dtype")
    return Handle(f"table {call.option('table_id', 0)}")


@handles("HASHTABLE_IMPORT")
def fill_table(call: TfliteCall) -> list[Tensor]:
    """A table keeps what it is first given."""
    keys, values = call[1], call[2]
    if constant_value(keys) is None or constant_value(values) is None:
        raise UnsupportedError("a lookup table must be filled from stored tensors")
    table = Table(reshape(keys, [keys.size]), reshape(values, [keys.size]))
    call.context.resources.tables.setdefault(call.handle(0), table)
    return []


def _table(call: TfliteCall) -> Table:
    if (table := call.context.resources.tables.get(call.handle(0))) is None:
        raise UnsupportedError("the lookup table is read before it is filled")
    return table


@handles("HASHTABLE_SIZE")
def table_size(call: TfliteCall) -> Tensor:
    return literal([_table(call).keys.size], dtype=call.result.dtype)


@handles("HASHTABLE_FIND")
def look_up(call: TfliteCall) -> Tensor:
    """Compares each key with all those of the table."""
    (keys, values), wanted, default = _table(call), call[1], call.single(2)
    k, missing = reduce_axis(keys.size), scalar.cast(keys.size, INT32)

    def first_match(*i: Expr) -> Expr:
        return builder.reduce(MINIMUM, scalar.where(scalar.eq(keys[k], wanted[i]), scalar.cast(k, INT32), missing), [k])

    found = compute(wanted.shape, first_match)
    return compute(
        found.shape, lambda *i: scalar.where(found[i] < missing, values[scalar.cast(found[i], INDEX)], default)
    )
