"""The threads that run a table of steps in one native call.

The caller leads. It offers each step's tasks, takes its share, and waits only for tasks that
others have taken. So a helper that is asleep, or has lost its core, delays nobody.
"""

import functools
import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from glmchat.kernels.cpu.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_kernel,
    pause,
    pointer,
    swap_if,
)
from glmchat.kernels.host import allocate
from glmchat.kernels.jit import native

# Byte offsets into the shared state. Words that different threads write are far apart.
_LEFT, _TOTAL, _GRAIN, _KERNEL, _ARGUMENTS, _THREADS = range(0, 48, 8)
_DONE, _SLEEPERS, _IS_CLOSED, _CLOCKS = range(128, 640, 128)

_SPINS = 2000  # some tens of microseconds; after that a waiting thread yields its core
_AWAKE_NS = 3_000_000  # longer than the gap between two layers or two tokens
_MONOTONIC = time.CLOCK_MONOTONIC

_yield = types.ExternalFunction("sched_yield", types.intc())
_clock = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))
_read, _write = (
    types.ExternalFunction(name, types.intp(types.intc, types.intp, types.intp))
    for name in ("read", "write")
)


class Step(NamedTuple):
    """One kernel over some tasks, which all finish before the next step starts."""

    kernel: int
    tasks: int
    arguments: Sequence[Any]  # arrays, integers, floats, or None for a null pointer
    grain: int = 1  # the fewest tasks that are worth handing to another thread
    times: np.ndarray | None = None  # multiplies `tasks` by a word that an earlier step wrote


class Team:
    def __init__(self, threads: int) -> None:
        self._state = allocate(_CLOCKS + 128 * threads)
        self._state.view(np.int64)[_THREADS // 8] = threads
        self._address = self._state.ctypes.data
        bell, self._ringer = os.pipe()
        _help.compile((types.int64,) * 3)
        self.bind([])()
        helpers = [
            threading.Thread(
                target=_help, args=(self._address, thread, bell), name="glmchat-cpu", daemon=True
            )
            for thread in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        self.close = weakref.finalize(self, _dismiss, helpers, self._state, bell, self._ringer)

    def bind(self, steps: Sequence[Step]) -> Callable[[], None]:
        """Return a call that runs the steps, and keeps their memory alive."""
        words = []
        for step in steps:
            words += [step.kernel, step.tasks, _word(step.times), step.grain, len(step.arguments)]
            words += map(_word, step.arguments)
        return functools.partial(self._run, np.array(words, np.int64), steps)

    def _run(self, table: np.ndarray, _steps: Sequence[Step]) -> None:
        _lead(self._address, table, self._ringer)


def _word(argument: Any) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0]
    return argument or 0


def _dismiss(helpers: list[threading.Thread], state: np.ndarray, bell: int, ringer: int) -> None:
    state[_IS_CLOSED] = 1
    os.write(ringer, bytes(len(helpers)))
    for helper in helpers:
        helper.join()
    state.view(np.int64)[_SLEEPERS // 8] = 0
    os.close(bell)
    os.close(ringer)


@native()
def _lead(state: int, table: np.ndarray, ringer: int) -> None:
    at = 0
    while at < len(table):
        kernel, tasks, times, grain = table[at], table[at + 1], table[at + 2], table[at + 3]
        arguments = np.int64(table.ctypes.data) + 8 * (at + 5)
        at += 5 + table[at + 4]
        if times:
            tasks *= atomic_load(times)
        if tasks <= grain:
            call_kernel(kernel, arguments, 0, tasks, 0)
            continue
        atomic_store(state + _DONE, 0)
        atomic_store(state + _TOTAL, tasks)
        atomic_store(state + _GRAIN, grain)
        atomic_store(state + _KERNEL, kernel)
        atomic_store(state + _ARGUMENTS, arguments)
        atomic_store(state + _LEFT, tasks)
        sleepers = atomic_load(state + _SLEEPERS)
        if sleepers:
            atomic_add(state + _SLEEPERS, -sleepers)
            _write(ringer, state, sleepers)  # any byte wakes one helper
        _take_tasks(state, 0)
        spins = 0
        while atomic_load(state + _DONE) < tasks:
            spins += 1
            if spins < _SPINS:
                pause()
            else:
                _yield()


@native()
def _take_tasks(state: int, thread: int) -> None:
    """Take long runs of tasks first, which read memory in order, and short ones to end evenly."""
    done, left = 0, atomic_load(state + _LEFT)
    while left:
        share = left // (2 * atomic_load(state + _THREADS))
        count = min(left, max(share, atomic_load(state + _GRAIN)))
        if swap_if(state + _LEFT, left, left - count):
            # The step cannot end while this thread holds tasks, so its words now stand still.
            first = atomic_load(state + _TOTAL) - left
            kernel, arguments = atomic_load(state + _KERNEL), atomic_load(state + _ARGUMENTS)
            call_kernel(kernel, arguments, first, first + count, thread)
            done += count
        left = atomic_load(state + _LEFT)
    if done:
        atomic_add(state + _DONE, done)


@native()
def _help(state: int, thread: int, bell: int) -> None:
    clock = state + _CLOCKS + 128 * thread
    spins = idle_since = 0
    while not atomic_load(state + _IS_CLOSED):
        spins += 1
        if atomic_load(state + _LEFT):
            _take_tasks(state, thread)
            spins = 0
        elif spins < _SPINS:
            pause()
        else:
            _clock(_MONOTONIC, clock)
            now = pointer(clock, np.int64)[0] * 1_000_000_000 + pointer(clock, np.int64)[1]
            if spins == _SPINS:
                idle_since = now
            if now - idle_since < _AWAKE_NS:
                _yield()
            else:
                atomic_add(state + _SLEEPERS, 1)
                _read(bell, clock, 1)
                spins = 0
