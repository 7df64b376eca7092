"""Deciding which place computes each of a layer's experts."""

from collections.abc import Sequence

import numpy as np

from glmchat.experts.cache import ExpertCache
from glmchat.experts.counters import Tier
from glmchat.experts.fetch import Fetch
from glmchat.experts.mover import LINK_SHARE_BESIDE_READS
from glmchat.experts.places import Place
from glmchat.experts.policy import Placement, Policy
from glmchat.experts.slots import not_held
from glmchat.kernels.base import Phase

_NEAR_TIE = 1.2  # a GPU that would finish an upload this much later than the quickest may take it


def share_uploads(
    policy: Policy,
    upload_s: dict[int, float],
    keys: Sequence[int],
    hidden_s: float = 0.0,
    backlog: float = 0.0,
) -> Placement:
    """Share experts out among GPUs, given the time of an upload to each one's tier.

    Where several GPUs would be in time, the one whose worst expert is worth least gets it, so that
    together they keep the experts that one large GPU would. Any upload that ends by `hidden_s` is
    in time. The first GPU's link is busy for `backlog` uploads.
    """
    first = next(iter(upload_s))
    if len(upload_s) == 1:
        return dict.fromkeys(keys, first)
    by_need = sorted(upload_s, key=policy.lowest_score)
    ends = upload_s | {first: (1 + backlog) * upload_s[first]}
    shared = {}
    for key in keys:
        in_time = max(hidden_s, _NEAR_TIE * min(ends.values()))
        tier = shared[key] = next(one for one in by_need if ends[one] <= in_time)
        ends[tier] += upload_s[tier]
    return shared


class Sharing:
    """One layer's misses. An expert that a GPU already has is computed there."""

    def __init__(
        self,
        cache: ExpertCache,
        places: Sequence[Place],
        layer: int,
        phase: Phase,
        backlog_bytes: int = 0,
    ) -> None:
        """`backlog_bytes` are already queued on the first GPU's link."""
        self._cache, self._phase, self._policy = cache, phase, cache.policy_of(layer)
        self._size = cache.catalog.formats[layer].encoding.nbytes
        self._cpu = next((one for one in places[1:] if not one.memory.link), None)
        self._upload_s = {
            one.memory.tier: one.seconds_for(phase, self._size, 1)
            for one in places
            if one is not self._cpu
        }
        self._backlog = backlog_bytes / self._size  # in uploads
        if phase is Phase.DECODE and any(map(self._policy.has_room, self._upload_s)):
            self._cpu = None  # an upload also fills a free slot, which later steps gain from

    def of_misses(self, fetch: Fetch, counts: np.ndarray) -> Placement:
        """Return the targets to change. `counts` is how many rows picked each expert."""
        reads, disk_s = fetch.found.count(Tier.DISK), self._cache.mover.disk_s_per_byte
        hidden_s = LINK_SHARE_BESIDE_READS * reads * self._size * disk_s
        shared = self._for_cpu(self._cpu, fetch, counts, hidden_s) if self._cpu else {}
        if len(self._upload_s) == 1:
            return shared
        rest = not_held([key for key in fetch.targets if key not in shared], self._cache.mover.gpus)
        return shared | self.among_gpus(rest, hidden_s)

    def among_gpus(self, keys: Sequence[int], hidden_s: float = 0.0) -> Placement:
        return share_uploads(self._policy, self._upload_s, keys, hidden_s, self._backlog)

    def _for_cpu(self, cpu: Place, fetch: Fetch, counts: np.ndarray, hidden_s: float) -> Placement:
        """Give the CPU experts that are in RAM, for as long as that shortens the layer."""
        phase, tiers, ram = self._phase, fetch.found, Tier.RAM
        upload_s = 1 / sum(1 / each for each in self._upload_s.values())
        links_s = (tiers.count(Tier.DISK) + tiers.count(ram) + self._backlog) * upload_s
        if links_s <= hidden_s:
            return {}
        in_ram = [key for key, tier in zip(fetch.targets, tiers, strict=True) if tier == ram]
        in_ram = not_held(in_ram, self._cache.mover.gpus)  # a GPU has those that were read ahead
        # It takes the experts with the fewest rows, and of those the least likely to recur.
        score, per_layer = self._policy.scores.item, len(counts)
        candidates = sorted([(counts.item(key % per_layer), score(key), key) for key in in_ram])
        cpu_s = 0.0
        shared: Placement = {}
        for rows, _, key in candidates:
            cpu_s += cpu.seconds_for(phase, self._size, rows)
            if cpu_s >= links_s and not shared:
                cpu.note_too_slow(phase)
            if cpu_s >= links_s or links_s <= hidden_s:
                break
            shared[key] = cpu.memory.tier
            links_s -= upload_s
        return shared
