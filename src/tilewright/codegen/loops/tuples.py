"""Takes tuples apart, so that the later passes and the back ends see only plain values.

A task's own buffer becomes one buffer for each field, so that each can be vectors or registers. A tensor in global
memory keeps the fields of an element together, as NumPy does, and is read and written in 32-bit words.

The fields of one store change at once, so they go through temporaries if their old values are read:

    best = (k, x[k]) if x[k] > best.1 else best      ->      next0 = k if x[k] > best1 else best0
                                                             next1 = x[k] if x[k] > best1 else best1
                                                             best0 = next0; best1 = next1
"""

from __future__ import annotations

import functools
from dataclasses import replace

from tilewright.codegen.loops.minifloats import storage
from tilewright.ir import loops, scalar
from tilewright.ir.dtypes import BOOL, UINT32, UINT64, WORD_BYTES, DType
from tilewright.ir.expr import TRUE, Expr, index, walk
from tilewright.ir.loops import Allocate, Block, Buffer, For, Prefetch, Statement, Store
from tilewright.ir.reducer import CustomReducer
from tilewright.ir.rewrite import expand

WORD_BITS = 8 * WORD_BYTES


def split_tuples(block: Block) -> Block:
    """It also writes out the formulas of custom reducers."""
    has_tuples = any(e.dtype.fields for e in walk(*map(index, loops.expressions(block))))
    has_formulas = any(isinstance(s, Store) and isinstance(s.reducer, CustomReducer) for s in loops.statements(block))
    if not has_tuples and not has_formulas:
        return block
    return loops.map_expressions(_split_block(block), functools.partial(expand, rule=_read_field, done={}))


def in_words(buffer: Buffer) -> Buffer:
    """Returns a buffer of global memory as the loops see it."""
    if not buffer.dtype.fields:
        return buffer
    return buffer._replace(shape=(*buffer.shape, buffer.dtype.bytes // WORD_BYTES), dtype=UINT32)


def _split_block(block: Block) -> Block:
    return tuple(new for statement in block for new in _split(statement))


def _split(statement: Statement) -> Block:
    match statement:
        case Store():
            return _allocated(*_split_store(statement, lane=None))
        case For(kind="vector"):  # which may hold only stores
            parts = [_split_store(store, statement.variable) for store in statement.body if isinstance(store, Store)]
            body = tuple(store for _, stores in parts for store in stores)
            return _allocated([buffer for buffers, _ in parts for buffer in buffers], (replace(statement, body=body),))
        case Allocate(buffer, body) if buffer.dtype.fields:
            return _allocated([_field_buffer(buffer, n) for n in range(len(buffer.dtype.fields))], _split_block(body))
        case Prefetch(buffer, offset) if buffer.dtype.fields:
            is_global = buffer.scope == "global"
            return (Prefetch(in_words(buffer), offset * in_words(buffer).shape[-1]),) if is_global else ()
    return (loops.map_blocks(statement, _split_block),)


def _split_store(store: Store, lane: Expr | None) -> tuple[list[Buffer], Block]:
    """Returns the temporaries that a store needs, and the plain stores that replace it."""
    target, value = store.target, store.value
    if isinstance(store.reducer, CustomReducer):
        value = store.reducer.combine(target, value)
        store = Store(target, value)
    if not target.dtype.fields:
        return [], (store,)
    values = scalar.fields(value)
    temporaries: list[Buffer] = []
    before: Block = ()
    if store.buffer in value.sources:
        shape, at = ((), ()) if lane is None else ((lane.extent,), (lane,))
        temporaries = [Buffer(f"{store.buffer}_next{n}", shape, v.dtype, "stack") for n, v in enumerate(values)]
        before = tuple(Store(buffer.at(*at), v) for buffer, v in zip(temporaries, values, strict=True))
        values = [buffer.at(*at) for buffer in temporaries]
    return temporaries, before + tuple(write for n, v in enumerate(values) for write in _write_field(target, n, v))


def _write_field(target: Expr, position: int, value: Expr) -> Block:
    buffer: Buffer = target.value
    if buffer.scope != "global":
        return (Store(_field_buffer(buffer, position).at(*target.args), value),)
    bits = value if value.dtype is BOOL else scalar.bitcast(value, _bits_of(value.dtype))
    words = [bits, bits >> WORD_BITS] if bits.dtype is UINT64 else [bits]
    return tuple(Store(_word(target, position, n), scalar.cast(word, UINT32)) for n, word in enumerate(words))


def _read_field(e: Expr) -> Expr:
    if e.op != "field":
        return e
    condition, effect = e.args[0].args if e.args[0].op == "guard" else (TRUE, e.args[0])
    if effect.op == "fail":
        return scalar.guard(condition, scalar.field(effect, e.value))
    buffer: Buffer = effect.value
    if buffer.scope != "global":
        return scalar.guard(condition, _field_buffer(buffer, e.value).at(*effect.args))
    low = scalar.guard(condition, _word(effect, e.value, 0))
    if e.dtype is BOOL:
        return scalar.cast(low, BOOL)
    bits = scalar.cast(low, _bits_of(e.dtype))
    if bits.dtype is UINT64:
        bits |= scalar.cast(scalar.guard(condition, _word(effect, e.value, 1)), UINT64) << WORD_BITS
    return scalar.bitcast(bits, e.dtype)


def _word(element: Expr, position: int, number: int) -> Expr:
    """Returns the load of one word of a field, given that of a whole tuple in global memory."""
    offset = element.dtype.numpy.fields[f"f{position}"][1]  # type: ignore[index]
    return in_words(element.value).at(*element.args, offset // WORD_BYTES + number)


def _bits_of(dtype: DType) -> DType:
    """Returns the unsigned type of the same width."""
    return {WORD_BYTES: UINT32, 2 * WORD_BYTES: UINT64}.get(dtype.bytes) or storage(dtype)


def _field_buffer(buffer: Buffer, position: int) -> Buffer:
    return Buffer(f"{buffer.name}_f{position}", buffer.shape, buffer.dtype.fields[position], buffer.scope)


def _allocated(buffers: list[Buffer], block: Block) -> Block:
    for buffer in reversed(buffers):
        block = (Allocate(buffer, block),)
    return block
