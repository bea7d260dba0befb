"""Loads and stores: scalar, contiguous, strided or gathered, under the masks of tails and guards."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable

from tilewright.codegen.llvm.code import Code, Value, constant, element_type, integer, integers, mangled, vector_type
from tilewright.codegen.llvm.expressions import ExpressionWriter, lane_count
from tilewright.codegen.llvm.intrinsics import write_intrinsic
from tilewright.errors import literally
from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import ONE, TRUE, Expr, index
from tilewright.ir.indexing import offset_of
from tilewright.ir.loops import Buffer, Store
from tilewright.target import Target

MAX_SHUFFLED_STRIDE = 4
STACK_SLACK = 16  # elements, so that a whole vector fits at the last of them
ZEROS = Value("@zeros", "ptr")


class MemoryWriter(ExpressionWriter):
    def __init__(self, code: Code, target: Target, message_number: Callable[[str], int]) -> None:
        super().__init__(code)
        self.bases: dict[Buffer, Value] = {}
        self.active: Expr = ONE  # how many lanes are
        self._target = target
        self._message_number = message_number
        self._readers: dict[object, list[Hashable]] = {}

    def key(self, e: Expr) -> Hashable:
        if self.lane is None or (self.active.lo > 0 and self.lane not in e.variables):
            return e
        return e, self.active

    def remember(self, e: Expr, value: Value) -> Value:
        if not e.sources:
            return self.code.remember(e, value)
        key = self.key(e)
        for source in e.sources:
            self._readers.setdefault(source, []).append(key)
        return self.code.remember(key, value)

    def forget(self, buffers: Collection[Buffer]) -> None:
        for buffer in buffers:
            for key in self._readers.pop(buffer, ()):
                self.code.known.pop(key, None)

    def leaf(self, e: Expr) -> Value:
        if e.op == "word":
            return self._word(e)
        if e.op == "dot":
            total, left, right = map(self.value, e.args)
            return write_intrinsic(self, e.value, total, left, right, self._target.lanes(e.dtype.bytes))
        condition, effect = e.args if e.op == "guard" else (TRUE, e)
        if effect.op == "load":
            loaded = self._load(effect, condition)
            return self.instruction("icmp ne", loaded, integer(0, "i8"), "i1") if e.dtype is BOOL else loaded
        assert effect.op == "fail", f"{e} is not bound"
        mask = self._mask(condition, self.lane is not None and self.lane in condition.variables)
        message = literally(effect.value)  # it has no details to fill in
        number = self._message_number(message)  # the first failure stays, as it may be the cause of the rest
        report = f"cmpxchg ptr %run, i64 0, i64 {number} monotonic monotonic"
        self.code.if_else(self.any_lane(mask or integer(1, "i1")), [report], [])
        return constant(0, e.dtype)._replace(depth=self.code.depth)

    def store(self, store: Store) -> None:
        target, dtype = store.target, store.target.dtype
        offset, value = offset_of(target), self.value(store.value)
        width = self._width(offset)
        if store.reducer:
            if self.lane is not None and width == 1:
                value = self.splat(value, lane_count(self.lane))
                if mask := self._mask(TRUE, True):
                    value = self.select(mask, value, self.value(store.reducer.identity(dtype)))
                value = self.across(store.reducer.operation, dtype, value)
            value = self.binary(store.reducer.operation, dtype, self.value(target), value)
        value = self.splat(self.convert("zext", value, "i8") if dtype is BOOL else value, width)
        mask, step = self._mask(TRUE, width > 1), self._step(offset)
        if width > 1 and step is not ONE:
            self._masked("scatter", value, self._addresses(store.buffer, offset, step), mask, dtype.bytes)
        else:
            address = self.address(store.buffer, self._first(offset))
            if mask and width > 1 and store.buffer.scope == "stack" and self._has_room(store.buffer, offset):
                old = self.code.here(f"load {value.type}, {address}, align {dtype.bytes}", value.element, width)
                value, mask = self.select(mask, value, old), None
            plain = f"store {value}, {address}, align {dtype.bytes}"
            if mask is None:
                self.code.line(plain)
            elif width == 1:
                self.code.if_else(mask, [plain], [])
            else:
                self._masked("store", value, address, mask, dtype.bytes)
        self.forget([store.buffer])

    def address(self, buffer: Buffer, offset: Expr) -> Value:
        """Adds the terms of outer loops first and the constant last, so that unrolled copies share the rest."""
        address, element = self.bases[buffer], f"i{8 * buffer.dtype.bytes}"
        parts, last = self.terms_by_depth(offset)
        for part in parts + ([integer(last)] if last else []):
            width = max(address.width, part.width)
            address = self.code.pure(f"getelementptr {element}, {address}, {part}", "ptr", width, address, part)
        return address

    def contiguous(self, buffer: Buffer, offset: Expr, like: Value) -> Value:
        return self._plain(buffer, self.address(buffer, offset), like)

    def _load(self, load: Expr, condition: Expr) -> Value:
        buffer, offset, size = load.value, offset_of(load), load.dtype.bytes
        width, step = self._width(offset), self._step(offset)
        zero = Value("zeroinitializer", "i8" if load.dtype is BOOL else element_type(load.dtype), width)
        mask = self._mask(condition, width > 1 or self._width(condition) > 1)
        if width > 1 and step is not ONE:
            is_padded = buffer.scope == "constant" and condition is TRUE and self.active.lo > 0
            if is_padded and size == 2 and step is index(2) and (half := self._first(offset) % 2).is_const:
                return self._halves(buffer, self._first(offset) - half, half.value, zero)
            if step is not None and step.is_const and abs(step.value) <= MAX_SHUFFLED_STRIDE:
                return self._strided(buffer, self._first(offset), step.value, zero, mask)
            return self._masked("gather", zero, self._addresses(buffer, offset, step), mask, size)
        address = self.address(buffer, self._first(offset))
        if mask is None:
            return self._plain(buffer, address, zero)
        if width > 1 and condition is TRUE and self._has_room(buffer, offset):
            return self.select(mask, self._plain(buffer, address, zero), zero)
        if width == 1 or (mask.width == 1 and not self._target.isa.has_masked_memory):
            loaded = self._plain(buffer, self.select(self.any_lane(mask), address, ZEROS), zero)
            return loaded if mask.width == 1 else self.select(mask, loaded, zero._replace(width=mask.width))
        return self._masked("load", zero, address, mask, size)

    def _word(self, word: Expr) -> Value:
        """The lanes' words follow one another, or are all the same."""
        buffer, offset = word.args[0].value, offset_of(word.args[0])
        zero = Value("zeroinitializer", element_type(word.dtype), self._width(offset))
        address, mask = self.address(buffer, self._first(offset)), self._mask(TRUE, zero.width > 1)
        if mask is None or (buffer.scope == "constant" and self.active.lo > 0):
            return self._plain(buffer, address, zero)
        if zero.width == 1:
            return self._plain(buffer, self.select(mask, address, ZEROS), zero)
        return self._masked("load", zero, address, mask, buffer.dtype.bytes)

    def _plain(self, buffer: Buffer, address: Value, like: Value) -> Value:
        """A load leaves each loop that surely runs and leaves its buffer alone."""
        depth, scopes = self.code.depth, self.code.scopes
        while depth > address.depth and scopes[depth].is_certain and buffer not in scopes[depth].written:
            depth -= 1
        return self.code.at(depth, f"load {like.type}, {address}, align {buffer.dtype.bytes}", like.element, like.width)

    def _halves(self, buffer: Buffer, first: Expr, half: int, zero: Value) -> Value:
        """The lower or upper 16 bits of each word."""
        # Volatile, or one load would serve both halves, and hold a register that the tile needs.
        kind, address = vector_type("i32", zero.width), self.address(buffer, first)
        words = self.code.here(f"load volatile {kind}, {address}, align 2", "i32", zero.width)
        return self.convert("trunc", self.instruction("lshr", words, integer(16 * half, "i32")), zero.element)

    def _strided(self, buffer: Buffer, first: Expr, step: int, zero: Value, mask: Value | None) -> Value:
        """Loads the whole stretch, but for the gaps, and picks out the lanes."""
        width = zero.width
        lanes = [n * step - min(step, 0) * (width - 1) for n in range(width)]
        wide = zero._replace(width=1 << max(lanes).bit_length())
        spread = [lanes.index(n) if n in lanes else width for n in range(wide.width)]
        mask = self.shuffle(self.splat(mask or integer(1, "i1"), width), Value("zeroinitializer", "i1", width), spread)
        loaded = self._masked("load", wide, self.address(buffer, first - lanes[0]), mask, buffer.dtype.bytes)
        return self.shuffle(loaded, loaded, lanes)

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

    def _addresses(self, buffer: Buffer, offset: Expr, step: Expr | None) -> Value:
        """The address of each lane, from 32-bit offsets where they fit, which halves the cost of a gather."""
        width = self._width(offset)
        if step is None or not step.is_const or abs(step.value) * width >= 2**31:
            return self.address(buffer, offset)
        first, steps = (
            self.address(buffer, self._first(offset)),
            integers([n * step.value for n in range(width)], "i32"),
        )
        return self.code.pure(f"getelementptr i{8 * buffer.dtype.bytes}, {first}, {steps}", "ptr", width, first)

    def _mask(self, condition: Expr, per_lane: bool) -> Value | None:
        """Where an access happens, for each lane or for all of them at once. None for everywhere."""
        masks = [] if condition is TRUE else [self.value(condition)]
        if self.lane is not None and self.active.lo < (lane_count(self.lane) if per_lane else 1):
            if not per_lane:
                masks.append(self.value(self.active > 0))
            elif self.active.is_const:
                masks.append(integers([int(n < self.active.value) for n in range(lane_count(self.lane))], "i1"))
            else:
                count = self.convert("trunc", self.value(scalar.maximum(self.active, 0)), "i32")
                masks.append(self.instruction("icmp slt", integers(range(lane_count(self.lane)), "i32"), count, "i1"))
        return self.instruction("and", masks[0], masks[1]) if len(masks) == 2 else masks[0] if masks else None

    def _has_room(self, buffer: Buffer, offset: Expr) -> bool:
        """Whether the lanes past a tail may be touched: that needs no masks, and lets a buffer become registers."""
        if buffer.scope == "stack":
            first = self._first(offset)
            return self.active.lo > 0 or (first.lo >= 0 and first.hi < index(buffer.size).lo)
        return buffer.scope == "constant" and self.active.lo > 0 and not self._target.isa.has_masked_memory

    def _width(self, e: Expr) -> int:
        return lane_count(self.lane) if self.lane is not None and self.lane in e.variables else 1

    def _step(self, offset: Expr) -> Expr | None:
        return None if self.lane is None else polynomial.coefficient_of(offset, self.lane)

    def _first(self, offset: Expr) -> Expr:
        """The offset of the first lane, where each lane is a fixed step from the last."""
        if self.lane is None or self.lane not in offset.variables:
            return offset
        return polynomial.from_terms(
            {m: c for m, c in polynomial.terms(offset).items() if self.lane not in m.variables}
        )
