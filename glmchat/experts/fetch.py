"""Bringing one layer's experts to the tiers that will compute them."""

from collections import deque
from collections.abc import Iterable, Iterator

from glmchat.experts.counters import Tier
from glmchat.experts.mover import Mover
from glmchat.experts.policy import Placement, Policy
from glmchat.experts.slots import not_held


class Fetch:
    """Experts of one size class pass through staging slots in waves.

    An expert keeps its slot until it is released. The policy then admits it or lets it go.
    """

    def __init__(
        self, mover: Mover, policy: Policy, targets: Placement, ahead: Placement, may_evict: bool
    ) -> None:
        """`ahead` is wanted by the next fetch, and is brought in as staging slots become free."""
        self.targets = targets
        self.ahead = ahead
        self.may_evict = may_evict
        self.found: list[int] = list(map(policy.tiers.item, targets))  # the tier of each target
        self.hits: list[int] = []
        self._mover = mover
        self._policy = policy
        self._missing: list[int] = []
        self._released: Placement = {}
        # Both queues are served strictly in order, so what is needed first never waits for a slot
        # that something needed later holds.
        self._reads = deque(not_held([*targets, *ahead], mover.memory.values()))
        self._uploads: deque[tuple[int, int]] = deque()  # key and tier

    def assign(self, changes: Placement) -> None:
        """Settle the targets. The drive is started before this, since it is the slowest."""
        self.targets |= changes
        for (key, target), tier in zip(self.targets.items(), self.found, strict=True):
            (self.hits if tier == target else self._missing).append(key)
        memory, ram = self._mover.memory, Tier.RAM
        for wanted in filter(None, (self.targets, self.ahead)):
            uploads = [(k, t) for k, t in wanted.items() if t > ram and k not in memory[t].held]
            if self._reads or self._mover.reading:
                uploads.sort(key=lambda one: self._distance(one[0]))
            self._uploads += uploads

    def start_reads(self) -> None:
        ram, reads = self._mover.ram, self._reads
        while reads and ram.pool_of(reads[0]).free:
            self._mover.start_read(reads.popleft())

    def start_uploads(self) -> None:
        mover = self._mover
        while self._uploads:
            key, tier = self._uploads[0]
            if key not in mover.ram.held or not mover.memory[tier].pool_of(key).free:
                return
            mover.start_upload(key, mover.memory[tier])
            self._uploads.popleft()

    def waves(self, spins: bool = False) -> Iterator[list[int]]:
        """Yield the misses as their transfers have been issued. Release a wave before the next.

        If it `spins`, the thread stays awake for a read, which keeps the drive's idle time short.
        """
        mover, missing = self._mover, self._missing
        least, most = self._wave_sizes() if missing else (0, 0)
        while missing:
            mover.receive(blocks=False)
            self._refill()
            ready = [key for key in missing if self._is_ready(key)][:most]
            if len(ready) < min(least, len(missing)) and mover.reading:
                self.admit_released()  # now, because there is nothing else to do
                if spins:
                    mover.readers.spin_until_arrival()
                mover.receive(blocks=True)
                continue
            assert ready, "the tiers have no slot for an expert that is needed"
            missing = [key for key in missing if key not in ready]
            yield ready
        self._refill()

    def release(self, keys: Iterable[int]) -> None:
        """Say that every kernel that reads these experts has been issued, or on the CPU has run."""
        self._released |= {key: self.targets[key] for key in keys}

    def admit_released(self) -> None:
        """Let the policy place the released experts, which frees as many staging slots."""
        if released := self._released:
            self._released = {}
            place = self._policy.admit if self.may_evict else self._policy.offer
            self._mover.apply(place(released))

    def _distance(self, key: int) -> int:
        """Return 0 for an expert in RAM, 1 if it is being read, and 2 if it has no slot yet."""
        return int(key in self._mover.reading) if key in self._mover.ram.held else 2

    def _refill(self) -> None:
        if self._reads or self._uploads:
            self.admit_released()
            self.start_reads()
            self.start_uploads()

    def _is_ready(self, key: int) -> bool:
        if key in self._mover.failed:
            raise self._mover.failed[key]
        return key in self._mover.memory[self.targets[key]].held and key not in self._mover.reading

    def _wave_sizes(self) -> tuple[int, int]:
        """Return the fewest experts that a wave waits for, and the most that it takes."""
        if self.may_evict:
            return 1, len(self._missing)
        # A third of staging is enough to fill the device, and leaves room for two more in transit.
        key = self._missing[0]
        memory = self._mover.memory[self.targets[key]]
        most = max(1, memory.pool_of(key).staging // 3)
        return most if memory.link else 1, most
