"""Filling the tiers in the background, with the experts that this model's user needed most."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from glmchat.atomic import write_atomically
from glmchat.errors import GlmchatError
from glmchat.experts.counters import Tier
from glmchat.experts.tiers import Tiers

_BATCH_BYTES = 128 << 20  # the most that a request finds in its way
_IDLE_S = 0.05
_HISTORY_WEIGHT = 0.05  # in the policy, the busiest expert of the past counts as this many uses


class Warmer:
    def __init__(self, tiers: Tiers, history: Path | None) -> None:
        self._tiers = tiers
        self._history = history
        self._usage = self._read_history()
        if self._usage.any():
            uses = _HISTORY_WEIGHT * self._usage / self._usage.max()
            tiers.policy.use(slice(None), np.arange(len(uses)), uses)
        # Without a history, every layer gets an equal share.
        ids = np.arange(len(self._usage)) % tiers.catalog.per_layer
        self._order = np.lexsort((ids, -self._usage))
        self._lock = threading.RLock()
        self._busy_until = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="glmchat-warmer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the tiers over. Filling goes on only once they have been left alone for a while."""
        self._busy_until = float("inf")
        try:
            with self._lock:
                yield
        finally:
            self._busy_until = time.monotonic() + _IDLE_S

    def fill_some(self) -> bool:
        """Read one batch, and say whether there was anything to read."""
        policy = self._tiers.policy
        with self._lock:
            room = min(len(policy.tiers), sum(policy.capacity.values())) - sum(
                policy.filled.values()
            )
            if not room:
                return False
            # Reads end in any order, so a batch is for one tier alone.
            top = self._tiers.top
            room = min(room, policy.capacity[top] - policy.filled[top] or room)
            count = min(room, max(1, _BATCH_BYTES // self._tiers.catalog.encoding.nbytes))
            keys = self._order[policy.tiers[self._order] == int(Tier.DISK)][:count].tolist()
            try:
                self._tiers.preload(keys)
            except GlmchatError:
                # Not these again. A request that needs one will meet the error and report it.
                self._order = np.setdiff1d(self._order, keys, assume_unique=True)
            return bool(keys)

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()
        if self._history and self._tiers.pick_counts.any():
            with suppress(OSError):  # a lost history costs a slower start, no more
                self._write_history(self._history)

    def _work(self) -> None:
        while not self._closing.is_set():
            if time.monotonic() < self._busy_until:
                self._closing.wait(_IDLE_S)
            elif not self.fill_some():
                return

    def _read_history(self) -> np.ndarray:
        experts = len(self._tiers.catalog)
        if self._history:
            with suppress(OSError):
                usage = np.fromfile(self._history, np.float32, experts)
                if len(usage) == experts and np.isfinite(usage).all() and usage.min() >= 0:
                    return usage
        return np.zeros(experts, np.float32)

    def _write_history(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        usage = 0.9 * self._usage + self._tiers.pick_counts.ravel()
        write_atomically(path, usage.astype(np.float32).tobytes(), is_durable=False)
