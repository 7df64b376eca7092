"""The thread pool: how many threads there are, and how they work, sleep and end."""

import ctypes
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from glmchat.doctor.diagnosis import what_if
from glmchat.experts.rates import Rates
from glmchat.kernels.cpu import cores
from glmchat.kernels.cpu.backend import CpuBackend
from glmchat.kernels.cpu.cores import default_threads
from glmchat.kernels.cpu.thread_pool import _SLEEPERS
from glmchat.models.loading import assist_threads
from glmchat.options import ModelOptions
from tests.kernels.ops import Inputs


def workers():
    return {thread for thread in threading.enumerate() if thread.name == "glmchat-cpu"}


def counting(backend):
    """Return a graph of many small multi-threaded calls, and the buffer that they all add to."""
    inputs = Inputs(backend)
    x, matrix, out = inputs.normal(3, 192), inputs.matrix("int8", 600, 192), backend.zeros((3, 600))

    def operations():
        for _ in range(200):
            backend.linear_add(x, matrix, 1.0, out)

    return backend.record(operations), out


def total_on(threads):
    with closing(CpuBackend(False, threads)) as backend:
        replay, out = counting(backend)
        with ThreadPoolExecutor(1) as elsewhere:
            for _ in range(10):
                replay()
                elsewhere.submit(replay).result()
        return out


def test_every_task_runs_once_whatever_the_threads_and_with_pools_side_by_side():
    with ThreadPoolExecutor() as pool:
        alone, *shared = pool.map(total_on, (1, 2, 3, 9))
    assert alone.all()
    for total in shared:
        np.testing.assert_array_equal(total, alone)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_started_graph_gives_the_same_sums_whoever_leads_it(threads):
    with closing(CpuBackend(False, threads)) as backend:
        replay, out = counting(backend)
        for pause_s in [0, 0.01] * 10:
            replay.start()
            time.sleep(pause_s)
            assert replay.finish() > 0
        np.testing.assert_array_equal(out, total_on(1))


def runs_unattended(replay, out):
    replay.start()
    deadline = time.monotonic() + 60
    while not out.all() and time.monotonic() < deadline:
        time.sleep(0.001)
    has_begun = out.all()
    replay.finish()
    return has_begun


def test_a_started_graph_runs_while_its_caller_is_away():
    with closing(CpuBackend(False, 2)) as backend:
        assert runs_unattended(*counting(backend))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_a_worker_that_is_falling_asleep_still_leads_a_started_graph():
    def start_at_many_moments():
        # On one core, this thread runs between the worker's last look for work and its sleep.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with closing(CpuBackend(False, 2)) as backend:
            inputs, out = Inputs(backend), backend.zeros((1, 16))
            x, matrix = inputs.normal(1, 192), inputs.matrix("int8", 16, 192)
            replay = backend.record(lambda: backend.linear_add(x, matrix, 1.0, out))
            for busy_s in np.linspace(0, 0.008, 100):
                out[:], until = 0, time.monotonic() + busy_s
                while time.monotonic() < until:
                    pass
                assert runs_unattended(replay, out)

    with ThreadPoolExecutor(1) as elsewhere:
        elsewhere.submit(start_at_many_moments).result()


def test_workers_sleep_between_replies_and_wake_for_the_next():
    before = workers()
    with closing(CpuBackend(False, 2)) as backend:
        worker = psutil.Process((workers() - before).pop().native_id)
        replay, _ = counting(backend)

        def is_asleep():
            # Its status alone is also "sleeping" while it waits for the GIL, before its loop.
            sleepers = ctypes.c_int64.from_address(backend._pool.address + _SLEEPERS).value
            return sleepers == 1 and worker.status() == psutil.STATUS_SLEEPING

        def falls_asleep():
            deadline = time.monotonic() + 60
            while not is_asleep() and time.monotonic() < deadline:
                time.sleep(0.01)
            return is_asleep()

        replay()
        assert falls_asleep()
        sleeps = worker.num_ctx_switches().voluntary
        replay()
        assert falls_asleep()
        assert worker.num_ctx_switches().voluntary > sleeps


@pytest.mark.parametrize("is_closed", [True, False], ids=["closed", "dropped"])
def test_threads_and_descriptors_are_given_back(is_closed):
    gc.collect()
    before = workers(), psutil.Process().num_fds()
    backend = CpuBackend(False, 3)
    assert len(workers() - before[0]) == 2
    if is_closed:
        backend.close()
        backend.close()
    else:
        del backend
        gc.collect()
    assert (workers(), psutil.Process().num_fds()) == before


def test_a_failed_recording_leaves_no_calls_behind():
    with closing(CpuBackend(False, 1)) as backend:
        ones, out = backend.constant(np.ones(4, np.float32)), backend.zeros((4,))

        def operations():
            backend.copy(ones, out)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            backend.record(operations)
        backend.copy(out, ones)
        assert not ones.any()


V1 = "sys/fs/cgroup/cpu/cpu.cfs"


@pytest.mark.parametrize(
    ("allowed", "cgroup", "files", "threads"),
    [
        (range(16), "0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ([0, 8, 1], "", {}, 2),
        (range(16), "0::/", {"sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        (range(16), "0::/a/b", {"sys/fs/cgroup/a/cpu.max": "20000 100000"}, 1),
        (range(16), "3:cpu,cpuacct:/x", {f"{V1}_quota_us": "400", f"{V1}_period_us": "100"}, 4),
        (range(16), "3:cpu,cpuacct:/", {f"{V1}_quota_us": "-1", f"{V1}_period_us": "100"}, 8),
    ],
    ids=["cores", "affinity", "quota", "a parent's quota", "v1 quota", "v1 without one"],
)
def test_threads_follow_cores_affinity_and_quota(
    tmp_path, monkeypatch, allowed, cgroup, files, threads
):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    topology = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
    for name, text in {**topology, **files, "proc/self/cgroup": cgroup}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert default_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("physical", "logical", "threads"), [(8, 16, 8), (16, 16, 8), (2, 16, 2), (1, 1, 1)]
)
def test_assist_leaves_half_the_hardware_threads_to_reads(monkeypatch, physical, logical, threads):
    monkeypatch.setattr(cores, "default_threads", lambda: physical)
    monkeypatch.setattr(os, "cpu_count", lambda: logical)
    assert cores.threads_beside_reads() == threads


@pytest.mark.parametrize(("ram", "threads"), [("100G", 8), ("340G", 16)])
def test_assist_has_every_core_where_few_experts_are_on_disk(monkeypatch, ram, threads):
    monkeypatch.setattr(cores, "_physical_cores", lambda root: 16)
    monkeypatch.setattr(cores, "cpu_quotas", lambda root: [])
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    plan = what_if(ModelOptions(model="glm-5.2", vram="23G", ram=ram), Rates()).plan
    assert plan.reads_disk and assist_threads(plan) == threads
