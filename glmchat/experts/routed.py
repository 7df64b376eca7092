"""Routed experts as a layer sees them, whichever tiers hold them."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from glmchat.experts.dispatch import Dispatcher, LayerRun
from glmchat.experts.waves import ExpertBatch
from glmchat.kernels.base import DECODE_ROWS, Array, Backend
from glmchat.kernels.formats import MLP_PARTS

# Runs a function on the host at this point of a pass: at once, or each time a graph is replayed.
OnHost = Callable[[Callable[[], None]], None]


class RoutedExperts(Protocol):
    """Belongs to one pass. What a layer does between the two calls overlaps with the fetching."""

    def begin(self, ops: Backend, layer: int) -> None:
        """Start on the experts that the router has just picked."""

    def finish(self, ops: Backend, weights: Array, scale: float, out: Array) -> None:
        """out += scale * the sum of each row's experts, weighted."""


class StreamedExperts:
    """The host reads each layer's picks, and fetches the experts that are missing."""

    def __init__(self, dispatcher: Dispatcher, batch: ExpertBatch, on_host: OnHost) -> None:
        self.reads_ahead = True  # wasted if another pass runs before the next layer
        self._dispatcher, self._batch, self._on_host = dispatcher, batch, on_host
        self._run: LayerRun | None = None

    def begin(self, ops: Backend, layer: int) -> None:
        ops.copy(self._batch.picks, self._dispatcher.host_picks.device[: len(self._batch.x)])
        for place in self._dispatcher.places_for(self._batch):
            place.send_inputs(ops, self._batch)
        self._on_host(partial(self._begin_on_host, layer))

    def finish(self, ops: Backend, weights: Array, scale: float, out: Array) -> None:
        self._on_host(self._finish_on_host)
        if kept := len(self._batch.outputs):
            ops.combine(self._batch.outputs, weights[:kept], scale, out[:kept])
        if self._batch.spilled is not None:
            ops.combine(self._batch.spilled, weights[kept:], scale, out[kept:])

    def _begin_on_host(self, layer: int) -> None:
        dispatcher = self._dispatcher
        dispatcher.stopwatch.stop()
        self._run = dispatcher.begin(layer, self._batch, self.reads_ahead)
        dispatcher.stopwatch.start()

    def _finish_on_host(self) -> None:
        assert self._run
        self._dispatcher.stopwatch.stop()
        self._dispatcher.finish(self._run)
        self._dispatcher.stopwatch.start()


class ResidentTables:
    """With every expert at home, a decode step looks them up here and never waits for the host."""

    def __init__(self, ops: Backend, dispatcher: Dispatcher, picks: int) -> None:
        self._ops, self._dispatcher, self._cache = ops, dispatcher, dispatcher.cache
        catalog = self.catalog = dispatcher.cache.catalog
        self.addresses = ops.zeros((catalog.model_layers, catalog.per_layer, MLP_PARTS), np.int64)
        shape = catalog.model_layers, DECODE_ROWS, picks
        self.picks, self.host_picks = ops.zeros(shape, np.int32), ops.mapped(shape, np.int32)
        self._version = -1

    def update(self) -> None:
        """Before a step, upload the addresses again if an expert has moved."""
        mover, held = self._cache.mover, self._cache.home.held
        if self._version != mover.layout_version:
            mover.drain()
            table = np.stack([held[key].parts for key in range(self.catalog.model_experts)])
            self._ops.upload(table, self.addresses)
            self._version = mover.layout_version

    def count_picks(self, rows: int) -> None:
        """After the device has finished a step."""
        picks, experts = self.host_picks.host[:, :rows], self.catalog.model_experts
        first_keys = np.arange(0, experts, self.catalog.per_layer)[:, None, None]
        self._cache.count_resident(np.bincount((picks + first_keys).ravel(), minlength=experts))
        if recorder := self._dispatcher.recorder:
            for layer, chosen in enumerate(picks):
                recorder.note(layer, chosen)


class ResidentExperts:
    def __init__(self, tables: ResidentTables, batch: ExpertBatch) -> None:
        self._tables, self._batch = tables, batch

    def begin(self, ops: Backend, layer: int) -> None:
        tables, batch = self._tables, self._batch
        ops.copy(batch.picks, tables.picks[layer, : len(batch.x)])
        if layer == len(tables.picks) - 1:  # once a step, since a write to the host is slow
            ops.copy(tables.picks, tables.host_picks.device)
        encoding = tables.catalog.formats[layer].encoding
        ops.experts(batch.x, batch.picks, tables.addresses[layer], encoding, batch.outputs)

    def finish(self, ops: Backend, weights: Array, scale: float, out: Array) -> None:
        ops.combine(self._batch.outputs, weights, scale, out)
