"""The link as CUDA streams and events."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from glmchat.kernels.link import Fence

_PAGE = 4096


class Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def copy(self, target: int, source: int, size: int) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)

    def after(self, fence: Fence | None) -> None:
        if fence is not None:
            self._stream.wait_event(fence)

    def mark(self, is_timed: bool = False) -> Fence:
        event = cupy.cuda.Event(disable_timing=not is_timed)
        event.record(self._stream)
        return event


class CudaLink:
    def __init__(self, compute_stream: Any) -> None:
        self.compute = Stream(compute_stream)
        self.up = Stream(cupy.cuda.Stream(non_blocking=True))
        self.down = Stream(cupy.cuda.Stream(non_blocking=True))
        self._pinned: list[np.ndarray] = []

    def seconds_between(self, start: Fence, stop: Fence) -> float:
        return cupy.cuda.get_elapsed_time(start, stop) / 1000

    def pin(self, memory: np.ndarray) -> bool:
        # The driver faults pages in on one thread, at a tenth of the rate that all cores reach.
        threads = os.cpu_count() or 1
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda pages: pages.fill(0), np.array_split(memory[::_PAGE], threads)))
        try:
            runtime.hostRegister(memory.ctypes.data, memory.size, 0)
        except runtime.CUDARuntimeError:
            return False
        self._pinned.append(memory)
        return True

    def close(self) -> None:
        for lane in (self.compute, self.up, self.down):
            lane.mark().synchronize()
        while self._pinned:
            memory = self._pinned.pop()
            runtime.hostUnregister(memory.ctypes.data)
