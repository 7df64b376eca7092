"""One sentence on what limits decoding and what would help."""

from collections.abc import Callable

from glmchat.experts.counters import TierCounters, TierSizes
from glmchat.units import format_size

_MORE_RAM = 32 << 30
_NOTABLE_WAIT = 0.15  # of a step's time


def advise(
    recent: TierCounters,
    tokens: int,
    sizes: TierSizes,
    reads_left_with: Callable[[int], float | None],
) -> str | None:
    """`recent` is what the tiers did while `tokens` were decoded.

    `reads_left_with` gives the share of disk reads that would remain with more bytes of RAM.
    """
    if tokens < 1 or recent.step_s <= 0:
        return None
    waiting = min(1.0, recent.fetch_s / recent.step_s)
    # A read from the drive takes about this many times as long as a copy over the link.
    is_link_bound = sizes.vram_slots > 0 and recent.ram_hits > 8 * recent.disk_reads
    if waiting < _NOTABLE_WAIT or not (recent.disk_reads or is_link_bound):
        part = "GPU" if sizes.vram_slots else "processor"
        return (
            f"The {part} limits speed: fetching experts takes {waiting:.0%} of the time, "
            "so more RAM or a faster drive would gain little."
        )
    cost = f"take {waiting:.0%} of the time"
    effect = "limits speed" if waiting >= 0.5 else "costs some speed"
    if is_link_bound:
        return (
            f"The link to the GPU {effect}: {_each(recent.ram_hits, tokens)} experts a token "
            f"come from RAM and {cost}; more VRAM would help, more RAM would not."
        )
    return (
        f"The drive {effect}: {_each(recent.disk_reads, tokens)} reads a token {cost}; "
        f"{_cure_for_reads(sizes, waiting, reads_left_with)}."
    )


def _cure_for_reads(
    sizes: TierSizes, waiting: float, reads_left_with: Callable[[int], float | None]
) -> str:
    uncached = (sizes.experts - sizes.vram_slots - sizes.ram_slots) * sizes.expert_bytes
    if uncached <= 0:
        return "they will stop once the cache has filled"
    extra = min(uncached, _MORE_RAM)
    left = reads_left_with(extra)
    gain = 1 / (1 - waiting / (sizes.drives + 1)) - 1
    drive = f"one more drive (--mirror) would add about {gain:.0%} to the speed"
    if left is None or left > 0.95:
        return drive
    return f"{format_size(extra)} more RAM would save {1 - left:.0%} of them, and {drive}"


def _each(count: int, tokens: int) -> str:
    return f"{count / tokens:.{0 if count >= 10 * tokens else 1}f}"
