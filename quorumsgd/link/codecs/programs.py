"""The CPU kernels of the codecs, as programs that emit vector code for a block at a time."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from quorumsgd.aggregators.kernels.emitter import FLOATS, I32, I64, Emitter, Value
from quorumsgd.link.codecs.blockwise import BLOCK

I8, I16, F32 = ir.IntType(8), ir.IntType(16), FLOATS[4]
LEAST_SCALE = 2.0**-100  # its reciprocal is finite, and its multiples are no denormals
INFINITY_BITS, MAGNITUDE_BITS = 0x7F800000, 0x7FFFFFFF
ROUNDER = 1.5 * 2**23  # adding it to a small float32 leaves the nearest whole number in the low bits
BFLOAT16_NAN = 0xFFFF  # the one that torch rounds to on x86
SIGN_PLACES = [1 << number // 8 for number in range(BLOCK)]  # the bit of each number of a block, within its byte
AHEAD = 2048  # bytes


def encode_integers(e: Emitter, bits: int) -> None:
    blocks, vector, estimate, scales, packed = e.arguments(5)
    b, zero = e.b, 1 << bits - 1
    with e.loop(0, blocks) as block:
        difference = _difference(e, vector, estimate, block)
        largest = e.intrinsic(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, _size_bits(e, difference))
        exact = b.fmul(b.bitcast(e.least(largest, I32(INFINITY_BITS)), F32), F32(1 / (zero - 1)))
        high_bits = b.lshr(b.add(b.bitcast(e.pick(">", exact, F32(LEAST_SCALE)), I32), I32(0xFFFF)), I32(16))
        b.store(b.trunc(high_bits, I16), e.pointer(scales, block, 2, I16), align=1)
        reciprocal = b.fdiv(F32(1), b.bitcast(b.shl(high_bits, I32(16)), F32))
        rounded = b.fadd(b.fmul(difference, e.splat(reciprocal, BLOCK)), _all(F32, ROUNDER + zero))
        stored = b.bitcast(rounded, _vector(I32))
        if bits == 4:
            low, high = _halves(e, stored)
            stored = b.or_(low, b.shl(high, _all(I32, 4, BLOCK // 2)))
        row = _vector(I8, stored.type.count)
        b.store(b.trunc(stored, row), e.pointer(packed, block, row.count, row), align=1)


def decode_integers(e: Emitter, bits: int) -> None:
    blocks, out, estimate, scales, packed = e.arguments(5)
    b, row = e.b, _vector(I8, BLOCK * bits // 8)
    with e.loop(0, blocks) as block:
        stored = b.zext(b.load(e.pointer(packed, block, row.count, row), align=1), _vector(I32, row.count))
        if bits == 4:
            low, high = b.and_(stored, _all(I32, 15, row.count)), b.lshr(stored, _all(I32, 4, row.count))
            stored = _lanes(e, low, high, range(BLOCK))
        levels = b.sitofp(b.sub(stored, _all(I32, 1 << bits - 1)), _vector(F32))
        _store_next_estimate(e, levels, scales, estimate, out, block)


def encode_signs(e: Emitter, bits: int) -> None:
    blocks, vector, estimate, scales, packed = e.arguments(5)
    b, row = e.b, _vector(I8, BLOCK * bits // 8)
    with e.loop(0, blocks) as block:
        difference = _difference(e, vector, estimate, block)
        sums = b.bitcast(_size_bits(e, difference), _vector(F32))
        while sums.type.count > 1:
            sums = b.fadd(*_halves(e, sums))
        mean = b.fmul(b.extract_element(sums, I32(0)), F32(1 / BLOCK))
        b.store(_nearest_bfloat16(e, mean), e.pointer(scales, block, 2, I16), align=1)
        stored = b.select(b.fcmp_ordered(">=", difference, _all(F32, 0)), _vector(I32)(SIGN_PLACES), _all(I32, 0))
        while stored.type.count > row.count:
            stored = b.or_(*_halves(e, stored))
        b.store(b.trunc(stored, row), e.pointer(packed, block, row.count, row), align=1)


def decode_signs(e: Emitter, bits: int) -> None:
    blocks, out, estimate, scales, packed = e.arguments(5)
    b, row = e.b, _vector(I8, BLOCK * bits // 8)
    with e.loop(0, blocks) as block:
        stored = b.zext(b.load(e.pointer(packed, block, row.count, row), align=1), _vector(I32, row.count))
        repeated = _lanes(e, stored, stored, [number % row.count for number in range(BLOCK)])
        is_positive = b.icmp_unsigned("!=", b.and_(repeated, _vector(I32)(SIGN_PLACES)), _all(I32, 0))
        _store_next_estimate(e, b.select(is_positive, _all(F32, 1), _all(F32, -1)), scales, estimate, out, block)


def shortlist(e: Emitter) -> None:
    """List the differences that exceed a bound, and those that equal it while fewer than `count` are listed."""
    blocks, vector, estimate, bound_bits, count, indices, values, length_out = e.arguments(8)
    b = e.b
    length, pending = e.variable(I64(0)), e.variable(I64(0))
    with e.loop(0, blocks) as block:
        is_full = b.icmp_signed(">=", b.load(length), count)
        least = b.add(b.trunc(bound_bits, I32), b.zext(is_full, I32))
        sizes = _size_bits(e, _difference(e, vector, estimate, block))
        b.store(b.bitcast(b.icmp_unsigned(">=", sizes, e.splat(least, BLOCK)), I64), pending)
        start = b.load(length)
        b.store(b.add(start, b.ctpop(b.load(pending))), length)
        with e.loop(start, b.load(length)) as place:
            lanes = b.load(pending)
            index = e.offset(b.cttz(lanes, ir.IntType(1)(1)), block, BLOCK)
            b.store(index, e.pointer(indices, place, 8, I64))
            e.store(b.fsub(e.load(vector, index, 4, 1), e.load(estimate, index, 4, 1)), values, place, 4)
            b.store(b.and_(lanes, b.sub(lanes, I64(1))), pending)  # without its lowest bit
    b.store(b.load(length), e.pointer(length_out, 0, 8, I64))


def _difference(e: Emitter, vector: Value, estimate: Value, block: Value) -> Value:
    return e.b.fsub(_block_of(e, vector, block), _block_of(e, estimate, block))


def _size_bits(e: Emitter, numbers: Value) -> Value:
    """Magnitudes order as their bits do, with NaN above Inf."""
    return e.b.and_(e.b.bitcast(numbers, _vector(I32)), _all(I32, MAGNITUDE_BITS))


def _nearest_bfloat16(e: Emitter, size: Value) -> Value:
    """By hand, since the CPU's own instruction would flush denormals. A tie goes to the even one."""
    b = e.b
    bits = b.bitcast(size, I32)
    is_odd = b.and_(b.lshr(bits, I32(16)), I32(1))
    rounded = b.lshr(b.add(b.add(bits, I32(0x7FFF)), is_odd), I32(16))
    return b.select(b.fcmp_unordered("uno", size, size), I16(BFLOAT16_NAN), b.trunc(rounded, I16))


def _store_next_estimate(e: Emitter, levels: Value, scales: Value, estimate: Value, out: Value, block: Value) -> None:
    b = e.b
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


def _halves(e: Emitter, vector: Value) -> tuple[Value, Value]:
    half = vector.type.count // 2
    return _lanes(e, vector, vector, range(half)), _lanes(e, vector, vector, range(half, 2 * half))


def _lanes(e: Emitter, first: Value, second: Value, which: Sequence[int]) -> Value:
    return e.b.shuffle_vector(first, second, _vector(I32, len(which))(list(which)))
