"""Kernels that pass once over rows of activations. A task is a row."""

import functools
import operator

from glmchat.kernels.cpu.compiler import Bytes, Floats, Integer, Ints, Real
from glmchat.kernels.cpu.values import F32, I32, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu
from glmchat.kernels.cpu.weights import Rounding, WeightRow, gain
from glmchat.kernels.formats import Encoding

COPY_VALUES = 16384


def embed(
    cpu: Cpu,
    codes: Integer,
    scales: Integer,
    overall: Integer,
    tokens: Ints,
    scale: Real,
    out: Floats,
    *,
    encoding: Encoding,
) -> None:
    factor = gain(encoding, overall, scale, is_rounded=False)
    for row in cpu.tasks():
        weights = WeightRow(cpu, encoding, codes, scales, tokens[row])
        for span in cpu.spans(encoding.columns):
            (out + row * encoding.columns)[span] = weights.floats(span) * factor


def copy(cpu: Cpu, source: Ints, out: Ints, count: Integer) -> None:
    """A task is COPY_VALUES of the `count` 4-byte values."""
    for task in cpu.tasks():
        start = task * COPY_VALUES
        stop = (start + COPY_VALUES).at_most(count)
        rest = stop - stop % cpu.lanes
        for first, last, lanes in ((start, rest, cpu.lanes), (rest, stop, 1)):
            for at in cpu.range(first, last, lanes):
                out[whole(at, lanes)] = source[whole(at, lanes)]


def normalize(cpu: Cpu, x: Floats, weight: Floats, eps: Real, out: Floats, *, width: int) -> None:
    for row in cpu.tasks():
        rms_norm(cpu, x + row * width, weight, eps, out + row * width, width)


def rms_norm(cpu: Cpu, x: Pointer, weight: Pointer, eps: Value, out: Pointer, width: int) -> None:
    squares = Variable(cpu.full(0))
    for span in cpu.spans(width):
        squares.value = cpu.fma(x[span], x[span], squares.value)
    factor = 1.0 / cpu.sqrt(cpu.fold(squares.value) / width + eps)
    for span in cpu.spans(width):
        out[span] = x[span] * factor * weight[span]


def swiglu(cpu: Cpu, hidden: Floats, *, width: int) -> None:
    """Each row is gate and then up; gate becomes silu(gate) * up."""
    for row in cpu.tasks():
        gate = hidden + row * (2 * width)
        for span in cpu.spans(width):
            gate[span] = gate[span] / (1.0 + cpu.exp(0.0 - gate[span])) * (gate + width)[span]


def combine(
    cpu: Cpu,
    outputs: Floats,
    weights: Floats,
    scale: Real,
    out: Floats,
    *,
    picks: int,
    width: int,
) -> None:
    for row in cpu.tasks():
        slots, target = [row * picks + pick for pick in range(picks)], out + row * width
        shares = [weights[slot] for slot in slots]
        for span in cpu.spans(width):
            total = cpu.full(0)
            for slot, share in zip(slots, shares, strict=True):
                total = cpu.fma((outputs + slot * width)[span], share, total)
            target[span] = cpu.fma(total, scale, target[span])


def gather(
    cpu: Cpu,
    x: Floats,
    stride: Integer,
    sources: Ints,
    out: Bytes,
    *,
    columns: int,
    rounding: Rounding | None,
) -> None:
    """Lay rows of x out for a product: those that `sources` names, or else all of them."""
    for row in cpu.tasks():
        source = Variable(row)
        with cpu.when(sources.is_null ^ 1):
            source.value = sources[row]
        values = x + source.value * stride
        if rounding is None:
            for span in cpu.spans(columns):
                (out.view(F32) + row * columns)[span] = values[span]
        else:
            target = out + row * rounding.row_bytes(columns)
            for span in cpu.spans(columns, len(rounding.order)):
                _round_block(cpu, values[span], rounding, (target + 2 * span.start).view(I32))


def _round_block(cpu: Cpu, block: Value, rounding: Rounding, out: Pointer) -> None:
    lanes = cpu.lanes
    halves = rounding.order[: 4 * lanes], rounding.order[4 * lanes :]
    parts = [block.pick(half[byte::4]) for half in halves for byte in range(4)]
    # Compared as integers, so that a NaN wins and shows in the product.
    largest = functools.reduce(Value.at_least, (part.view(I32) & 0x7FFFFFFF for part in parts))
    neighbours = [[lane ^ bit for lane in range(lanes)] for bit in (1, 2)]
    neighbours = neighbours[: rounding.shared_lanes.bit_length() - 1]
    for order in neighbours:
        largest = largest.at_least(largest.pick(order))
    scale = largest.view(F32).at_least(1e-20) / 127.0
    inverse = 1.0 / scale
    codes = [cpu.nearest(part * inverse) for part in parts]
    total = functools.reduce(operator.add, codes)
    for order in neighbours:
        total += total.pick(order)
    quads = [
        functools.reduce(operator.or_, ((code & 255) << 8 * i for i, code in enumerate(half)))
        for half in (codes[:4], codes[4:])
    ]
    for index, vector in enumerate([*quads, scale.view(I32), total * -rounding.bias]):
        out[whole(index * lanes, lanes)] = vector
