"""Estimates of a model's speed, from its plan and the rates of a machine."""

import copy
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from glmchat.experts.assist import MOST_ASSISTED_ROWS, cpu_passes
from glmchat.experts.plan import MemoryPlan
from glmchat.experts.rates import Rates
from glmchat.kernels.cpu.cores import default_threads
from glmchat.models.blueprint import Blueprint
from glmchat.options import ModelOptions

SHORT_MESSAGE, LONG_PROMPT = 30, 8192  # tokens
TYPICAL = Rates(disk=2e9, memory=30e9, link=25e9, vram=900e9)  # for what has not been measured
# From GLM-5.2's real routes. How often a pick is cached, by the share of all experts that are:
_CACHED_SHARES = (0, 0.014, 0.05, 0.10, 0.16, 0.25, 0.33, 0.50, 1)
_HIT_RATES = (0, 0.14, 0.32, 0.44, 0.55, 0.65, 0.73, 0.85, 1)
# And the share of all experts that a chunk picks, by its mean picks an expert:
_PICKS_AN_EXPERT = (0, 0.031, 0.125, 0.5, 0.94, 2, 6.25, 16, 44, 100)
_PICKED_SHARES = (0, 0.031, 0.091, 0.27, 0.40, 0.55, 0.79, 0.95, 0.99, 1)
# The share of its memory's rate that decode reaches on each kind of device.
_CPU_EFFICIENCY = 0.7
_GPU_EFFICIENCY = 0.5
_GPU_LAYER_S = 100e-6  # the launches of a layer, and the wait for its picks
_READING_LAYER_S = 400e-6  # what a layer that reads from disk adds to the drive's own time
_CPU_THREAD_FLOPS = 75e9
_GPU_FLOPS_A_BYTE = 50  # prefill's arithmetic, for each byte a second of the card's copy rate


@dataclass(frozen=True)
class DecodeForecast:
    """One token of plain decode in a short conversation. The first three times add up to it."""

    vram_hits: float
    ram_hits: float
    disk_reads: float
    compute_s: float
    link_s: float  # less what overlaps with disk reads
    disk_s: float
    overlap_s: float = 0.0  # of uploads with disk reads

    @property
    def tok_s(self) -> float:
        return 1 / (self.compute_s + self.link_s + self.disk_s)

    @property
    def limit(self) -> str:
        seconds = {"memory": self.compute_s, "disk": self.disk_s}
        seconds["PCIe"] = self.link_s + self.overlap_s
        return max(seconds, key=seconds.__getitem__)


