"""The words that kernels are written in, lowered to plain LLVM that any processor can run.

A kernel is a Python function that runs once, to emit its code. So `for ... in range(4)` unrolls,
and `for ... in cpu.range(n)` becomes a loop. Nothing is reassociated: the order of a sum is the
order written, which is what makes a row's bits independent of its neighbours.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from glmchat.kernels.cpu.values import (
    BITS,
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    Index,
    Operand,
    Pointer,
    Span,
    Value,
)

Pair = Sequence[Value]  # two vectors of bytes

CACHE_LINE = 64
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000


class Cpu:
    lanes = 4  # float32 values in a vector register
    registers = 16
    byte_bias = 0  # 128 where `byte_dot` takes unsigned weights

    def __init__(self, function: ir.Function) -> None:
        self._builder = builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        builder.branch(body)  # the entry block holds the stack's variables alone
        builder.position_at_end(body)
        words, self._first, self._last, self.thread = (Value(builder, a) for a in function.args)
        self.arguments = Pointer.at(words, I64)

    def finish(self) -> None:
        self._builder.ret_void()

    def tasks(self) -> Iterator[Value]:
        """Loop over this call's share of the step."""
        return self.range(self._first, self._last)

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Value]:
        builder = self._builder
        first, before = self.integer(start), builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Value(builder, builder.phi(I64))
        index.raw.add_incoming(first.raw, before)
        builder.cbranch((index < stop).raw, body, after)
        builder.position_at_end(body)
        yield index
        index.raw.add_incoming((index + step).raw, builder.block)
        builder.branch(test)
        builder.position_at_end(after)

    def spans(self, width: int, lanes: int = 0) -> Iterator[Span]:
        """Cover `width` elements with a loop over whole vectors, and then what is left."""
        lanes = lanes or self.lanes
        rest = width % lanes
        if width >= lanes:
            yield from (Span(start, lanes, lanes) for start in self.range(0, width - rest, lanes))
        if rest:
            yield Span(self.integer(width - rest), rest, lanes)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self._builder.if_then(condition.raw)

    def integer(self, value: Index) -> Value:
        return value if isinstance(value, Value) else Value(self._builder, I64(value))

    def vector(self, values: Sequence[float], kind: ir.Type = F32) -> Value:
        return Value(self._builder, ir.Constant(ir.VectorType(kind, len(values)), list(values)))

    def full(self, value: float, kind: ir.Type = F32) -> Value:
        return self.vector([value] * self.lanes, kind)

    def local(self, count: int, kind: ir.Type = F32) -> Pointer:
        """Reserve a small array on the stack."""
        with self._builder.goto_entry_block():
            place = self._builder.alloca(ir.ArrayType(kind, count))
        place.align = CACHE_LINE
        return Pointer(self._builder, place, kind)

    def call(self, name: str, result: ir.Type, *operands: Value) -> Value:
        module, raw = self._builder.module, [operand.raw for operand in operands]
        signature = ir.FunctionType(result, [operand.type for operand in raw])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self._builder, self._builder.call(function, raw))

    def prefetch(self, start: Pointer, size: int) -> None:
        """Ask for `size` bytes, which need not exist."""
        read, second_level, data = (Value(self._builder, I32(flag)) for flag in (0, 2, 1))
        for offset in range(0, size, CACHE_LINE):
            line = Value(self._builder, (start.view(I8) + offset).raw)
            self.call("llvm.prefetch.p0", ir.VoidType(), line, read, second_level, data)

    def fma(self, a: Value, b: Operand, c: Operand) -> Value:
        """Return a * b + c, for a vector `a`."""
        others = (a.wrap(a.paired_with(other)[1]) for other in (b, c))
        return self.call(f"llvm.fmuladd.v{a.lanes}f{BITS[a.kind]}", a.raw.type, a, *others)

    def sqrt(self, scalar: Value) -> Value:
        return self.call("llvm.sqrt.f32", F32, scalar)

    def nearest(self, x: Value) -> Value:
        """Round floats below 2^22 to int32."""
        return (x + _ROUNDER).view(I32) - _ROUNDER_BITS

    def polynomial(self, x: Value, coefficients: Sequence[float]) -> Value:
        total = self.vector([coefficients[-1]] * x.lanes, x.kind)
        for coefficient in coefficients[-2::-1]:
            total = self.fma(total, x, coefficient)
        return total

    def exp(self, x: Value) -> Value:
        """Give 0 below -60, before products of the result could become slow subnormals."""
        bounded = x.at_least(-61.0).at_most(88.0)
        twos = self.nearest(bounded * math.log2(math.e))
        for part_of_ln2 in (0.693359375, math.log(2) - 0.693359375):
            bounded = self.fma(twos.to(F32), -part_of_ln2, bounded)
        power = self.polynomial(bounded, [1 / math.factorial(n) for n in range(7)])
        return (x < -60.0).choose(self.full(0), power * ((twos + 127) << 23).view(F32))

    def fold(self, x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
        """Reduce a vector to a scalar."""
        while x.lanes > 1:
            half = x.lanes // 2
            x = combine(x.part(0, half), x.part(half, half))
        return x.lane(0)

    def sums(self, vectors: Sequence[Value]) -> Value:
        """Put the sum of vector i in lane i. Each is added in the same order as by `fold`."""
        count = 1 << (len(vectors) - 1).bit_length()
        level, width = [*vectors, *[vectors[0]] * (count - len(vectors))], vectors[0].lanes
        while width > 1:
            width, half = width // 2, len(level) // 2
            if half:
                pairs = [_exchange(a, b, width) for a, b in zip(level, level[half:], strict=False)]
            else:
                low = [lane for lane in range(level[0].lanes) if not lane & width]
                pairs = [(level[0].pick(low), level[0].pick(lane + width for lane in low))]
            level = [first + second for first, second in pairs]
        return level[0]

    def transposed(self, rows: Sequence[Value]) -> list[Value]:
        square, width = list(rows), len(rows) // 2
        while width:
            for i in (i for i in range(len(square)) if not i & width):
                square[i], square[i + width] = _exchange(square[i], square[i + width], width)
            width //= 2
        return square

    # A lowering replaces the words from here on.

    def widen_halves(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def narrow_to_halves(self, x: Value) -> Value:
        """Round floats within float16's range, and return their bits."""
        return x.to(F16).view(I16)

    def look_up(self, table: Sequence[int], nibbles: Value) -> Value:
        """Replace each byte, below 16, with its entry in the table."""
        entries, result = self.vector(table, I8), nibbles.raw
        for lane in range(nibbles.lanes):
            entry = entries.lane(nibbles.lane(lane) & 15)
            result = self._builder.insert_element(result, entry.raw, I32(lane))
        return nibbles.wrap(result)

    def small_dot(self, total: Value, weights: Pair, x: Pair) -> Value:
        """As `byte_dot`, for weights from 0 to 63."""
        return self.byte_dot(total, weights, x)

    def byte_dot(self, total: Value, weights: Pair, x: Pair) -> Value:
        """Add to each int32 lane the products of its eight bytes. No x is -128."""
        for left, right in zip(weights, x, strict=True):
            pairs = _add_neighbours(left.to(I16) * right.to(I16), I16)
            total += _add_neighbours(pairs, I32)
        return total


def _add_neighbours(x: Value, kind: ir.Type) -> Value:
    even, odd = (x.pick(range(first, x.lanes, 2)).to(kind) for first in (0, 1))
    return even + odd


def _exchange(a: Value, b: Value, width: int) -> tuple[Value, Value]:
    """Swap the odd runs of `width` lanes in `a` with the even runs in `b`."""
    order = [lane + a.lanes - width if lane & width else lane for lane in range(a.lanes)]
    return a.pick(order, b), a.pick((lane + width for lane in order), b)
