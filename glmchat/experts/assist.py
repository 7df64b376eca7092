"""CPU assist: the place that computes experts in RAM, while the link uploads others to the GPU."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from glmchat.experts.cache import ExpertCache
from glmchat.experts.exchange import Exchange
from glmchat.experts.places import Place
from glmchat.experts.waves import ExpertBatch
from glmchat.kernels.base import DECODE_ROWS, Backend, Phase
from glmchat.kernels.formats import MLP_PARTS, MlpEncoding

if TYPE_CHECKING:
    from glmchat.kernels.cpu.backend import CpuBackend
    from glmchat.kernels.cpu.thread_pool import CpuGraph

MOST_ASSISTED_ROWS = 256  # with more, few experts have so few rows that the CPU is quicker
_SMOOTHING = {Phase.DECODE: 0.05, Phase.PREFILL: 0.3}  # a prefill's layer has many more experts


def cpu_passes(rows: float) -> float:
    """Estimate an expert's time on the CPU, in units of its time for one row."""
    return 0.75 + 0.25 * rows


class _Running(NamedTuple):
    graph: "CpuGraph"
    batch: ExpertBatch
    keys: Sequence[int]
    expert_bytes: int


class CpuAssist(Place):
    """It takes one wave a layer, which its threads compute while the engine feeds the GPU.

    It uses the CPU's decode kernels in either phase, since an expert has few rows here.
    """

    def __init__(
        self, cpu: "CpuBackend", gpu: Backend, cache: ExpertCache, picks: int, link_rate: float
    ) -> None:
        super().__init__(cache.mover.ram)
        self.seconds_per_byte = dict.fromkeys(Phase, 1 / link_rate)  # until it has been measured
        self._link_rate = link_rate
        self._cpu = cpu
        self._catalog, self._counters = cache.catalog, cache.counters
        hidden, rows = self._catalog.main_encoding.gate.columns, MOST_ASSISTED_ROWS
        self._exchange = Exchange(gpu, rows, picks, hidden)
        self._picks = cpu.zeros((rows, picks), np.int32)
        self._addresses = cpu.zeros((self._catalog.per_layer, MLP_PARTS), np.int64)
        self._graphs: dict[tuple[int, MlpEncoding], CpuGraph] = {}
        self._running: _Running | None = None
        for encoding in {stored.encoding for stored in self._catalog.formats}:
            self._graph(1, encoding)()  # compiles, so that no measurement does

    def can_take(self, batch: ExpertBatch) -> bool:
        return len(batch.x) <= MOST_ASSISTED_ROWS and not batch.window

    def seconds_for(self, phase: Phase, expert_bytes: int, rows: int) -> float:
        return self.seconds_per_byte[phase] * expert_bytes * cpu_passes(rows)

    def send_inputs(self, ops: Backend, batch: ExpertBatch) -> None:
        self._exchange.send_inputs(ops, batch)

    def compute(
        self, batch: ExpertBatch, picks: np.ndarray, keys: Sequence[int], after_fetch: bool
    ) -> Sequence[int]:
        addresses, encoding = self._addresses, self._catalog.format_of(keys[0]).encoding
        addresses[:, 0] = 0
        for key in keys:
            slot = self.memory.held[key]
            slot.wait_on_host()
            addresses[key % len(addresses)] = slot.parts
        self._picks[: len(picks)] = picks
        graph = self._graph(len(picks), encoding)
        graph.start()
        self._running = _Running(graph, batch, keys, encoding.nbytes)
        return ()

    def finish(self) -> Sequence[int]:
        if not (running := self._running):
            return ()
        # Not in `compute`, since the layer's uploads start only after that.
        picks, count = self._picks[: len(running.batch.x)], len(running.keys)
        own = self._exchange.choose_returned(picks, self._addresses[:, 0])
        weighted_bytes = running.expert_bytes * count * cpu_passes(own / count)
        self._running, seconds = None, running.graph.finish()
        phase = running.batch.ops.phase
        self._exchange.return_outputs(running.batch)
        known = self.seconds_per_byte[phase]
        measured = min(seconds / weighted_bytes, 4 * known)
        self.seconds_per_byte[phase] += _SMOOTHING[phase] * (measured - known)
        self._counters.assisted += count
        return running.keys

    def abandon(self) -> None:
        if self._running:
            self._running.graph.finish()
            self._running = None

    def note_too_slow(self, phase: Phase) -> None:
        # The estimate drifts back, or one slow spell would switch assist off for good.
        excess = self.seconds_per_byte[phase] - 1 / self._link_rate
        self.seconds_per_byte[phase] -= _SMOOTHING[phase] / 50 * excess

    def _graph(self, rows: int, encoding: MlpEncoding) -> "CpuGraph":
        if graph := self._graphs.get((rows, encoding)):
            return graph
        x, out = self._exchange.x.host[:rows], self._exchange.outputs.host[:rows]
        graph = self._cpu.record(
            partial(self._cpu.experts, x, self._picks[:rows], self._addresses, encoding, out)
        )
        if rows <= DECODE_ROWS:
            self._graphs[rows, encoding] = graph
        return graph
