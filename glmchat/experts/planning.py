"""Making the memory plan for a model, a machine and the user's options."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from glmchat.errors import GlmchatError
from glmchat.experts.catalog import BLOCK
from glmchat.experts.plan import (
    CUDA_RAM,
    CUDA_VRAM,
    DENSE_BUFFERS,
    FURTHER_CUDA_RAM,
    GIB,
    MIB,
    PROCESS_RAM,
    Footprint,
    MemoryPlan,
    Offload,
    TierPlan,
)
from glmchat.experts.pool_sizes import size_pools
from glmchat.experts.shared_memory import with_shared_budgets
from glmchat.experts.waves import RELAYS, WINDOW_PICKS, direct_rows
from glmchat.kernels.base import PAGE_TOKENS, SCRATCH_BYTES, TILE_ROWS
from glmchat.options import ModelOptions
from glmchat.units import format_size, round_up, spell_size

LEAST_CHUNK = 64  # rows for which a workspace is always set aside
SHORT_CHUNK = 256  # the most rows of a prefill that may run beside a long one
_LONGEST_CHUNK = 32768
# Dense weights move to RAM until a prompt of this length takes one sweep of the experts.
_ONE_SWEEP_FROM_DISK, _ONE_SWEEP_FROM_RAM = 16384, 2048
_VRAM_RESERVE = GIB  # for the desktop and other programs
_FIRST_TOKENS = 2048  # KV that is set aside; more takes its room from expert slots
_SPARE_TOKENS = 1 << 17  # KV to set aside at most, when the experts leave memory unused
_LENDABLE_RAM = 0.25  # of its slots; what a prefill takes from RAM must be read from disk again


def make_plan(
    footprint: Footprint,
    options: ModelOptions,
    free_vram: Sequence[int],
    free_ram: int,
    is_shared: bool = False,
) -> MemoryPlan:
    """Divide the budgets. `free_vram` has an entry for each GPU, and none on the CPU.

    If `is_shared`, there is one GPU, and its memory is the machine's RAM.
    """
    if options.max_seq and options.max_seq > footprint.max_positions:
        raise GlmchatError(
            f"--max-seq {options.max_seq} is beyond the model's {footprint.max_positions} "
            "positions. Lower it or leave it out."
        )
    reserve = min(4 * GIB, free_ram // 10)
    if is_shared:  # CUDA's figure is not used, since it counts the page cache as taken
        options, free_vram = with_shared_budgets(footprint, options, free_ram, reserve), [free_ram]
    ram = _budget("ram", options.ram, free_ram, reserve)
    planner = _Planner(footprint, options, ram)
    if not free_vram:
        return planner.checked(planner.on_cpu())
    # Measuring free VRAM makes the context, so that part of the budget is already taken.
    pairs = zip(options.vram_budgets(len(free_vram)), free_vram, strict=True)
    first, *further = (_budget("vram", n, free + CUDA_VRAM, _VRAM_RESERVE) for n, free in pairs)
    return planner.checked(planner.on_gpus(first, further))


def longest_chunk(most: int, fits: Callable[[int], bool], direct: int) -> int:
    """Return the most rows that fit. Above `direct` rows a workspace can spill, and so may fit."""
    for low, high in (direct, most), (0, min(direct, most)):
        if count := bisect_left(range(low + 1, high + 1), True, key=lambda rows: not fits(rows)):
            return low + count
    return 0


def _budget(name: str, asked: int | None, free: int, reserve: int) -> int:
    if asked is None:
        return free - reserve
    if asked > free:
        raise GlmchatError(
            f"--{name} {format_size(asked)} is more than the {format_size(free)} that is free. "
            "Lower it, or close other programs."
        )
    return asked


class _Planner:
    """Its plans may exceed their budgets, until they are `checked`."""

    def __init__(self, footprint: Footprint, options: ModelOptions, ram: int) -> None:
        self._footprint, self._options, self._ram = footprint, options, ram
        self._longest = options.max_seq or footprint.max_positions
        self._window_bytes = 4 * WINDOW_PICKS * footprint.hidden

    def on_cpu(self) -> MemoryPlan:
        home = self._home("ram", self._ram, PROCESS_RAM, self._footprint.dense_bytes)
        return self._plan(None, home, Offload())

    def on_gpus(self, vram: int, others: Sequence[int]) -> MemoryPlan:
        """Offload the least that leaves room for the context and for a long prefill."""
        footprint, fitting, short_of_ram = self._footprint, [], None
        for offload in self._offloads():
            home = self._home("vram", vram, CUDA_VRAM, offload.vram_bytes(footprint))
            further = () if self._holds_all(home) else tuple(map(self._further, others))
            plan = self._plan(home, self._lower(home, further, offload), offload)
            plan = replace(plan, further=further)
            if self._holds_all(home) and self._fits(plan):
                return plan
            if footprint.embedding_bytes and not offload.has_embedding:
                continue
            if self._fits(plan):
                fitting.append(plan)
                if self._has_room_to_prefill(plan):
                    return plan
            elif self._fits_home(plan):
                short_of_ram = short_of_ram or plan  # the first needs the least
        return max(fitting, key=lambda one: one.prefill_rows, default=short_of_ram or plan)

    def checked(self, plan: MemoryPlan) -> MemoryPlan:
        for name, tier in ("vram", plan.vram), ("ram", plan.ram):
            if tier and tier.nbytes > tier.budget:
                raise GlmchatError(self._explain(name, tier, plan))
        for number, tier in enumerate(plan.further, 1):
            if tier.nbytes > tier.budget:
                raise GlmchatError(
                    f"GPU {number} of --gpus needs at least {format_size(tier.nbytes)} of VRAM, "
                    f"and its budget is {format_size(tier.budget)}. Raise that, or leave it out."
                )
        if plan.max_seq < (self._options.max_seq or 0):
            name, needed = "vram" if plan.vram else "ram", self._footprint.kv_bytes(self._longest)
            raise GlmchatError(
                f"--max-seq {self._longest} needs {format_size(needed)} of KV, and "
                f"{format_size(plan.home.most_kv_bytes)} of {name.upper()} is left for it. Use "
                f"--max-seq {plan.max_seq} or less, or a larger --{name}."
            )
        return plan

    def _offloads(self) -> Iterator[Offload]:
        """Yield ever more. Layers with experts go first, since their uploads overlap with reads."""
        sizes, has_embedding = self._footprint.layer_bytes, bool(self._footprint.embedding_bytes)
        yield Offload()
        yield Offload(has_embedding)
        routed = sum(len(size.layers) for size in self._footprint.classes if not size.is_draft)
        first = len(sizes) - routed
        for count in range(DENSE_BUFFERS + 1, routed + 1):
            spaced = (first + math.ceil((n + 1) * routed / count) - 1 for n in range(count))
            yield Offload(has_embedding, tuple(spaced))
        if first and len(sizes) > DENSE_BUFFERS:
            yield Offload(has_embedding, tuple(sizes))

    def _home(self, name: str, budget: int, program: int, dense: int) -> TierPlan:
        footprint = self._footprint
        least = replace(
            _empty(budget, program, dense),
            step_bytes=footprint.step_bytes,
            workspace_bytes=round_up(footprint.workspace_bytes(LEAST_CHUNK), BLOCK),
            kv_bytes=footprint.kv_bytes(min(self._longest, _FIRST_TOKENS)),
        )
        tier = self._with_pools(name, least, getattr(self._options, f"{name}_slots"))
        # Memory that the experts leave unused is set aside, so that it need not be borrowed.
        rows = min(TILE_ROWS if self._holds_all(tier) else _LONGEST_CHUNK, self._longest)
        wanted = footprint.workspace_bytes(rows) + footprint.workspace_bytes(SHORT_CHUNK)
        most_kv = footprint.kv_bytes(max(self._longest, _SPARE_TOKENS))
        asked_kv = footprint.kv_bytes(self._options.max_seq or 0)
        tier = _grow(tier, "kv_bytes", asked_kv - tier.most_kv_bytes + tier.kv_bytes)
        return _grow(_grow(tier, "workspace_bytes", wanted, share=0.5), "kv_bytes", most_kv)

    def _further(self, budget: int) -> TierPlan:
        scratch = SCRATCH_BYTES + 2 * self._window_bytes
        least = replace(_empty(budget, CUDA_VRAM, 0), step_bytes=scratch)
        return self._with_pools("vram", least, self._options.vram_slots)

    def _lower(self, home: TierPlan, further: Sequence[TierPlan], offload: Offload) -> TierPlan:
        """Plan RAM below the GPUs."""
        footprint, slots = self._footprint, self._options.ram_slots
        if slots is None and self._holds_all(home):
            slots = 0
        program = PROCESS_RAM + CUDA_RAM + len(further) * FURTHER_CUDA_RAM
        least = _empty(self._ram, program, offload.ram_bytes(footprint))
        least = replace(least, step_bytes=len(further) * RELAYS * self._window_bytes)
        tier = self._with_pools("ram", least, slots)
        if tier.pools[0].slots == footprint.classes[0].experts:
            tier = replace(tier, lendable_slots=0)  # write-backs are skipped, so it must keep all
        rows = min(_ONE_SWEEP_FROM_DISK, self._longest)
        lacking = footprint.workspace_bytes(rows) + footprint.kv_bytes(rows) - home.lendable_bytes
        spill = 0 if self._holds_all(home) else min(lacking, footprint.spillable_bytes(rows))
        return _grow(tier, "workspace_bytes", spill)

    def _with_pools(self, name: str, tier: TierPlan, slots: int | None) -> TierPlan:
        classes = self._footprint.classes
        fixed = tier.program_bytes + tier.dense_bytes + tier.step_bytes
        room = tier.budget - fixed - tier.workspace_bytes - tier.kv_bytes
        pools = size_pools(name, classes, room, slots)
        pairs = zip(pools, classes, strict=True)
        kept = sum(pool.slots for pool, size in pairs if not size.is_draft)
        lendable = pools[0].slots if name == "vram" else int(_LENDABLE_RAM * pools[0].slots)
        return replace(tier, pools=pools, slots=kept, lendable_slots=lendable)

    def _plan(self, vram: TierPlan | None, ram: TierPlan, offload: Offload) -> MemoryPlan:
        footprint, home = self._footprint, vram or ram
        max_seq = min(self._longest, home.most_kv_bytes // footprint.page_bytes * PAGE_TOKENS)
        plan = MemoryPlan(footprint, vram, ram, offload, LEAST_CHUNK, max_seq)
        most = min(TILE_ROWS if self._holds_all(home) else _LONGEST_CHUNK, max_seq)
        direct = direct_rows(footprint.picks)
        rows = longest_chunk(most, lambda rows: self._can_prefill(plan, rows, rows), direct)
        return replace(plan, prefill_rows=max(LEAST_CHUNK, rows))

    def _can_prefill(self, plan: MemoryPlan, rows: int, context: int) -> bool:
        footprint, home = self._footprint, plan.home
        beside_kv = home.workspace_bytes + home.most_kv_bytes - footprint.kv_bytes(context)
        spilled = min(footprint.spillable_bytes(rows), plan.ram.lendable_bytes) if plan.vram else 0
        return footprint.workspace_bytes(rows) - spilled <= min(home.lendable_bytes, beside_kv)

    def _has_room_to_prefill(self, plan: MemoryPlan) -> bool:
        rows = min(self._longest, _ONE_SWEEP_FROM_DISK if plan.reads_disk else _ONE_SWEEP_FROM_RAM)
        last_chunk = min(rows, TILE_ROWS), self._options.max_seq or rows
        return self._can_prefill(plan, rows, rows) and self._can_prefill(plan, *last_chunk)

    def _holds_all(self, tier: TierPlan) -> bool:
        return tier.slots == self._footprint.experts

    def _fits(self, plan: MemoryPlan) -> bool:
        return self._fits_home(plan) and plan.ram.nbytes <= plan.ram.budget

    def _fits_home(self, plan: MemoryPlan) -> bool:
        return plan.home.nbytes <= plan.home.budget and plan.max_seq >= (self._options.max_seq or 0)

    def _explain(self, name: str, tier: TierPlan, plan: MemoryPlan) -> str:
        parts = {
            "the program": tier.program_bytes,
            "dense weights": tier.dense_bytes,
            "scratch": tier.step_bytes + tier.workspace_bytes,
            "KV": tier.kv_bytes,
            "expert slots": tier.expert_bytes,
        }
        cures = [f"--{name} {spell_size(round_up(tier.nbytes, 256 * MIB))} or more"]
        if getattr(self._options, f"{name}_slots"):
            cures.append(f"fewer --{name}-slots")
        if name == "vram":
            cures.append("--device cpu")
        elif plan.vram and plan.offload.layers:
            cures.append("more VRAM")
        saved = self._footprint.int4_saves * tier.dense_bytes // self._footprint.dense_bytes
        if tier.nbytes - saved <= tier.budget:
            cures.append("as a last resort --dense int4, which harms answers")
        listed = ", ".join(f"{what} {format_size(size)}" for what, size in parts.items() if size)
        return (
            f"This model needs at least {format_size(tier.nbytes)} of {name.upper()} ({listed}), "
            f"and the budget is {format_size(tier.budget)}. Try {', or '.join(cures)}."
        )


def _empty(budget: int, program_bytes: int, dense_bytes: int) -> TierPlan:
    return TierPlan(budget, program_bytes, dense_bytes, 0, 0, 0, (), 0, 0)


def _grow(tier: TierPlan, part: str, wanted: int, share: float = 1.0) -> TierPlan:
    """Enlarge a part towards `wanted` bytes, with that share of what the budget has left."""
    unused = int(share * (tier.budget - tier.nbytes)) // BLOCK * BLOCK
    growth = max(0, min(round_up(wanted - getattr(tier, part), BLOCK), unused))
    return replace(tier, **{part: getattr(tier, part) + growth})