class SpeedModel:
    """It assumes warm tiers, and routing like GLM-5.2's."""

    def __init__(
        self,
        blueprint: Blueprint,
        plan: MemoryPlan,
        known: Rates,
        options: ModelOptions,
        link_rates: Sequence[float] = (),
    ) -> None:
        """Without `link_rates`, each GPU has a link of the `known` rate."""
        self._plan, self._model, self._catalog = plan, blueprint.model, blueprint.catalog
        rates = asdict(known.or_else(TYPICAL))
        self._disk, self._first_link = rates["disk"], rates["link"]
        self._link = sum(link_rates[: len(plan.gpus)]) or len(plan.gpus) * self._first_link
        self._cpu = _CPU_EFFICIENCY * rates["memory"]
        self._may_assist = options.may_assist
        self._home_rate = _GPU_EFFICIENCY * rates["vram"] if plan.vram else self._cpu
        cpu_flops = _CPU_THREAD_FLOPS * (options.threads or default_threads())
        self._flops = _GPU_FLOPS_A_BYTE * rates["vram"] if plan.vram else cpu_flops
        self._vram_share = plan.vram_slots / self._catalog.model_experts
        self._cached_share = self._vram_share + plan.ram.slots / self._catalog.model_experts
        self._dense_values, self._dense_bytes = dense_read(blueprint)
        self._offloaded_bytes = plan.offload.streamed_bytes(plan.footprint)

    @property
    def max_seq(self) -> int:
        return self._plan.max_seq

    @property
    def prefill_tok_s(self) -> float:
        tokens = min(LONG_PROMPT, self.max_seq)
        return tokens / self.prefill_seconds(tokens)

    @property
    def first_token_s(self) -> float:
        return self.prefill_seconds(SHORT_MESSAGE)

    def with_another_drive(self, rate: float) -> "SpeedModel":
        other = copy.copy(self)
        other._disk += rate
        return other

    def decode(self) -> DecodeForecast:
        catalog, picks = self._catalog, self._model.moe.picks
        layers, size = catalog.model_layers, catalog.mean_expert_bytes
        in_vram, cached = _hit_rate(self._vram_share), _hit_rate(self._cached_share)
        compute_s = (layers * picks * size + self._dense_bytes) / self._home_rate
        disk_s, link_s, overlap_s = layers * picks * (1 - cached) * size / self._disk, 0.0, 0.0
        if self._plan.vram:
            compute_s += self._model.layers * _GPU_LAYER_S
            disk_s += layers * (1 - cached**picks) * _READING_LAYER_S
            # A layer takes the longer of its reads and its uploads, which depend on its misses.
            for reads in range(picks + 1):
                chance = math.comb(picks, reads) * (1 - cached) ** reads * cached ** (picks - reads)
                from_ram = (picks - reads) * (1 - in_vram / cached) * size if cached else 0
                uploads_s = self._link_seconds(from_ram, reads * size, 1, 1 / layers)
                hidden_s = min(uploads_s, reads * size / self._disk)
                link_s += layers * chance * (uploads_s - hidden_s)
                overlap_s += layers * chance * hidden_s
        counts = (layers * picks * share for share in (in_vram, cached - in_vram, 1 - cached))
        vram_hits, ram_hits, disk_reads = counts
        return DecodeForecast(vram_hits, ram_hits, disk_reads, compute_s, link_s, disk_s, overlap_s)

    def prefill_seconds(self, tokens: int) -> float:
        """For the start of a conversation, when the chunks are longest."""
        whole, rest = divmod(tokens, self._plan.prefill_rows)
        return whole * self._chunk_seconds(self._plan.prefill_rows) + self._chunk_seconds(rest)

    def _chunk_seconds(self, rows: int) -> float:
        if not rows:
            return 0.0
        catalog, moe = self._catalog, self._model.moe
        picks_each = rows * moe.picks / moe.experts
        picked = float(np.interp(picks_each, _PICKS_AN_EXPERT, _PICKED_SHARES))
        size = picked * catalog.model_experts * catalog.mean_expert_bytes

        def cached(share: float) -> float:
            """The experts that a short chunk picks are somewhat likelier to be cached."""
            return min(1.0, share + 0.4 * (1 - picked) * (_hit_rate(share) - share))

        read = size * (1 - cached(self._cached_share))
        values = (
            self._dense_values
            + catalog.model_layers * moe.picks * 3 * moe.width * self._model.hidden
        )
        compute_s = max(
            2 * rows * values / self._flops, (size + self._dense_bytes) / self._home_rate
        )
        link_s = 0.0
        if self._plan.vram:
            from_ram = size * (1 - cached(self._vram_share)) - read
            passes = cpu_passes(picks_each / picked) if rows <= MOST_ASSISTED_ROWS else math.inf
            link_s = self._link_seconds(from_ram, read, passes, 1)
        # The three overlap, though not fully.
        longest, second, _ = sorted((read / self._disk, link_s, compute_s), reverse=True)
        return longest + second * second / longest / 4

    def _link_seconds(self, from_ram: float, read: float, passes: float, share: float) -> float:
        """Time the uploads of that `share` of the layers.

        CPU assist can take some of the bytes `from_ram`, but none that were `read` from disk. Only
        the first GPU takes offloaded dense weights.
        """
        assist, dense = self._may_assist * self._cpu / passes, share * self._offloaded_bytes
        return max(
            dense / self._first_link,
            (dense + read) / self._link,
            (dense + read + from_ram) / (self._link + assist),
        )


def _hit_rate(share: float) -> float:
    return float(np.interp(share, _CACHED_SHARES, _HIT_RATES))


def dense_read(blueprint: Blueprint) -> tuple[int, float]:
    """Return the values and bytes that a token reads: no MTP layer, and no untied embedding."""
    model, mtp = blueprint.model, f"model.layers.{blueprint.model.layers}."
    values = {name: math.prod(shape) for name, shape in blueprint.sizer.tensors.items()}
    read = sum(count for name, count in values.items() if not name.startswith(mtp))
    if not model.is_head_tied:
        read -= model.vocab_size * model.hidden
    return read, sum(blueprint.sizer.sizes) * read / sum(values.values())
