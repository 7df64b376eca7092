"""The threads that run a graph of kernel calls, in one native call without the GIL.

One thread, the leader, goes through the calls. It publishes each call's tasks, runs some itself,
and waits only for those that workers have claimed, so a sleeping or descheduled worker delays
nothing. The leader is the calling thread, or after `CpuGraph.start` the first free one.
"""

import os
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from glmchat.kernels.host import allocate
from glmchat.native import libc
from glmchat.native.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_kernel,
    compare_and_swap,
    pause,
    pointer,
)
from glmchat.native.jit import native

# Byte offsets into the shared state. Words that different threads write share no cache line.
_LEFT, _TOTAL, _GRAIN, _KERNEL, _ARGUMENTS, _THREADS, _WAKE_WRITER = range(0, 56, 8)
_DONE, _SLEEPERS, _IS_CLOSED, _ASYNC_TABLE, _CLOCKS = range(128, 768, 128)
_ASYNC_BEGAN, _ASYNC_ENDED = _ASYNC_TABLE + 8, _ASYNC_TABLE + 16

_SPINS = 2000  # some tens of microseconds; after that a waiting thread yields its core
_AWAKE_NS = 3_000_000  # longer than the gap between two layers or two tokens


class KernelCall(NamedTuple):
    """One kernel over some tasks, which all finish before the next call starts."""

    kernel: int
    tasks: int
    arguments: Sequence[Any]  # arrays, integers, floats, or None for a null pointer
    grain: int = 1  # the fewest tasks that are worth handing to another thread
    task_factor: np.ndarray | None = None  # an int64, read at each run, that multiplies `tasks`


