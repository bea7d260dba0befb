"""Loads and stores: scalar, contiguous, strided or gathered, under the masks of tails and guards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable

from tilewright.codegen.llvm.code import Code, Value, constant, element_type, integer, integers, mangled, vector_type
from tilewright.codegen.llvm.expressions import ExpressionWriter, lane_count
from tilewright.codegen.llvm.intrinsics import write_intrinsic, write_square
from tilewright.errors import literally
from tilewright.ir import polynomial, scalar
from tilewright.ir.conditions import conjuncts
from tilewright.ir.dtypes import BOOL, FLOAT32, DType
from tilewright.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Buffer, Store
from tilewright.ir.reducer import Reducer
from tilewright.schedule.cost.accesses import MAX_SHUFFLED_STRIDE
from tilewright.target import Target

STACK_SLACK = 16  # elements, so that a whole vector fits at the last of them
ZEROS = Value("@zeros", "ptr")  # what a load reads in place of an address that it must not touch


class MemoryWriter(ExpressionWriter):
    def __init__(self, code: Code, target: Target, message_number: Callable[[str], int]) -> None:
        super().__init__(code)
        self.bases: dict[Buffer, Value] = {}
        self.active_lanes: Expr = ONE  # fewer than the vector has, in a tail
        self._target = target
        self._message_number = message_number
        self._readers: dict[object, list[Hashable]] = {}

    def key(self, e: Expr) -> Hashable:
        if self.lane is None or (self.active_lanes.lo > 0 and self.lane not in e.variables):
            return e
        return e, self.active_lanes

    def remember(self, e: Expr, value: Value) -> Value:
        if not e.sources:
            return self.code.remember(e, value)
        key = self.key(e)
        for source in e.sources:
            self._readers.setdefault(source, []).append(key)
        return self.code.remember(key, value)

    def forget(self, buffers: Collection[Buffer]) -> None:
        """Drops the remembered values that read some buffers, as those are about to change."""
        for buffer in buffers:
            for key in self._readers.pop(buffer, ()):
                self.code.known.pop(key, None)

    def leaf(self, e: Expr) -> Value:
        if e.op == "word":
            return self._word(e)
        if e.op == "dot":
            return self._dot(e)
        condition, effect = e.args if e.op == "guard" else (TRUE, e)
        if effect.op == "load":
            loaded = self._load(effect, condition)
            return self.instruction("icmp ne", loaded, integer(0, "i8"), "i1") if e.dtype is BOOL else loaded
        assert effect.op == "fail", f"{e} is not bound"
        mask = self._mask(condition, per_lane=self.lane is not None and self.lane in condition.variables)
        message = literally(effect.value)  # it has no details to fill in
        number = self._message_number(message)  # the first failure stays, as it may be the cause of the rest
        report = f"cmpxchg ptr %run, i64 0, i64 {number} monotonic monotonic"
        self.code.if_else(self.any_lane(mask or integer(1, "i1")), [report], [], is_unlikely=True)
        return constant(0, e.dtype)._replace(depth=self.code.depth)

    def _dot(self, dot: Expr) -> Value:
        """Takes in the dots that this one adds to, as far as their sums fit in 16 bits together."""
        if dot.value.scope == "square":
            return write_square(self, dot.value, *map(self.value, dot.args))
        chain, total = [dot], dot.args[0]
        while len(chain) < dot.value.sums_in_16_bits and total.op == "dot" and total.value == dot.value:
            chain.insert(0, total)
            total = total.args[0]
        start = self.value(total)
        pairs = [(self.value(link.args[1]), self.value(link.args[2])) for link in chain]
        return write_intrinsic(self, dot.value, start, pairs, self._target.lanes(dot.dtype.bytes))

    def store(self, store: Store) -> None:
        buffer, dtype = store.buffer, store.target.dtype
        offset = offset_of(store.target)
        width = self._width(offset)
        value = self.value(store.value)
        if store.reducer:
            if self.lane is not None and width == 1:  # every lane goes into one element
                value = self._combine_lanes(self.splat(value, lane_count(self.lane)), store.reducer, dtype)
            value = self.binary(store.reducer.operation, dtype, self.value(store.target), value)
        if dtype is BOOL:
            value = self.convert("zext", value, "i8")
        value = self.splat(value, width)
        if width > 1 and self._may_keep_old_lanes(store):
            # Or LLVM would make it a masked store, which takes some processors ten times as long as a blend.
            fence = self.code.call(f"llvm.arithmetic.fence.{mangled(value)}", value.type, value)
            value = self.code.here(fence, value.element, value.width)
        mask = self._mask(TRUE, per_lane=width > 1)
        stride = self._stride(offset)
        if width > 1 and stride is not ONE:
            self._masked("scatter", value, self._addresses(buffer, offset, stride), mask, dtype.bytes)
        else:
            self._store_contiguous(store.target, value, mask)
        self.forget([buffer])

    def store_words(self, first: Expr, words: Expr) -> None:
        """Stores a word for each lane. They follow one another in memory, from the element that `first` reads."""
        buffer, offset = first.value, offset_of(first)
        value = self.splat(self.value(words), self._width(offset))
        address = self.address(buffer, self._first(offset))
        if (mask := self._mask(TRUE, per_lane=True)) is None:
            self.code.line(f"store {value}, {address}, align {buffer.dtype.bytes}")
        else:
            self._masked("store", value, address, mask, buffer.dtype.bytes)
        self.forget([buffer])

    def _may_keep_old_lanes(self, store: Store) -> bool:
        """Says whether a store of floats may be a choice between a new value and what was just read from its place."""
        if store.target.dtype is not FLOAT32 or store.buffer.scope == "stack" or self._target.isa.has_mask_registers:
            return False
        operation = store.reducer.operation if store.reducer else store.value.op
        return store.buffer in self._readers and operation in ("select", "min", "max", "load")

    def _combine_lanes(self, vector: Value, reducer: Reducer, dtype: DType) -> Value:
        mask = self._mask(TRUE, per_lane=True)
        if mask is not None:
            vector = self.select(mask, vector, self.value(reducer.identity(dtype)))
        return self.across(reducer.operation, dtype, vector)

    def _store_contiguous(self, target: Expr, value: Value, mask: Value | None) -> None:
        buffer, offset = target.value, offset_of(target)
        alignment = buffer.dtype.bytes
        address = self.address(buffer, self._first(offset))
        if mask is None:
            self.code.line(f"store {value}, {address}, align {alignment}")
        elif value.width == 1:
            self.code.if_else(mask, then=[f"store {value}, {address}, align {alignment}"], otherwise=[])
        elif self._has_spare_lanes(target):
            self.code.line(
                f"store {value}, {self._unless_empty(target, address, lambda: self._sink)}, align {alignment}"
            )
        elif buffer.scope == "stack" and self._has_room(buffer, offset):
            old = self.code.here(f"load {value.type}, {address}, align {alignment}", value.element, value.width)
            self.code.line(f"store {self.select(mask, value, old)}, {address}, align {alignment}")
        elif self.active_lanes.is_const and not self._target.isa.has_mask_registers:
            self._store_in_pieces(value, address, alignment)
        else:
            self._masked("store", value, address, mask, alignment)

    def _store_in_pieces(self, value: Value, address: Value, alignment: int) -> None:
        """Stores a known number of lanes as one piece for each bit of that number: 7 lanes as 4, 2 and 1."""
        first = 0
        for bit in reversed(range(value.width.bit_length())):
            if width := self.active_lanes.value & (1 << bit):
                target = self.code.pure(f"getelementptr {value.element}, {address}, i64 {first}", "ptr", 1, address)
                self.code.line(f"store {self.lanes(value, range(first, first + width))}, {target}, align {alignment}")
                first += width

    @functools.cached_property
    def _sink(self) -> Value:
        """Memory that nothing reads."""
        return self.code.allocate(self._target.isa.vector_bytes)

    def address(self, buffer: Buffer, offset: Expr) -> Value:
        """Adds the terms of outer loops first and the constant last, so that unrolled copies share the rest."""
        address, element = self.bases[buffer], f"i{8 * buffer.dtype.bytes}"
        parts, constant_term = self.terms_by_depth(offset)
        if constant_term:
            parts.append(integer(constant_term))
        for part in parts:
            width = max(address.width, part.width)
            address = self.code.pure(f"getelementptr {element}, {address}, {part}", "ptr", width, address, part)
        return address

    def contiguous(self, buffer: Buffer, offset: Expr, zero: Value, condition: Expr, mask: Value | None) -> Value:
        """Loads a vector if a condition holds, which is the same for all its lanes, and otherwise gives zeros."""
        if condition is FALSE:
            return zero
        address = self.address(buffer, offset)
        if condition is not TRUE:
            address = self.select(self.value(condition), address, ZEROS)
        if mask is not None:
            return self._masked("load", zero, address, mask, buffer.dtype.bytes)
        return self._unmasked_load(buffer, address, zero)

    def _load(self, load: Expr, condition: Expr) -> Value:
        """Loads where `condition` holds, and gives zero elsewhere."""
        buffer, size = load.value, load.dtype.bytes
        offset = offset_of(load)
        width = self._width(offset)
        stride = self._stride(offset)
        zero = Value("zeroinitializer", "i8" if load.dtype is BOOL else element_type(load.dtype), width)
        mask = self._mask(condition, per_lane=width > 1 or self._width(condition) > 1)
        if width > 1 and stride is not ONE:
            may_overread = buffer.scope == "constant" and condition is TRUE and self.active_lanes.lo > 0
            if may_overread and size == 2 and stride is index(2):
                half = self._first(offset) % 2
                if half.is_const:
                    return self._halves(buffer, self._first(offset) - half, half.value, zero)
            if stride is not None and stride.is_const and abs(stride.value) <= MAX_SHUFFLED_STRIDE:
                return self._strided(buffer, self._first(offset), stride.value, zero, mask)
            return self._masked("gather", zero, self._addresses(buffer, offset, stride), mask, size)
        address = self.address(buffer, self._first(offset))
        if mask is None:
            return self._unmasked_load(buffer, address, zero)
        if width > 1 and condition is TRUE and self._has_spare_lanes(load):
            return self._unmasked_load(buffer, self._unless_empty(load, address, lambda: ZEROS), zero)
        if width > 1 and condition is TRUE and self._has_room(buffer, offset):
            loaded = self._unmasked_load(buffer, address, zero)
            # What lies past a weight is some other number. What lies past the stack's may never have been set.
            return loaded if buffer.scope == "constant" else self.select(mask, loaded, zero)
        # A load with every lane masked is slow if its page is not mapped: on Zen 5, by hundreds of cycles each time.
        if width == 1 or mask.width == 1:
            loaded = self._unmasked_load(buffer, self.select(self.any_lane(mask), address, ZEROS), zero)
            return loaded if mask.width == 1 else self.select(mask, loaded, zero._replace(width=mask.width))
        for_all_lanes = scalar.all_of(part for part in conjuncts(condition) if self._width(part) == 1)
        if for_all_lanes is not TRUE:
            address = self.select(self.value(for_all_lanes), address, ZEROS)
        return self._masked("load", zero, address, mask, size)

    def _word(self, word: Expr) -> Value:
        """Loads a word for each lane."""
        buffer, offset = word.args[0].value, offset_of(word.args[0])
        zero = Value("zeroinitializer", element_type(word.dtype), self._width(offset))
        mask = self._mask(TRUE, per_lane=zero.width > 1)
        stride = self._stride(offset)
        if zero.width > 1 and stride is not index(word.value):
            return self._masked("gather", zero, self._addresses(buffer, offset, stride), mask, buffer.dtype.bytes)
        address = self.address(buffer, self._first(offset))
        if mask is None or (buffer.scope == "constant" and self.active_lanes.lo > 0):
            return self._unmasked_load(buffer, address, zero)
        if zero.width == 1:
            return self._unmasked_load(buffer, self.select(mask, address, ZEROS), zero)
        return self._masked("load", zero, address, mask, buffer.dtype.bytes)

    def _unmasked_load(self, buffer: Buffer, address: Value, like: Value) -> Value:
        """Loads without a mask, hoisted out of each loop that is sure to run and does not write the buffer."""
        depth, scopes = self.code.depth, self.code.scopes
        while depth > address.depth and scopes[depth].is_certain and buffer not in scopes[depth].written:
            depth -= 1
        return self.code.at(depth, f"load {like.type}, {address}, align {buffer.dtype.bytes}", like.element, like.width)

    def _halves(self, buffer: Buffer, first: Expr, half: int, zero: Value) -> Value:
        """Loads the lower or upper 16 bits of each word."""
        # Volatile, or one load would serve both halves, and hold a register that the tile needs.
        kind, address = vector_type("i32", zero.width), self.address(buffer, first)
        words = self.code.here(f"load volatile {kind}, {address}, align 2", "i32", zero.width)
        return self.convert("trunc", self.instruction("lshr", words, integer(16 * half, "i32")), zero.element)

    def _strided(self, buffer: Buffer, first: Expr, stride: int, zero: Value, mask: Value | None) -> Value:
        """Loads the stretch that the lanes span as one wider vector, with the gaps masked, and picks out the lanes."""
        width = zero.width
        lowest = min(stride, 0) * (width - 1)
        positions = [n * stride - lowest for n in range(width)]  # of each lane in the stretch
        stretch = zero._replace(width=1 << max(positions).bit_length())
        gap = width  # the first lane of the second operand of a shuffle, which is all false
        lanes = [positions.index(n) if n in positions else gap for n in range(stretch.width)]
        mask = self.shuffle(self.splat(mask or integer(1, "i1"), width), Value("zeroinitializer", "i1", width), lanes)
        loaded = self._masked("load", stretch, self.address(buffer, first + lowest), mask, buffer.dtype.bytes)
        return self.shuffle(loaded, loaded, positions)

    def _masked(self, access: str, value: Value, address: Value, mask: Value | None, alignment: int) -> Value:
        mask = self.splat(mask or integer(1, "i1"), value.width)
        reads = access in ("load", "gather")
        arguments = (address, mask, value) if reads else (value, address, mask)
        call = self.code.call(
            f"llvm.masked.{access}.{mangled(value)}.{mangled(address)}", value.type if reads else "void", *arguments
        )
        call = call.replace(f"{address},", f"{address.type} align {alignment} {address.name},", 1)
        if reads:
            return self.code.here(call, value.element, value.width)
        self.code.line(call)
        return value

    def _addresses(self, buffer: Buffer, offset: Expr, stride: Expr | None) -> Value:
        """Returns the address of each lane, from 32-bit offsets where they fit, which halves the cost of a gather."""
        width = self._width(offset)
        if stride is None or not stride.is_const or abs(stride.value) * width >= 2**31:
            return self.address(buffer, offset)
        first = self.address(buffer, self._first(offset))
        offsets = integers([n * stride.value for n in range(width)], "i32")
        return self.code.pure(f"getelementptr i{8 * buffer.dtype.bytes}, {first}, {offsets}", "ptr", width, first)

    def _mask(self, condition: Expr, *, per_lane: bool) -> Value | None:
        """Returns where an access happens, for each lane or for all of them at once, or None for everywhere."""
        guard = None if condition is TRUE else self.value(condition)
        tail = self._tail_mask(per_lane=per_lane)
        return self.instruction("and", guard, tail) if guard and tail else guard or tail

    def _tail_mask(self, *, per_lane: bool) -> Value | None:
        if self.lane is None:
            return None
        if not per_lane:
            return None if self.active_lanes.lo > 0 else self.value(self.active_lanes > 0)
        width = lane_count(self.lane)
        if self.active_lanes.lo >= width:
            return None
        if self.active_lanes.is_const:
            return integers([int(n < self.active_lanes.value) for n in range(width)], "i1")
        count = self.convert("trunc", self.value(scalar.maximum(self.active_lanes, 0)), "i32")
        return self.instruction("icmp slt", integers(range(width), "i32"), count, "i1")

    def _has_room(self, buffer: Buffer, offset: Expr) -> bool:
        """Says whether lanes past a tail may be touched, which needs no masks and lets a buffer become registers."""
        if buffer.scope == "stack":
            first = self._first(offset)
            return self.active_lanes.lo > 0 or (first.lo >= 0 and first.hi < index(buffer.size).lo)
        return buffer.scope == "constant" and self.active_lanes.lo > 0

    def _has_spare_lanes(self, access: Expr) -> bool:
        """Says whether a tail may be accessed as a whole vector, because the rest of it is a row's padding."""
        buffer = access.value
        if not buffer.has_spare_lanes or self.lane is None:
            return False
        is_aligned = self._first(offset_of(access)) % lane_count(self.lane) is ZERO
        return is_aligned and (buffer.scope != "stack" or self._is_in_its_row(access))

    def _is_in_its_row(self, access: Expr) -> bool:
        """Says whether a vector starts inside a row for certain. One that has no active lanes may start anywhere."""
        is_fixed = access.value.scope == "stack" and access.args[-1].hi < index(access.value.shape[-1]).lo
        return self.active_lanes.lo > 0 or is_fixed

    def _unless_empty(self, access: Expr, address: Value, elsewhere: Callable[[], Value]) -> Value:
        """Returns the address of a vector, or another if it may have no active lanes and then has none."""
        if self._is_in_its_row(access):
            return address
        return self.select(self.value(self.active_lanes > 0), address, elsewhere())

    def _width(self, e: Expr) -> int:
        return lane_count(self.lane) if self.lane is not None and self.lane in e.variables else 1

    def _stride(self, offset: Expr) -> Expr | None:
        return None if self.lane is None else polynomial.coefficient_of(offset, self.lane)

    def _first(self, offset: Expr) -> Expr:
        """Returns the offset of the first lane, where the lanes are a fixed stride apart."""
        if self.lane is None or self.lane not in offset.variables:
            return offset
        terms = polynomial.terms(offset)
        return polynomial.from_terms({term: terms[term] for term in terms if self.lane not in term.variables})
