"""Device memory, and getting values in and out of it without the copy engines."""

import functools
import itertools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from glmchat.kernels.base import Array, Backend, Mailbox, Matrix
from glmchat.kernels.cuda.launcher import Address, Launcher, pack
from glmchat.kernels.formats import Encoding, HostMatrix
from glmchat.units import ceil_div, round_up

_ALIGNMENT = 256
_SLAB_BYTES = 64 << 20  # cudaMalloc rounds up to 2 MB, so dense weights share slabs
_STAGING_BYTES = 16 << 20
_FIXED_SCRATCH_BYTES = 136 << 20  # holds the attention splits of 16 rows of 128 heads
_COPY_THREADS, _COPY_BLOCKS = 256, 1 << 16


@functools.cache
def pack_layout(encoding: Encoding) -> bytes:
    """Return the `Layout` of weights.cuh."""
    reciprocal = 0 if encoding.is_float else ceil_div(1 << 32, encoding.group)
    groups = encoding.scale_shape[1]
    return pack(encoding.rows, encoding.columns, groups, reciprocal, encoding.block_rows)


@dataclass(frozen=True)
class DeviceMatrix:
    """Dense weights, in their stored layout."""

    encoding: Encoding
    parts: bytes  # the `Parts` of weights.cuh


def pack_parts(matrix: Matrix) -> bytes:
    assert isinstance(matrix, DeviceMatrix)
    return matrix.parts


@dataclass
class _Slab:
    memory: Any
    used: int = 0


def _allocate(size: int) -> Any:
    try:
        return cupy.cuda.Memory(max(size, 1))
    except runtime.CUDARuntimeError as error:
        if "cudaErrorMemoryAllocation" not in str(error):
            raise
        raise MemoryError(f"The GPU has no room for {size:,} more bytes.") from error


def _array(memory: Any, shape: tuple[int, ...], dtype: type | np.dtype) -> Array:
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


class DeviceBackend(Backend):
    """Buffers are CuPy arrays, and everything that touches them runs on `stream`."""

    def __init__(self, is_exact: bool) -> None:
        super().__init__(is_exact)
        self._launch = Launcher()
        self.stream = self._launch.stream
        self._lock = threading.Lock()  # for what loader threads share: the slabs and the staging
        self._slabs: list[_Slab] = []
        self._staging = self.mailbox((_STAGING_BYTES,), np.uint8)
        self._staged_bytes = 0
        self._fixed_scratch = _allocate(_FIXED_SCRATCH_BYTES)
        self._large_scratch: Any = None

    def zeros(self, shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> Array:
        memory = _allocate(math.prod(shape) * np.dtype(dtype).itemsize)
        runtime.memsetAsync(memory.ptr, 0, memory.size, self.stream.ptr)
        return _array(memory, shape, dtype)

    def mailbox(self, shape: tuple[int, ...], dtype: type) -> Mailbox:
        count = math.prod(shape)
        size = max(count * np.dtype(dtype).itemsize, 1)
        pinned = cupy.cuda.PinnedMemory(size, runtime.hostAllocMapped)
        pointer = cupy.cuda.PinnedMemoryPointer(pinned, 0)
        host: np.ndarray = np.frombuffer(pointer, dtype, count).reshape(shape)
        host.fill(0)
        mapped = cupy.cuda.UnownedMemory(pinned.ptr, size, pinned, 0)
        return Mailbox(host, _array(mapped, shape, dtype))

    def address(self, buffer: Array) -> int:
        return buffer.data.ptr

    def upload(self, values: np.ndarray, out: Array) -> None:
        assert (values.dtype, values.size) == (out.dtype, out.size) and out.flags.c_contiguous
        self._upload_bytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8), out.data.ptr)

    def download(self, buffer: Array) -> np.ndarray:
        assert buffer.flags.c_contiguous
        values = np.empty(buffer.nbytes, np.uint8)
        with self._lock:
            for start in range(0, max(values.size, 1), _STAGING_BYTES):
                piece = values[start : start + _STAGING_BYTES]
                self._copy_bytes(buffer.data.ptr + start, self._staging.device.data.ptr, piece.size)
                self.synchronize()
                piece[...] = self._staging.host[: piece.size]
            self._staged_bytes = 0
        return values.view(buffer.dtype).reshape(buffer.shape)

    def matrix(self, weights: HostMatrix) -> Matrix:
        addresses = [self._place(part.size) for part in weights.parts]
        for part, address in zip(weights.parts, addresses, strict=True):
            self._upload_bytes(part, address)
        return DeviceMatrix(weights.encoding, pack(*addresses))

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        return self._launch.record(operations)

    def synchronize(self) -> None:
        self.stream.synchronize()

    def close(self) -> None:
        self.synchronize()
        self._slabs.clear()
        self._fixed_scratch = self._large_scratch = None

    def copy(self, source: Array, out: Array) -> None:
        assert source.nbytes == out.nbytes and source.flags.c_contiguous and out.flags.c_contiguous
        self._copy_bytes(source.data.ptr, out.data.ptr, out.nbytes)

    def _scratch(self, *sizes: int) -> list[Address]:
        """Lend an operation buffers of these sizes, which the next operation will overwrite."""
        starts = [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
        total, memory = starts.pop(), self._fixed_scratch
        if total > memory.size:
            assert not self._launch.is_recording
            if self._large_scratch is None or total > self._large_scratch.size:
                self.synchronize()
                self._large_scratch = None
                self._large_scratch = _allocate(total)
            memory = self._large_scratch
        return [Address(memory.ptr + start) for start in starts]

    def _place(self, size: int) -> Address:
        """Find room for weights, which stay until `close`."""
        size = round_up(size, _ALIGNMENT)
        if not size:
            return Address(0)
        with self._lock:
            slab = next((one for one in self._slabs if one.used + size <= one.memory.size), None)
            if slab is None:
                slab = _Slab(_allocate(size if size > _SLAB_BYTES // 2 else _SLAB_BYTES))
                self._slabs.append(slab)
            slab.used += size
            return Address(slab.memory.ptr + slab.used - size)

    def _upload_bytes(self, values: np.ndarray, target: int) -> None:
        step = _STAGING_BYTES // 8  # the GPU reads one piece while the host stages the next
        for start in range(0, values.size, step):
            piece = values[start : start + step]
            with self._lock:
                if self._staged_bytes + piece.size > _STAGING_BYTES:
                    self.synchronize()
                    self._staged_bytes = 0
                place = self._staged_bytes
                self._staged_bytes += round_up(piece.size, _ALIGNMENT)
                self._staging.host[place : place + piece.size] = piece
                self._copy_bytes(self._staging.device.data.ptr + place, target + start, piece.size)

    def _copy_bytes(self, source: int, target: int, size: int) -> None:
        word_bytes = math.gcd(source, target, size, 16)
        word = {16: "uint4", 8: "u32", 4: "u32"}.get(word_bytes, "u8")
        blocks = min(ceil_div(size, word_bytes * _COPY_THREADS), _COPY_BLOCKS)
        arguments = map(Address, (source, target, size))
        self._launch(f"copy<{word}>", (blocks,), (_COPY_THREADS,), *arguments)
