"""The expert cache: which experts are in VRAM and RAM, and how they get there."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from glmchat.experts.counters import Tier, TierSizes
from glmchat.experts.fetch import Fetch
from glmchat.experts.mover import Mover
from glmchat.experts.policy import Placement, Policy, ReuseDistances
from glmchat.experts.slots import TierMemory

if TYPE_CHECKING:
    from glmchat.experts.guesses import Guesses


class ExpertCache:
    """A thread holds `lock` to change it; the reporting methods may be called from any."""

    def __init__(self, mover: Mover) -> None:
        self.lock = threading.RLock()
        self.mover = mover
        catalog = self.catalog = mover.catalog
        self.counters = mover.counters
        self.home = mover.gpus[0] if mover.gpus else mover.ram  # beside the dense weights and KV
        # One for each size class. All are indexed by key.
        self.policies = [
            Policy(len(catalog), {t: tier.pools[n].capacity for t, tier in mover.memory.items()})
            for n in range(len(catalog.classes))
        ]
        self._model_classes = [n for n, size in enumerate(catalog.classes) if not size.is_draft]
        self.pick_counts = np.zeros((catalog.model_layers, catalog.per_layer), np.int64)
        self._distances = ReuseDistances(catalog.model_experts)
        self.latest_fetch: Fetch | None = None
        self.guesses: Guesses | None = None  # during a step that looks ahead

    @property
    def is_resident(self) -> bool:
        """Whether the home tier holds every expert that a decode step may pick."""
        filled = sum(self.policies[n].filled[self.home.tier] for n in self._model_classes)
        return filled == self.catalog.model_experts

    def policy_of(self, layer: int) -> Policy:
        return self.policies[self.catalog.class_of[layer]]

    def placement(self) -> np.ndarray:
        """Return the Tier of each expert, as [layers, experts]."""
        tiers = np.sum([one.tiers[: self.catalog.model_experts] for one in self.policies], axis=0)
        return tiers.astype(np.uint8).reshape(self.pick_counts.shape)

    def sizes(self) -> TierSizes:
        return TierSizes(
            self.catalog.model_experts,
            self.catalog.mean_expert_bytes,
            *self.slots_and_filled([gpu.tier for gpu in self.mover.gpus]),
            *self.slots_and_filled([Tier.RAM]),
            drives=len(self.mover.readers.drives),
        )

    def slots_and_filled(self, tiers: Sequence[int]) -> tuple[int, int]:
        pairs = [(self.policies[n], tier) for n in self._model_classes for tier in tiers]
        return sum(p.capacity[t] for p, t in pairs), sum(p.filled[t] for p, t in pairs)

    def disk_reads_with(self, extra_ram: int) -> float | None:
        """Estimate the share of recent disk reads that would remain with more bytes of RAM."""
        sizes, slot_bytes = self.sizes(), self.catalog.classes[0].ram_slot_bytes
        slots = sizes.vram_slots + sizes.ram_slots
        return self._distances.share_left(slots, extra_ram // slot_bytes)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Surround calls of `fetch`. After a failure, whatever was in transit is dropped."""
        try:
            yield
            self.admit_released()
        except BaseException:
            self._abandon()
            raise

    def fetch(
        self, layer: int, targets: Placement, may_evict: bool, ahead: Placement | None = None
    ) -> Fetch:
        """Start reading experts of a layer; `assign` comes next. This ends the fetch before it."""
        self._end_fetch(kept=targets)
        if guesses := self.guesses:
            guesses.reads.settle(targets)
        fetch = Fetch(self.mover, self.policy_of(layer), targets, ahead or {}, may_evict)
        self.latest_fetch = fetch
        fetch.start_reads()
        if guesses:
            guesses.settle_uploads(fetch)
        return fetch

    def targets_of(self, layer: int, keys: Sequence[int]) -> Placement:
        """Return for each expert the GPU that has it or is fetching it ahead, or else the home."""
        if len(self.mover.gpus) < 2:
            return dict.fromkeys(keys, self.home.tier)
        ahead = self.latest_fetch.ahead if self.latest_fetch else {}
        tiers = self.policy_of(layer).tiers
        return {key: ahead.get(key) or max(tiers.item(key), self.home.tier) for key in keys}

    def admit_released(self) -> None:
        """Do the latest fetch's bookkeeping at a convenient time. Otherwise the next one does."""
        if self.latest_fetch:
            self.latest_fetch.admit_released()

    def count(self, layer: int, fetch: Fetch, counts: np.ndarray, uses: np.ndarray | float) -> None:
        """Take in how often each expert was picked, before the fetch's first wave of misses."""
        keys = np.array(list(fetch.targets))
        self.policy_of(layer).use(self.catalog.keys_of(layer), keys, uses)
        read = [key for key, tier in zip(fetch.targets, fetch.found, strict=True) if not tier]
        in_ram = fetch.found.count(Tier.RAM)
        self.counters.vram_hits += len(keys) - in_ram - len(read)
        self.counters.ram_hits += in_ram
        self.counters.disk_reads += len(read)
        if layer < self.catalog.model_layers:
            self.pick_counts[layer] += counts
            if fetch.may_evict:
                self._distances.note(keys, read)

    def count_resident(self, counts: np.ndarray) -> None:
        """Take in how often each expert was picked in a step that fetched nothing.

        The policy is left out: nothing is evicted now, and its scores reach back only a few steps.
        """
        used = int(np.count_nonzero(counts))
        self.pick_counts += counts.reshape(self.pick_counts.shape)
        if self.home.link:
            self.counters.vram_hits += used
        else:
            self.counters.ram_hits += used

    def preload(self, keys: Sequence[int], tier: int) -> None:
        """Bring experts of one size class into free slots of `tier`."""
        with self.fetching():
            layer = keys[0] // self.catalog.per_layer
            fetch = self.fetch(layer, dict.fromkeys(keys, tier), may_evict=False)
            fetch.assign({})
            for wave in fetch.waves():
                fetch.release(wave)

    def resize(self, memory: TierMemory, slots: range, staging: int) -> None:
        """Between layers, change a tier's first pool. Experts in lost slots move one tier down."""
        with self.lock, self.fetching():
            self._end_fetch(kept={})
            pool, policy = memory.pools[0], self.policies[0]
            gone, lower = pool.outside(slots), Tier.RAM if memory.link else Tier.DISK
            moves: Placement = {key: lower for key, slot in memory.held.items() if slot in gone}
            for key in moves:
                policy.place(key, lower)
            policy.capacity[memory.tier] = len(slots) - staging
            policy.unprotect()
            self.mover.apply(moves | policy.evict())
            self.mover.drain()
            pool.resize(slots, staging)

    def _end_fetch(self, kept: Placement) -> None:
        """Finish the bookkeeping, and free the slots of what was read ahead in vain."""
        if not (fetch := self.latest_fetch):
            return
        fetch.admit_released()
        if unwanted := [key for key, tier in fetch.ahead.items() if kept.get(key) != tier]:
            while any(key in self.mover.reading for key in unwanted):
                self.mover.receive(blocks=True)
            self._unstage(unwanted)
        self.latest_fetch = None

    def _abandon(self) -> None:
        self.mover.finish_reads()
        self.latest_fetch = None
        for policy in self.policies:
            policy.unprotect()
        self._unstage([key for memory in self.mover.memory.values() for key in memory.held])

    def _unstage(self, keys: Sequence[int]) -> None:
        """Free any slot that these experts have outside the tier that the policy gives them."""
        per_layer = self.catalog.per_layer
        self.mover.apply({key: int(self.policy_of(key // per_layer).tiers[key]) for key in keys})
