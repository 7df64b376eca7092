"""Norms, clamps and rotations of query and key heads, and their way into the cache."""

import math
from typing import NamedTuple

from glmchat.kernels.base import PAGE_TOKENS
from glmchat.kernels.cpu.activations import rms_norm
from glmchat.kernels.cpu.compiler import Floats, Integer, Ints, Real, Words
from glmchat.kernels.cpu.values import F32, F64, I16, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu

_LARGEST_HALF = 65504.0


class RopeShape(NamedTuple):
    pairs: int
    start: int
    is_interleaved: bool


def normalize_heads(
    cpu: Cpu,
    x: Floats,
    dim: Integer,
    weight: Floats,
    bias: Floats,
    eps: Real,
    *,
    width: int,
    has_bias: bool,
) -> None:
    """A task is one head of one row."""
    for index in cpu.tasks():
        head = x + index * dim
        if has_bias:
            total = Variable(cpu.full(0))
            for span in cpu.spans(width):
                total.value += head[span]
            mean = cpu.fold(total.value) / width
            for span in cpu.spans(width):
                head[span] -= mean
        rms_norm(cpu, head, weight, eps, head, width)
        if has_bias:
            for span in cpu.spans(width):
                head[span] += bias[span]


def clamp(cpu: Cpu, x: Floats, limit: Real, *, width: int) -> None:
    for row in cpu.tasks():
        values = x + row * width
        for span in cpu.spans(width):
            values[span] = values[span].at_most(limit).at_least(0.0 - limit)


def rotate(
    cpu: Cpu,
    x: Floats,
    heads: Integer,
    dim: Integer,
    positions: Ints,
    frequencies: Floats,
    gain: Real,
    *,
    shape: RopeShape,
) -> None:
    for row in cpu.tasks():
        for span in cpu.spans(shape.pairs):
            angles = frequencies[whole(span.start, span.count)] * positions[row].to(F32)
            cos, sin = (wave * gain for wave in _cos_and_sin(cpu, angles))
            for head in cpu.range(row * heads, (row + 1) * heads):
                values = x + head * dim + shape.start
                if shape.is_interleaved:
                    _rotate_neighbours(values + 2 * span.start, cos, sin)
                else:
                    first, second = (whole(span.start + i, span.count) for i in (0, shape.pairs))
                    a, b = values[first], values[second]
                    values[first], values[second] = a * cos - b * sin, a * sin + b * cos


def _rotate_neighbours(values: Pointer, cos: Value, sin: Value) -> None:
    lanes, span = range(2 * cos.lanes), whole(0, 2 * cos.lanes)
    a, b = values[span].pick(lanes[::2]), values[span].pick(lanes[1::2])
    order = (lane // 2 + lane % 2 * cos.lanes for lane in lanes)
    values[span] = (a * cos - b * sin).pick(order, a * sin + b * cos)


def _cos_and_sin(cpu: Cpu, angles: Value) -> tuple[Value, Value]:
    """Angles reach a million, so whole turns come off in float64."""
    turns = angles.to(F64) * (1 / math.tau)
    rounder = 1.5 * 2**52
    rest = (turns - ((turns + rounder) - rounder)) * math.tau
    cos, sin = (
        cpu.polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + odd) for n in range(10)])
        for odd in (0, 1)
    )
    return cos.to(F32), (sin * rest).to(F32)


def store_in_cache(
    cpu: Cpu,
    x: Floats,
    positions: Ints,
    sequences: Ints,
    pages: Words,
    most_pages: Integer,
    offset: Integer,
    *,
    width: int,
    is_half: bool,
) -> None:
    for row in cpu.tasks():
        position = positions[row]
        page = pages[sequences[row] * most_pages + position // PAGE_TOKENS]
        place = Pointer.at(page + offset, I16 if is_half else F32) + position % PAGE_TOKENS * width
        for span in cpu.spans(width):
            values = (x + row * width)[span]
            if is_half:
                values = values.at_most(_LARGEST_HALF).at_least(-_LARGEST_HALF)
            place[span] = cpu.narrow_to_halves(values) if is_half else values
