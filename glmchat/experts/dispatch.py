"""Running a layer's routed experts: fetching them, and sharing them out among the places."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from glmchat.errors import GlmchatError
from glmchat.experts.cache import ExpertCache
from glmchat.experts.counters import Tier
from glmchat.experts.fetch import Fetch
from glmchat.experts.places import Place
from glmchat.experts.policy import Placement
from glmchat.experts.routes import RouteRecorder
from glmchat.experts.sharing import Sharing
from glmchat.experts.stopwatch import Stopwatch
from glmchat.experts.warming import Warmer
from glmchat.experts.waves import ExpertBatch
from glmchat.kernels.base import Backend, Phase

# A larger batch picks most of a layer, and admitting it all would flush the cache.
_MOST_ROWS_THAT_EVICT = 16
# With this many picks for each expert, a layer uses nearly all, and reading ahead wastes little.
_READ_AHEAD_PICKS = 16


class LayerRun(NamedTuple):
    """One layer's experts, between `Dispatcher.begin` and `Dispatcher.finish`."""

    layer: int
    batch: ExpertBatch
    picks: np.ndarray  # on the host
    counts: np.ndarray  # how many rows picked each expert
    fetch: Fetch


class Dispatcher:
    """Everything here runs on the host, between the device's operations."""

    def __init__(
        self,
        ops: Backend,
        cache: ExpertCache,
        places: Sequence[Place],
        stopwatch: Stopwatch,
        warmer: Warmer,
        recorder: RouteRecorder | None,
        most_picks: tuple[int, int],
    ) -> None:
        """`most_picks` is the rows of the largest batch, and the picks of a row."""
        self.cache = cache
        self.places = places
        self.stopwatch = stopwatch
        self.warmer = warmer
        self.recorder = recorder
        self.host_picks = ops.mapped(
            most_picks, np.int32
        )  # where the device writes a layer's picks
        self.link_backlog_bytes = 0  # dense weights that are being uploaded during this layer
        self._ops = ops
        self._catalog = cache.catalog

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround one or more layers. A failure in them leaves the cache and the places sound."""
        with self.warmer.paused():
            began = time.perf_counter()
            try:
                with self.cache.fetching():
                    try:
                        yield
                    except BaseException:
                        for place in self.places:
                            place.abandon()
                        self._ops.synchronize()
                        raise
                self.stopwatch.collect()
            except MemoryError as error:
                raise GlmchatError(
                    f"{error} Another program may have taken memory since the model was loaded. "
                    "Close it, or start glmchat with a lower --vram or --ram."
                ) from error
            finally:
                self.cache.counters.step_s += time.perf_counter() - began

    def places_for(self, batch: ExpertBatch) -> list[Place]:
        return [place for place in self.places if place.can_take(batch)]

    def begin(self, layer: int, batch: ExpertBatch, reads_ahead: bool) -> LayerRun:
        """Wait for the device to write `host_picks`, and start to fetch them."""
        # What needs no picks is done while the device runs attention and the router. The link
        # and the places wait for all that comes after `synchronize`.
        self.cache.admit_released()
        self.stopwatch.collect()
        picks, places, sharing = self.host_picks.host[: len(batch.x)], self.places_for(batch), None
        if len(places) > 1:
            sharing = Sharing(self.cache, places, layer, batch.ops.phase, self.link_backlog_bytes)
        self._ops.synchronize()
        self.stopwatch.note_synchronized()
        counts = np.bincount(picks.ravel(), minlength=self._catalog.per_layer)
        keys = (counts.nonzero()[0] + layer * self._catalog.per_layer).tolist()
        targets = self.cache.targets_of(layer, keys)
        may_evict = len(picks) <= _MOST_ROWS_THAT_EVICT
        ahead = self._read_ahead(layer + 1, picks.size) if reads_ahead and not may_evict else {}
        fetch = self.cache.fetch(layer, targets, may_evict, ahead)
        fetch.assign(sharing.of_misses(fetch, counts) if sharing else {})
        run = LayerRun(layer, batch, picks, counts, fetch)
        self._compute(run, places[1:], fetch.hits, after_fetch=False)
        fetch.start_uploads()
        return run

    def finish(self, run: LayerRun) -> None:
        """Fill `batch.outputs`: the hits first, and then the misses as they arrive."""
        fetch, home, counts = run.fetch, self.places[0], run.counts
        self._compute(run, [home], fetch.hits, after_fetch=False)
        uses = 1.0 if fetch.may_evict else counts[counts > 0] / len(run.picks)
        self.cache.count(run.layer, fetch, counts, uses)
        # Beside a GPU this thread has nothing to compute, so it can spin for a step's reads.
        for wave in fetch.waves(spins=bool(home.memory.link) and fetch.may_evict):
            self._compute(run, self.places, wave, after_fetch=True)
        for place in self.places:
            fetch.release(place.finish())
        is_decode = run.batch.ops.phase is Phase.DECODE
        if self.recorder and is_decode and run.layer < self._catalog.model_layers:
            self.recorder.note(run.layer, run.picks)

    def _compute(
        self, run: LayerRun, places: Sequence[Place], keys: list[int], after_fetch: bool
    ) -> None:
        targets = run.fetch.targets
        for place in places:
            tier = place.memory.tier
            if own := [key for key in keys if targets[key] == tier]:
                run.fetch.release(place.compute(run.batch, run.picks, own, after_fetch))

    def _read_ahead(self, layer: int, picks: int) -> Placement:
        """Return all of a layer's experts, the likeliest first, if nearly all will be picked."""
        catalog = self._catalog
        if layer >= catalog.model_layers or picks < _READ_AHEAD_PICKS * catalog.per_layer:
            return {}
        among, policy = catalog.keys_of(layer), self.cache.policy_of(layer)
        ranked = np.argsort(-policy.scores[among], kind="stable")
        targets = self.cache.targets_of(layer, (among.start + ranked).tolist())
        misses = [key for key in targets if policy.tiers[key] <= Tier.RAM]
        return targets | Sharing(self.cache, self.places, layer, Phase.PREFILL).among_gpus(misses)
