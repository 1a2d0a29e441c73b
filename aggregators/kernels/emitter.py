"""A small vocabulary for writing vector kernels as LLVM IR, and the frame that every kernel shares.

A kernel is `void kernel(int64 *slots)`, and every thread calls it with the same slots. Each thread claims spans of
columns from a shared counter. The cut into spans is fixed, so no result depends on the number of threads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

from llvmlite import ir

Value = Any  # llvmlite has no type information
I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS = {4: ir.FloatType(), 8: ir.DoubleType()}  # by size in bytes

STRIDE = 64  # a kernel is given a multiple of this many columns; the rest are copied to a padded tail
FRAME_SLOTS = ("next_span", "non_finite", "spans", "span_width", "body_width", "body_rows", "tail_rows")


class Element(Enum):
    """How the values of a row are stored."""

    BFLOAT16 = "bfloat16", 2
    FLOAT16 = "float16", 2
    FLOAT32 = "float32", 4
    FLOAT64 = "float64", 8

    def __init__(self, _: str, size: int) -> None:
        self.size = size
        self.wide = max(size, 4)  # the size once it is read


@dataclass(frozen=True)
class Machine:
    triple: str
    cpu: str
    features: str

    @property
    def vector_bytes(self) -> int:
        flags = self.features.split(",")
        if "+avx512f" in flags:
            return 64
        return 32 if "+avx" in flags else 16

    @property
    def tile(self) -> int:
        """The side of the largest square of accumulators that fits in the vector registers."""
        return 4 if self.vector_bytes == 64 or self._is_arm else 3

    @property
    def widens_float16(self) -> bool:
        return self._is_arm or "+f16c" in self.features.split(",")

    @property
    def _is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


@dataclass(frozen=True)
class Span:
    index: Value
    start: Value
    stop: Value
    rows: Value  # the address of a table of row addresses


class Emitter:
    """Builds one kernel. Addresses are plain integers, and `size` is the size of an element in bytes."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.module = ir.Module()
        self.module.triple = machine.triple
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [I64]), "kernel")
        self.b = ir.IRBuilder(function.append_basic_block())
        self._slots = function.args[0]

    def finish(self) -> str:
        self.b.ret_void()
        return str(self.module)

    def arguments(self, count: int) -> list[Value]:
        return [self.integer_at(self._slots, len(FRAME_SLOTS) + index) for index in range(count)]

    @contextmanager
    def spans(self) -> Iterator[Span]:
        """Repeat the enclosed code for each span that this thread claims. The last span is the tail."""
        b = self.b
        count, width, body, body_rows, tail_rows = (self.integer_at(self._slots, slot) for slot in range(2, 7))
        claim, work, done = (b.append_basic_block() for _ in range(3))
        b.branch(claim)
        b.position_at_end(claim)
        index = b.atomic_rmw("add", self.pointer(self._slots, 0, 8, I64), I64(1), "monotonic")
        b.cbranch(b.icmp_signed("<=", index, count), work, done)
        b.position_at_end(work)
        is_tail, start = b.icmp_signed("==", index, count), b.mul(index, width)
        yield Span(
            index,
            b.select(is_tail, body, start),
            b.select(is_tail, b.add(body, I64(STRIDE)), self.least(b.add(start, width), body)),
            b.select(is_tail, tail_rows, body_rows),
        )
        b.branch(claim)
        b.position_at_end(done)

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
        b = self.b
        counter = self.variable(_integer(start))
        test, body, done = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.load(counter)
        b.cbranch(b.icmp_signed("<", index, _integer(stop)), body, done)
        b.position_at_end(body)
        yield index
        b.store(b.add(index, I64(step)), counter)
        b.branch(test)
        b.position_at_end(done)

    @contextmanager
    def pieces(self, span: Span, width: int) -> Iterator[tuple[Value, Value]]:
        """Repeat the enclosed code for each run of `width` columns in the span."""
        with self.loop(span.start, span.stop, width) as start:
            yield start, self.least(self.b.add(start, I64(width)), span.stop)

    def variable(self, initial: Value) -> Value:
        with self.b.goto_entry_block():  # only there does LLVM move it to a register
            cell = self.b.alloca(initial.type)
        self.b.store(initial, cell)
        return cell

    def scratch(self, size: int) -> Value:
        """Return the address of `size` bytes on this thread's stack."""
        memory = self.b.alloca(ir.IntType(8), size)
        memory.align = 64
        return self.b.ptrtoint(memory, I64)

    def own_memory(self, argument: int, size: Value) -> Value:
        """Take `size` bytes for this thread from the memory that an argument points to, and return their address."""
        slot = self.pointer(self._slots, len(FRAME_SLOTS) + argument, 8, I64)
        return self.b.atomic_rmw("add", slot, size, "monotonic")

    def any_lane(self, mask: Value) -> Value:
        bits = ir.IntType(mask.type.count)
        return self.b.icmp_unsigned("!=", self.b.bitcast(mask, bits), bits(0))

    def count_lanes(self, mask: Value) -> Value:
        return self.b.ctpop(self.b.zext(self.b.bitcast(mask, ir.IntType(mask.type.count)), I64))

    def least(self, a: Value, b: Value) -> Value:
        return self.b.select(self.b.icmp_signed("<", a, b), a, b)

    def pick(self, comparison: str, a: Value, b: Value) -> Value:
        """Return the lane-wise minimum for "<" and the maximum for ">"; each is one instruction."""
        return self.b.select(self.b.fcmp_ordered(comparison, a, b), a, b)

    def offset(self, base: Value, index: Value, size: Value = 1) -> Value:
        return self.b.add(_integer(base), self.b.mul(_integer(index), _integer(size)))

    def integer_at(self, address: Value, index: Value) -> Value:
        return self.b.load(self.pointer(address, index, 8, I64))

    def double_at(self, address: Value, index: Value) -> Value:
        return self.b.load(self.pointer(address, index, 8, FLOATS[8]))

    def load(self, address: Value, index: Value, size: int, lanes: int) -> Value:
        return self.b.load(self.pointer(address, index, size, ir.VectorType(FLOATS[size], lanes)), align=size)

    def read(self, row: Value, column: Value, element: Element, lanes: int) -> Value:
        """Load some values of a row, at their wide size."""
        if element.size > 2:
            return self.load(row, column, element.size, lanes)
        b, floats = self.b, ir.VectorType(FLOATS[4], lanes)
        bits = b.load(self.pointer(row, column, 2, ir.VectorType(I16, lanes)), align=2)
        if element is Element.FLOAT16:
            return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
        value = b.bitcast(b.shl(b.zext(bits, ir.VectorType(I32, lanes)), self.splat(I32(16), lanes)), floats)
        # Without the fence LLVM picks between the integers, with two instructions in place of one.
        return self.intrinsic(f"llvm.arithmetic.fence.v{lanes}f32", floats, value)

    def store(self, vector: Value, address: Value, index: Value, size: int) -> None:
        vector = self.resize(vector, size)
        self.b.store(vector, self.pointer(address, index, size, vector.type), align=size)

    def prefetch(self, address: Value, index: Value, size: int, ahead: int) -> None:
        """Ask for the cache line `ahead` bytes further on. This cannot fault, even past the end of a row."""
        pointer = self.pointer(self.offset(address, ahead), index, size, ir.IntType(8))
        self.intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def constant(self, number: float, size: int, lanes: int) -> Value:
        return ir.VectorType(FLOATS[size], lanes)([number] * lanes)

    def splat(self, scalar: Value, lanes: int) -> Value:
        first = self.b.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def resize(self, vector: Value, size: int) -> Value:
        wanted = ir.VectorType(FLOATS[size], vector.type.count)
        return vector if vector.type == wanted else (self.b.fpext if size == 8 else self.b.fptrunc)(vector, wanted)

    def broadcast(self, address: Value, index: Value, size: int, lanes: int) -> Value:
        return self.splat(self.b.load(self.pointer(address, index, size, FLOATS[size])), lanes)

    def magnitude(self, vector: Value) -> Value:
        return self.intrinsic(f"llvm.fabs.{_name(vector)}", vector.type, vector)

    def zero_below(self, floor: Value, vector: Value) -> Value:
        return self.b.select(self.b.fcmp_ordered("<", self.magnitude(vector), floor), vector.type(None), vector)

    def packed(self, vector: Value, mask: Value) -> Value:
        """Return a vector that starts with the chosen lanes."""
        name = f"llvm.experimental.vector.compress.{_name(vector)}"
        return self.intrinsic(name, vector.type, vector, mask, vector.type(ir.Undefined))

    def copy(self, target: Value, source: Value, size: Value) -> None:
        pointers = [self.pointer(address, 0, 1, ir.IntType(8)) for address in (target, source)]
        self.intrinsic("llvm.memcpy.inline.p0.p0.i64", ir.VoidType(), *pointers, size, ir.IntType(1)(0))

    def add_product(self, cell: Value, a: Value, b: Value) -> None:
        # Only fusing is allowed: the other fast-math flags assume that NaN and Inf do not exist.
        product = self.b.fmul(a, b, flags=["contract"])
        self.b.store(self.b.fadd(self.b.load(cell), product, flags=["contract"]), cell)

    def add_lanes_to(self, address: Value, index: Value, vector: Value) -> None:
        """Add the sum of a vector's lanes to a float64 in memory, always in the same order."""
        vector = self.resize(vector, 8)
        while (half := vector.type.count // 2) > 0:
            masks = [ir.VectorType(I32, half)(list(range(start, start + half))) for start in (0, half)]
            vector = self.b.fadd(*(self.b.shuffle_vector(vector, vector, mask) for mask in masks))
        total = self.b.fadd(self.double_at(address, index), self.b.extract_element(vector, I32(0)))
        self.b.store(total, self.pointer(address, index, 8, FLOATS[8]))

    @contextmanager
    def watch(self, size: int, lanes: int) -> Iterator[Any]:
        """Yield a function to show vectors to. If one is not finite, the `non_finite` slot is set."""
        zero = self.constant(0, size, lanes)
        cell = self.variable(zero)

        def show(vectors: list[Value]) -> None:
            local = self.variable(zero)  # keeps the chain that runs from one column to the next short
            for vector in vectors:
                self.add_product(local, vector, zero)  # 0 for a number, NaN for NaN and Inf
            self.b.store(self.b.fadd(self.b.load(cell), self.b.load(local)), cell)

        yield show
        seen = self.b.load(cell)
        found = self.b.zext(self.any_lane(self.b.fcmp_unordered("uno", seen, seen)), I64)
        self.b.atomic_rmw("or", self.pointer(self._slots, 1, 8, I64), found, "monotonic")

    def pointer(self, address: Value, index: Value, size: int, kind: Value) -> Value:
        return self.b.inttoptr(self.offset(address, index, size), kind.as_pointer())

    def intrinsic(self, name: str, returns: Value, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.b.call(self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments)


def _name(vector: Value) -> str:
    return f"v{vector.type.count}{vector.type.element.intrinsic_name}"


def _integer(value: Value) -> Value:
    return I64(value) if isinstance(value, int) else value
