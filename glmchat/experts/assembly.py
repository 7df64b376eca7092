"""Building the tiers that a plan describes."""

import numpy as np

from glmchat.experts.catalog import Catalog
from glmchat.experts.counters import TierCounters
from glmchat.experts.drive import Drive
from glmchat.experts.mover import Mover
from glmchat.experts.plan import GIB, Plan, PoolPlan
from glmchat.experts.slots import SlotPool
from glmchat.experts.tiers import Tiers
from glmchat.kernels.base import Array, Backend
from glmchat.kernels.host import allocate
from glmchat.kernels.link import Link
from glmchat.progress import Notice, Reporter
from glmchat.units import format_size

_PIN_BYTES = 8 * GIB  # pinned at a time, so that a limit costs only what lies beyond it


class Assembly:
    """Owns the memory and the threads behind the tiers.

    The computing tier's main pool and the KV share one `arena`: slots from its start, KV from
    its end.
    """

    def __init__(
        self,
        plan: Plan,
        catalog: Catalog,
        mtp_catalog: Catalog | None,
        ops: Backend,
        link: Link | None,
        drive: Drive,
        report: Reporter,
    ) -> None:
        from glmchat.experts.readers import Readers  # planning needs no numba

        self.link = link
        self._plan = plan
        self._ops = ops
        self._report = report
        self._memory: list[Array] = []
        self._unpinned = 0
        self._readers = Readers(drive)
        self._counters = TierCounters()
        try:
            self.arena = self._device_bytes((plan.vram or plan.ram).main.nbytes + plan.kv_bytes)
            self.tiers = self._tiers(
                catalog, self.arena, plan.vram.main if plan.vram else None, plan.ram.main
            )
            self.mtp_tiers = self._mtp_tiers(mtp_catalog)
        except BaseException:
            self.close()
            raise
        if self._unpinned:
            report(
                Notice(
                    f"The system refused to pin {format_size(self._unpinned)} of RAM, so experts "
                    "there upload more slowly. Raise `ulimit -l`, or lower --ram."
                )
            )

    def close(self) -> None:
        self._readers.close()
        if self.link:
            self.link.close()
        self._memory.clear()
        self.arena = None

    def _mtp_tiers(self, catalog: Catalog | None) -> Tiers | None:
        vram, ram = self._plan.vram.mtp if self._plan.vram else None, self._plan.ram.mtp
        if not catalog or not ram:
            return None
        return self._tiers(catalog, self._device_bytes((vram or ram).nbytes), vram, ram)

    def _tiers(self, catalog: Catalog, home: Array, vram: PoolPlan | None, ram: PoolPlan) -> Tiers:
        def pool(address: int, plan: PoolPlan) -> SlotPool:
            return SlotPool(address, plan.slot_bytes, plan.slots, plan.staging, catalog.packed)

        address = self._ops.address(home)
        ram_pool = pool(self._pinned_bytes(ram) if vram else address, ram)
        vram_pool = pool(address, vram) if vram else None
        return Tiers(Mover(catalog, ram_pool, vram_pool, self.link, self._readers, self._counters))

    def _device_bytes(self, size: int) -> Array:
        # Host memory must be page-aligned for direct reads.
        self._memory.append(self._ops.zeros((size,), np.uint8) if self.link else allocate(size))
        return self._memory[-1]

    def _pinned_bytes(self, plan: PoolPlan) -> int:
        assert self.link
        memory = allocate(plan.nbytes)
        self._memory.append(memory)
        step = max(1, _PIN_BYTES // plan.slot_bytes) * plan.slot_bytes
        for start in range(0, len(memory), step):
            piece = memory[start : start + step]
            if not self.link.pin(piece):
                self._unpinned += len(piece)
        return memory.ctypes.data
