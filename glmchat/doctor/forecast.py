"""Whether a model fits this machine, and how fast it would be."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glmchat.checkpoint.downloading.snapshots import require_space_for
from glmchat.checkpoint.status import model_status
from glmchat.doctor import gauges
from glmchat.doctor.drives import DriveRate, combined_rate, measure_drive, mirror_rates
from glmchat.errors import GlmchatError
from glmchat.experts import rates
from glmchat.experts.machine import available_ram
from glmchat.experts.mirrors import find_mirrors, require_folders
from glmchat.experts.plan import CUDA_VRAM, MemoryPlan
from glmchat.experts.planning import make_plan
from glmchat.kernels.cpu.cores import default_threads
from glmchat.kernels.devices import choose_gpus, shares_ram
from glmchat.models.blueprint import Blueprint
from glmchat.models.speeds import SpeedModel
from glmchat.options import ModelOptions
from glmchat.progress import ignore

_NOTABLE_GAIN = 1.15


@dataclass(frozen=True)
class Forecast:
    speeds: SpeedModel | None  # None if the model does not fit
    summary: str

    @property
    def fits(self) -> bool:
        return self.speeds is not None

    @property
    def tok_s(self) -> float | None:
        return self.speeds.decode().tok_s if self.speeds else None


def forecast(options: ModelOptions, held: tuple[int, int] = (0, 0)) -> Forecast:
    """Take a second or two, and for a preset or a folder no network.

    `held` is the VRAM and RAM of a loaded model that would make way. The GPU may be busy with it,
    so its rates are those remembered, or else typical.
    """
    try:
        require_folders(options.mirror)
        found = model_status(options.model, options.exact)
        require_space_for(options.model, found.download_bytes)
        blueprint = Blueprint(found.source, options)
        plan = plan_replacement(blueprint, options, held)
        folders = options.mirror if found.checkpoint and plan.reads_disk else ()
        mirrors = find_mirrors(folders, blueprint.catalog.paths(), ignore) if folders else []
    except GlmchatError as error:
        return Forecast(None, str(error))
    known = rates.remembered(found.folder)
    if not known.memory and not plan.vram:
        known = replace(known, memory=gauges.memory_rate(options.threads or default_threads()))
    if not known.disk and plan.reads_disk:
        known = replace(known, disk=gauges.disk_rate(found.folder, ignore))
    rates.remember(known, found.folder)
    drives = [DriveRate(known.disk), *mirror_rates(mirrors, _known_rate)]
    known = replace(known, disk=combined_rate(drives, blueprint.catalog))
    speeds = SpeedModel(blueprint, plan, known, options)
    decode, wait = speeds.decode(), format_wait(speeds.first_token_s)
    summary = (
        f"about {format_speed(decode.tok_s)} after a wait of {wait}, limited by {decode.limit}"
    )
    if faster := another_drive(speeds, drives):
        summary += f"; {format_speed(faster.decode().tok_s)} with one more drive"
    return Forecast(speeds, summary)


def another_drive(speeds: SpeedModel, drives: Sequence[DriveRate]) -> SpeedModel | None:
    """Return the speeds with a whole mirror as fast as the first drive, if that is worth it."""
    faster = speeds.with_another_drive(drives[0].assumed) if drives else speeds
    return faster if faster.decode().tok_s >= _NOTABLE_GAIN * speeds.decode().tok_s else None


def plan_replacement(
    blueprint: Blueprint, options: ModelOptions, held: tuple[int, int]
) -> MemoryPlan:
    """Plan for the memory that is free and `held`, the VRAM and RAM of a model that makes way."""
    gpus = choose_gpus(options)
    free_vram = [min(gpu.free_bytes + held[0], gpu.total_bytes - CUDA_VRAM) for gpu in gpus]
    is_shared = shares_ram(gpus)
    free_ram = available_ram() + held[1] + is_shared * held[0]
    return make_plan(blueprint.footprint, options, free_vram, free_ram, is_shared)


def format_speed(tok_s: float) -> str:
    return f"{_two_digits(tok_s)} tok/s"


def format_wait(seconds: float) -> str:
    return f"{_two_digits(seconds)} s"


def _known_rate(folder: Path) -> float | None:
    return rates.remembered(folder).disk or measure_drive(folder, ignore)


def _two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):,g}"
