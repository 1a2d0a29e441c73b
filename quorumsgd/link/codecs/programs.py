"""The CPU kernels of `Integers`, as programs that emit vector code for a block at a time."""

from typing import Any

from llvmlite import ir

from quorumsgd.aggregators.kernels.emitter import FLOATS, I32, Emitter, Value
from quorumsgd.link.codecs.blockwise import BLOCK

I8, I16, F32 = ir.IntType(8), ir.IntType(16), FLOATS[4]
LEAST_SCALE = 2.0**-100  # its reciprocal is finite, and its multiples are no denormals
INFINITY_BITS, MAGNITUDE_BITS = 0x7F800000, 0x7FFFFFFF
ROUNDER = 1.5 * 2**23  # adding it to a small float32 leaves the nearest whole number in the low bits
AHEAD = 2048  # bytes


def encode(e: Emitter, bits: int) -> None:
    blocks, vector, estimate, scales, packed = e.arguments(5)
    b, zero = e.b, 1 << bits - 1
    with e.loop(0, blocks) as block:
        difference = b.fsub(_block_of(e, vector, block), _block_of(e, estimate, block))
        # Magnitudes order as their bits do, with NaN above Inf.
        sizes = b.and_(b.bitcast(difference, _vector(I32)), _all(I32, MAGNITUDE_BITS))
        largest = e.intrinsic(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, sizes)
        exact = b.fmul(b.bitcast(e.least(largest, I32(INFINITY_BITS)), F32), F32(1 / (zero - 1)))
        high_bits = b.lshr(b.add(b.bitcast(e.pick(">", exact, F32(LEAST_SCALE)), I32), I32(0xFFFF)), I32(16))
        b.store(b.trunc(high_bits, I16), e.pointer(scales, block, 2, I16), align=1)
        reciprocal = b.fdiv(F32(1), b.bitcast(b.shl(high_bits, I32(16)), F32))
        rounded = b.fadd(b.fmul(difference, e.splat(reciprocal, BLOCK)), _all(F32, ROUNDER + zero))
        stored = b.bitcast(rounded, _vector(I32))
        if bits == 4:
            low, high = (_lanes(e, stored, stored, range(start, start + BLOCK // 2)) for start in (0, BLOCK // 2))
            stored = b.or_(low, b.shl(high, _all(I32, 4, BLOCK // 2)))
        row = _vector(I8, stored.type.count)
        b.store(b.trunc(stored, row), e.pointer(packed, block, row.count, row), align=1)


def decode(e: Emitter, bits: int) -> None:
    blocks, out, estimate, scales, packed = e.arguments(5)
    b, row = e.b, _vector(I8, BLOCK * bits // 8)
    with e.loop(0, blocks) as block:
        stored = b.zext(b.load(e.pointer(packed, block, row.count, row), align=1), _vector(I32, row.count))
        if bits == 4:
            low, high = b.and_(stored, _all(I32, 15, row.count)), b.lshr(stored, _all(I32, 4, row.count))
            stored = _lanes(e, low, high, range(BLOCK))
        levels = b.sitofp(b.sub(stored, _all(I32, 1 << bits - 1)), _vector(F32))
        high_bits = b.zext(b.load(e.pointer(scales, block, 2, I16), align=1), I32)
        change = b.fmul(levels, e.splat(b.bitcast(b.shl(high_bits, I32(16)), F32), BLOCK))
        e.store(b.fadd(_block_of(e, estimate, block), change), out, b.mul(block, block.type(BLOCK)), 4)


def _block_of(e: Emitter, address: Value, block: Value) -> Value:
    first = e.b.mul(block, block.type(BLOCK))
    for line in range(0, 4 * BLOCK, 64):
        e.prefetch(address, first, 4, AHEAD + line)
    return e.load(address, first, 4, BLOCK)


def _vector(element: Any, lanes: int = BLOCK) -> Any:
    return ir.VectorType(element, lanes)


def _all(element: Any, number: float, lanes: int = BLOCK) -> Value:
    return _vector(element, lanes)([number] * lanes)


def _lanes(e: Emitter, first: Value, second: Value, which: range) -> Value:
    return e.b.shuffle_vector(first, second, _vector(I32, len(which))(list(which)))
