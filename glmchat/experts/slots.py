"""A tier's memory, cut into slots of one expert each."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from glmchat.experts.catalog import Catalog, SlotLayout
from glmchat.kernels.link import Link, StreamEvent


@dataclass(eq=False, slots=True)
class Slot:
    address: int
    layout: SlotLayout
    parts: np.ndarray  # the address of each
    last_use: StreamEvent | None = None  # whoever next touches the memory waits for this

    def hold(self, layout: SlotLayout) -> None:
        if layout is not self.layout:
            self.layout, self.parts = layout, np.add(layout.offsets, self.address)

    def wait_on_host(self) -> None:
        if self.last_use:
            self.last_use.synchronize()
            self.last_use = None


class SlotPool:
    """Slots of one size. Beyond those that the policy fills, `staging` hold experts in transit."""

    def __init__(self, address: int, slot_bytes: int, capacity: int, staging: int) -> None:
        self.slot_bytes = slot_bytes
        self.staging = staging
        self.in_use = range(capacity + staging)  # an arena may take slots from either end
        empty = SlotLayout((), ())
        self._all = [Slot(address + n * slot_bytes, empty, np.empty(0)) for n in self.in_use]
        # First in, first out: the slot taken next is the one that was used longest ago.
        self.free = deque(self._all)

    @property
    def capacity(self) -> int:
        return len(self.in_use) - self.staging

    def outside(self, slots: range) -> set[Slot]:
        """Return the slots in use that are not among `slots`."""
        return {self._all[n] for n in self.in_use if n not in slots}

    def resize(self, slots: range, staging: int) -> None:
        """Use just these slots. Those that it gives up must be free."""
        gone = self.outside(slots)
        new = [self._all[n] for n in slots if n not in self.in_use]
        self.free = deque([slot for slot in self.free if slot not in gone] + new)
        self.in_use, self.staging = slots, staging


class TierMemory:
    """RAM, or one GPU's VRAM with the link to it. It has a pool for each size class."""

    def __init__(
        self, tier: int, catalog: Catalog, pools: Sequence[SlotPool], link: Link | None = None
    ) -> None:
        self.tier = tier
        self.pools = pools
        self.link = link
        self.held: dict[int, Slot] = {}  # by key; an expert may not have arrived yet
        self._catalog = catalog

    def pool_of(self, key: int) -> SlotPool:
        return self.pools[self._catalog.class_of[key // self._catalog.per_layer]]

    def take(self, key: int, layout: SlotLayout) -> Slot:
        slot = self.held[key] = self.pool_of(key).free.popleft()
        slot.hold(layout)
        return slot

    def release(self, key: int) -> Slot:
        slot = self.held.pop(key)
        self.pool_of(key).free.append(slot)
        return slot


def not_held(keys: list[int], memories: Iterable[TierMemory]) -> list[int]:
    """Return the experts that have a slot in none of these tiers."""
    for memory in memories:
        keys = [key for key in keys if key not in memory.held]
    return keys