class CpuGraph:
    """Kernel calls that can be replayed, like a CUDA graph. It keeps their arrays alive."""

    def __init__(self, pool: "ThreadPool", calls: Sequence[KernelCall]) -> None:
        words = []
        for kernel, tasks, arguments, grain, task_factor in calls:
            words += [kernel, tasks, _word(task_factor), grain, len(arguments)]
            words += map(_word, arguments)
        self._state, self._kept = pool.address, (pool, calls)
        self._words = np.array([*words, 0], np.int64)
        self._table = self._words.ctypes.data

    def __call__(self) -> None:
        _run_graph(self._state, self._table, 0)

    def start(self) -> None:
        """Start on the workers and return at once. Run nothing else on the pool until `finish`."""
        _start_async(self._state, self._table)

    def finish(self) -> float:
        """Help to run what is left, and return the seconds from `start` to the last call's end."""
        return _finish_async(self._state) / 1e9


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self._state = allocate(_CLOCKS + 128 * threads)
        self.address = self._state.ctypes.data
        wake_reader, wake_writer = os.pipe()
        self._state.view(np.int64)[[_THREADS // 8, _WAKE_WRITER // 8]] = threads, wake_writer
        _worker_loop.compile((types.int64,) * 3)
        self.bind([])()
        workers = [
            threading.Thread(
                target=_worker_loop,
                args=(self.address, thread, wake_reader),
                name="glmchat-cpu",
                daemon=True,
            )
            for thread in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        self.close = weakref.finalize(
            self, _shut_down, workers, self._state, wake_reader, wake_writer
        )

    def bind(self, calls: Sequence[KernelCall]) -> CpuGraph:
        return CpuGraph(self, calls)


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return argument or 0


def _shut_down(
    workers: list[threading.Thread], state: np.ndarray, wake_reader: int, wake_writer: int
) -> None:
    state[_IS_CLOSED] = 1
    os.write(wake_writer, bytes(len(workers)))
    for worker in workers:
        worker.join()
    state.view(np.int64)[_SLEEPERS // 8] = 0
    os.close(wake_reader)
    os.close(wake_writer)


@native()
def _run_graph(state: int, table: int, thread: int) -> None:
    words, at = pointer(table, np.int64), 0
    while words[at]:
        kernel, tasks, task_factor, grain = words[at], words[at + 1], words[at + 2], words[at + 3]
        arguments = table + 8 * (at + 5)
        at += 5 + words[at + 4]
        if task_factor:
            tasks *= atomic_load(task_factor)
        if tasks <= grain:
            call_kernel(kernel, arguments, 0, tasks, thread)
            continue
        atomic_store(state + _DONE, 0)
        atomic_store(state + _TOTAL, tasks)
        atomic_store(state + _GRAIN, grain)
        atomic_store(state + _KERNEL, kernel)
        atomic_store(state + _ARGUMENTS, arguments)
        atomic_store(state + _LEFT, tasks)
        _wake_workers(state)
        _run_tasks(state, thread)
        spins = 0
        while atomic_load(state + _DONE) < tasks:
            spins = _spin(spins)


@native()
def _wake_workers(state: int) -> None:
    sleepers = atomic_load(state + _SLEEPERS)
    if sleepers and compare_and_swap(state + _SLEEPERS, sleepers, 0):
        libc.write(atomic_load(state + _WAKE_WRITER), state, sleepers)  # a byte wakes a worker


@native()
def _spin(spins: int) -> int:
    if spins < _SPINS:
        pause()
    else:
        libc.sched_yield()
    return spins + 1


@native()
def _run_tasks(state: int, thread: int) -> None:
    """Claim long runs of tasks first, to read memory in order, then short ones to end together."""
    done, left = 0, atomic_load(state + _LEFT)
    while left:
        share = left // (2 * atomic_load(state + _THREADS))
        count = min(left, max(share, atomic_load(state + _GRAIN)))
        if compare_and_swap(state + _LEFT, left, left - count):
            # The call cannot end while this thread holds tasks, so its fields cannot change now.
            first = atomic_load(state + _TOTAL) - left
            kernel, arguments = atomic_load(state + _KERNEL), atomic_load(state + _ARGUMENTS)
            call_kernel(kernel, arguments, first, first + count, thread)
            done += count
        left = atomic_load(state + _LEFT)
    if done:
        atomic_add(state + _DONE, done)


@native(nogil=False)
def _start_async(state: int, table: int) -> None:
    atomic_store(state + _ASYNC_BEGAN, libc.monotonic_ns(state + _CLOCKS))
    atomic_store(state + _ASYNC_ENDED, 0)
    atomic_store(state + _ASYNC_TABLE, table)
    atomic_add(state + _SLEEPERS, 0)  # a worker that adds itself after this sees the table
    _wake_workers(state)


@native()
def _finish_async(state: int) -> int:
    spins = 0
    while not atomic_load(state + _ASYNC_ENDED):
        spins = 0 if _try_work(state, 0) else _spin(spins)
    return atomic_load(state + _ASYNC_ENDED) - atomic_load(state + _ASYNC_BEGAN)


@native()
def _try_work(state: int, thread: int) -> bool:
    """Run tasks, or lead a started graph that has no leader. Return whether there was work."""
    if atomic_load(state + _LEFT):
        _run_tasks(state, thread)
        return True
    table = atomic_load(state + _ASYNC_TABLE)
    if not table or not compare_and_swap(state + _ASYNC_TABLE, table, 0):
        return False
    _run_graph(state, table, thread)
    atomic_store(state + _ASYNC_ENDED, libc.monotonic_ns(state + _CLOCKS + 128 * thread))
    return True


@native()
def _worker_loop(state: int, thread: int, wake_reader: int) -> None:
    clock = state + _CLOCKS + 128 * thread
    spins = idle_since = 0
    while not atomic_load(state + _IS_CLOSED):
        spins = 0 if _try_work(state, thread) else _spin(spins)
        if spins == _SPINS:
            idle_since = libc.monotonic_ns(clock)
        elif spins > _SPINS and libc.monotonic_ns(clock) - idle_since > _AWAKE_NS:
            atomic_add(state + _SLEEPERS, 1)
            if atomic_load(state + _ASYNC_TABLE) or atomic_load(state + _LEFT):
                _wake_workers(state)  # this one too: the work came before it was counted
            libc.read(wake_reader, clock, 1)
            spins = 0
