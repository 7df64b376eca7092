"""Reads each format where it lies: as float32, or as bytes for integer dot products."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from glmchat.kernels.cpu.targets import Target
from glmchat.kernels.cpu.values import (
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Span,
    Value,
    whole,
)
from glmchat.kernels.cpu.vocabulary import Cpu, Pair
from glmchat.kernels.formats import E2M1, Encoding, Format
from glmchat.units import ceil_div

LANE_COLUMNS = 8  # a block is two vectors of bytes, so an int32 lane sums eight columns

_E2M1_BIAS = 12  # twice a value, plus this, is a small unsigned byte
_E2M1_BYTES = [int(2 * value) + _E2M1_BIAS for value in E2M1]
_E2M1_FORMATS = (Format.MXFP4, Format.NVFP4)


@dataclass(frozen=True)
class Rounding:
    """How activations are rounded to 8 bits and laid out to meet one kind of weights.

    A block is four vectors: two of bytes, each lane's float32 scale, and the int32 that each
    lane's dot product starts from, which cancels the bias of the weights.
    """

    order: tuple[int, ...]  # the column, within a block, of each byte
    bias: int
    shared_lanes: int = 1  # lanes with one scale and one starting sum

    def row_bytes(self, columns: int) -> int:
        block = len(self.order)
        return ceil_div(columns, block) * 2 * block


@functools.cache
def rounding_for(encoding: Encoding, target: Target, is_packed: bool) -> Rounding | None:
    """Return None for weights that integer dot products cannot take."""
    block, group = LANE_COLUMNS * target.lowering.lanes, encoding.group
    if encoding.is_float or encoding.format is Format.FP8:
        return None
    if block % group and not _has_one_scale(encoding, block):
        return None
    columns = range(block)
    if encoding.bits == 4:
        order = [*columns[::2], *columns[1::2]]
        bias = 8 if encoding.format is Format.INT4 else _E2M1_BIAS
    else:
        order, bias = [*columns], target.lowering.byte_bias
        if not _has_one_scale(encoding, block):  # then a lane must keep to one group
            order.sort(key=lambda column: column & 4)
    return Rounding(tuple(order), bias, min(group, 32) // LANE_COLUMNS if is_packed else 1)


def _has_one_scale(encoding: Encoding, block: int) -> bool:
    return encoding.group % block == 0 or encoding.group >= encoding.columns


class Block(NamedTuple):
    halves: Pair  # in the order of a Rounding
    scales: Value


class WeightRow:
    """One row of a matrix. What it reads is still to be multiplied by `gain`."""

    def __init__(self, cpu: Cpu, encoding: Encoding, codes: Value, scales: Value, row: Value):
        self._cpu, self._encoding = cpu, encoding
        self.codes = Pointer.at(codes, I8) + row * (encoding.columns * encoding.bits // 8)
        if not encoding.is_float:
            kind = I8 if encoding.format in _E2M1_FORMATS else F32
            first = row // encoding.block_rows * encoding.scale_shape[1]
            self._scales = Pointer.at(scales, kind) + first

    def floats(self, span: Span) -> Value:
        cpu, stored = self._cpu, self._encoding.format
        if stored is Format.F32:
            return self.codes.view(F32)[span]
        if stored is Format.BF16:
            return (self.codes.view(I16)[span].to(I32, is_signed=False) << 16).view(F32)
        if stored is Format.F16:
            return cpu.widen_halves(self.codes.view(I16)[span])
        if stored is Format.FP8:
            values = _widen_e4m3(cpu, self.codes[span])
        elif stored is Format.INT8:
            values = self.codes[span].to(F32)
        else:
            low, high = self._nibbles(span)
            order = (column // 2 + column % 2 * low.lanes for column in range(span.lanes))
            nibbles = low.pick(order, high).to(I16, is_signed=False)
            values = (nibbles - 8).to(F32) if stored is Format.INT4 else _widen_e2m1(cpu, nibbles)
        return values * self._scales_of(span, 1)

    def block(self, span: Span) -> Block:
        cpu, encoding = self._cpu, self._encoding
        is_uniform = _has_one_scale(encoding, span.lanes)
        if encoding.bits == 4:
            first, second = self._nibbles(span)
            if encoding.format in _E2M1_FORMATS:
                first, second = (cpu.look_up(_E2M1_BYTES, half) for half in (first, second))
        else:
            quads = (self.codes[span] ^ -cpu.byte_bias).view(I32)
            lanes = range(quads.lanes)
            parts = (lanes[: cpu.lanes], lanes[cpu.lanes :])
            first, second = (
                quads.pick(part).view(I8)
                for part in (parts if is_uniform else (lanes[::2], lanes[1::2]))
            )
        groups = 1 if is_uniform else span.lanes // encoding.group
        return Block((first, second), self._scales_of(span, groups))

    def _nibbles(self, span: Span) -> tuple[Value, Value]:
        packed = self.codes[Span(span.start // 2, span.count // 2, span.lanes // 2)]
        return packed & 15, packed >> 4

    def _scales_of(self, span: Span, groups: int) -> Value:
        """Share a vector's lanes among the scales of the `groups` that a span covers."""
        cpu, encoding = self._cpu, self._encoding
        present = min(groups, ceil_div(span.count, encoding.group))
        scales = self._scales[whole(span.start // encoding.group, present)]
        if encoding.format is Format.MXFP4:
            scales = (scales.to(I32, is_signed=False) << 23).view(F32)
        elif encoding.format is Format.NVFP4:
            scales = _widen_e4m3(cpu, scales)
        return scales.pick(min(i * groups // cpu.lanes, present - 1) for i in range(cpu.lanes))


def gain(encoding: Encoding, overall: Value, scale: Value, is_rounded: bool) -> Value:
    """Return `scale` times the factors that a WeightRow leaves out."""
    if encoding.format in _E2M1_FORMATS:
        scale *= 0.5 if is_rounded else 2.0**14
    if encoding.format in (Format.FP8, Format.NVFP4):
        scale *= 2.0**8
    return scale * Pointer.at(overall, F32)[0] if encoding.format is Format.NVFP4 else scale


def add_dot(cpu: Cpu, encoding: Encoding, total: Value, weights: Pair, x: Pair) -> Value:
    dot = cpu.byte_dot if encoding.bits == 8 else cpu.small_dot
    return dot(total, [half.view(I8) for half in weights], [half.view(I8) for half in x])


def _widen_e4m3(cpu: Cpu, codes: Value) -> Value:
    """Move the bits to their places in a float16, which reads them 2^8 too small."""
    return cpu.widen_halves((codes.to(I16) << 7) & ~0x4000)


def _widen_e2m1(cpu: Cpu, nibbles: Value) -> Value:
    """Likewise, 2^14 too small."""
    return cpu.widen_halves((nibbles & 7) << 9 | (nibbles & 8) << 12)
