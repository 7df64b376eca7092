"""Putting experts where a scenario wants them before it is timed."""

import numpy as np

from glmchat.bench.cache import replay
from glmchat.experts.counters import Tier
from glmchat.experts.drive import Drive
from glmchat.experts.policy import Policy
from glmchat.experts.tiers import Tiers


def seat_all(tiers: Tiers, tier: Tier, folds: int) -> None:
    """Put every expert in `tier`, where those that are folded onto the same bytes share a slot."""
    experts, capacity = len(tiers.catalog), tiers.policy.capacity
    vram_slots = capacity[Tier.VRAM]
    if tier == Tier.RAM:
        capacity[Tier.VRAM] = 0
    _preload(tiers, list(range(min(folds, experts))))
    pool = tiers.pool if tier == tiers.top else tiers.mover.ram
    capacity.update({Tier.VRAM: vram_slots} | {tier: experts})
    for key in range(folds, experts):
        pool.held[key] = pool.held[key % folds]
        tiers.policy.place(key, tier)


def warm(tiers: Tiers, steps: np.ndarray) -> None:
    """Leave the tiers as running `steps` of [rows, layers, picks] would, without running them."""
    if tiers.is_resident:
        return
    now, capacity = tiers.policy, tiers.policy.capacity
    wanted = Policy(len(tiers.catalog), capacity[Tier.VRAM], capacity[Tier.RAM])
    lowest = Tier.RAM if capacity[Tier.RAM] >= len(tiers.catalog) else Tier.DISK
    for key in range(len(tiers.catalog)) if lowest else ():
        wanted.place(key, lowest)
    replay(wanted, steps, tiers.top)

    misplaced = np.flatnonzero(now.tiers != wanted.tiers).tolist()
    for key in misplaced:
        now.place(key, lowest)
    tiers.mover.apply(dict.fromkeys(misplaced, lowest), mirrors=lowest == Tier.RAM)
    for tier in (Tier.VRAM, Tier.RAM):
        _preload(tiers, [key for key in misplaced if wanted.tiers[key] == tier > lowest])
    tiers.policy = wanted


def _preload(tiers: Tiers, keys: list[int]) -> None:
    """Read through the page cache, which holds the folded file: the drive would take minutes."""
    readers = tiers.mover.readers
    timed, readers.drive = readers.drive, Drive(is_direct=False)
    try:
        for start in range(0, len(keys), tiers.catalog.per_layer):
            tiers.preload(keys[start : start + tiers.catalog.per_layer])
        tiers.mover.drain()
    finally:
        readers.drive.close()
        readers.drive = timed
