"""Everything that `glmchat doctor` finds out, as plain data."""

import resource
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from glmchat.checkpoint.base import WeightSource
from glmchat.checkpoint.downloading.snapshots import require_space_for
from glmchat.checkpoint.downloading.templates import has_template
from glmchat.checkpoint.gguf.source import GgufCheckpoint
from glmchat.checkpoint.gguf.vocabulary import Vocabulary, has_tokenizer
from glmchat.checkpoint.reading.folder import Checkpoint
from glmchat.checkpoint.status import ModelStatus, model_status
from glmchat.doctor import gauges
from glmchat.doctor.drives import DriveRate, combined_rate, measure_drive, mirror_rates
from glmchat.doctor.selfcheck import Comparison, check_layers
from glmchat.errors import GlmchatError
from glmchat.experts import rates
from glmchat.experts.machine import available_ram, compression_warning
from glmchat.experts.mirrors import find_mirrors
from glmchat.experts.plan import CUDA_VRAM, MemoryPlan
from glmchat.experts.planning import make_plan
from glmchat.experts.rates import Rates
from glmchat.kernels.cpu.cores import default_threads
from glmchat.kernels.cpu.targets import host_targets
from glmchat.kernels.cuda.probe import Gpu
from glmchat.kernels.devices import choose_gpus, offer_of_gpus, shares_ram
from glmchat.models.blueprint import Blueprint
from glmchat.models.families import describe
from glmchat.models.speeds import TYPICAL, SpeedModel
from glmchat.options import ModelOptions
from glmchat.progress import Notice, Progress, Reporter

_WHAT_IF_THREADS = 8
_SLOW_DISK = 1e9
_SLOW_LINK = 10e9
_OTHER_FILES = 64  # that the process has open besides shards


@dataclass
class Diagnosis:
    """A part is None where a problem stood in its way."""

    options: ModelOptions
    status: ModelStatus
    threads: int
    instructions: str  # those that the CPU kernels use
    free_ram: int
    gpus: list[Gpu] = field(default_factory=list)
    link_rates: list[float] = field(default_factory=list)  # of each of `gpus`
    rates: Rates = field(default_factory=Rates)  # its disk rate is that of all drives together
    drives: list[DriveRate] = field(default_factory=list)  # the model's own, and then its mirrors
    blueprint: Blueprint | None = None
    plan: MemoryPlan | None = None
    speeds: SpeedModel | None = None
    is_what_if: bool = False
    comparisons: list[Comparison] | None = None
    problems: list[str] = field(default_factory=list)  # these stop the model from running
    notes: list[str] = field(default_factory=list)

    @property
    def gpu(self) -> Gpu | None:
        """The first, which has the dense weights."""
        return self.gpus[0] if self.gpus else None

    def make_plan(self) -> None:
        self.blueprint = Blueprint(self.status.source, self.options)
        free = [gpu.free_bytes for gpu in self.gpus], self.free_ram
        self.plan = make_plan(self.blueprint.footprint, self.options, *free, shares_ram(self.gpus))

    def forecast(self) -> None:
        if self.blueprint and self.plan:
            self.speeds = SpeedModel(
                self.blueprint, self.plan, self.rates, self.options, self.link_rates
            )

    @contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
        except GlmchatError as error:
            self.problems.append(str(error))

    def note(self, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self.notes.append(event.text)


def diagnose(options: ModelOptions, is_deep: bool, report: Reporter) -> Diagnosis:
    """Raise only if there is no such model or it is unsupported; collect all other problems."""
    found = model_status(options.model, options.exact)
    describe(found.source.config)
    threads = options.threads or default_threads()
    result = Diagnosis(options, found, threads, host_targets()[0].name, available_ram())
    if found.damage:
        result.problems.append(str(found.damage))
    with result.step():
        require_space_for(options.model, found.download_bytes)
    with result.step():
        result.gpus = choose_gpus(options, result.note)
    with result.step():
        result.make_plan()
    with result.step():
        _measure(result, report)
        _measure_mirrors(result)
    result.forecast()
    if offer := result.gpus and offer_of_gpus(options):
        result.notes.append(offer)
    if found.checkpoint:
        _inspect_shards(result, {tensor.path for tensor in found.checkpoint.tensors.values()})
    with result.step():
        result.notes += _chat_notes(found.source, bool(options.chat_template))
    result.notes += _advice(result)
    if is_deep:
        with result.step():
            _compare_kernels(result, report)
    return result


def what_if(options: ModelOptions, given: Rates, drives: Sequence[float] = ()) -> Diagnosis:
    """Plan for the machine that the budgets and rates describe. Nothing here is measured."""
    has_gpu = options.device == "cuda" or (options.gpus and options.device != "cpu")
    if not options.ram or (has_gpu and not options.vram):
        raise GlmchatError("--what-if needs --ram, and --vram if that machine has a GPU.")
    found = model_status(options.model, options.exact)
    describe(found.source.config)
    options = replace(options, threads=options.threads or _WHAT_IF_THREADS)
    assert options.ram and options.threads
    result = Diagnosis(options, found, options.threads, "typical", options.ram, is_what_if=True)
    result.rates = Rates(disk=sum(drives)).or_else(given).or_else(TYPICAL)
    result.drives = [DriveRate(rate) for rate in drives] or [DriveRate(result.rates.disk)]
    if options.vram and options.device != "cpu":
        result.gpus = _imagined_gpus(options)
    else:
        result.rates = replace(result.rates, link=None, vram=None)
    with result.step():
        result.make_plan()
        result.forecast()
    result.notes += _advice(result)
    return result


def _imagined_gpus(options: ModelOptions) -> list[Gpu]:
    if not (indexes := options.gpu_indexes):
        raise GlmchatError("--what-if cannot count the GPUs. Give each a budget: --vram 23G,23G.")
    pairs = zip(indexes, options.vram_budgets(len(indexes)), strict=True)
    return [Gpu("A GPU", size - CUDA_VRAM, size, index) for index, size in pairs if size]


def _measure(result: Diagnosis, report: Reporter) -> None:
    folder = result.status.folder
    of_gpus = [gauges.gpu_rates(gpu, report) for gpu in result.gpus]
    result.link_rates = [link for link, _ in of_gpus]
    link, vram = of_gpus[0] if of_gpus else (None, None)
    disk = gauges.disk_rate(folder, result.note) or rates.remembered(folder).disk
    result.drives = [DriveRate(disk, folder)]
    result.rates = Rates(disk, gauges.memory_rate(result.threads), link, vram)
    rates.remember(result.rates, folder)


def _measure_mirrors(result: Diagnosis) -> None:
    if result.options.mirror and result.blueprint and result.status.checkpoint:
        catalog = result.blueprint.catalog
        mirrors = find_mirrors(result.options.mirror, catalog.paths(), result.note)
        result.drives += mirror_rates(mirrors, lambda folder: measure_drive(folder, result.note))
        result.rates = replace(result.rates, disk=combined_rate(result.drives, catalog))


def _chat_notes(source: WeightSource, is_template_given: bool) -> Iterator[str]:
    if isinstance(source, GgufCheckpoint):
        if not has_tokenizer(source.metadata):
            yield "This GGUF has no tokenizer, so it gives logits but cannot chat."
            return
        is_template_found = "chat_template" in Vocabulary(source.metadata).tokenizer_config()
    elif isinstance(source, Checkpoint):
        if not (source.folder / "tokenizer.json").exists():
            yield "Chatting needs a tokenizer.json. Copy it in from the base model."
        is_template_found = is_template_given or has_template(source.folder)
    else:
        return
    if not (is_template_given or is_template_found):
        yield (
            "There is no chat template, so the base model's will be sought on the hub. "
            "To choose one, give --chat-template FILE."
        )


def _inspect_shards(result: Diagnosis, shards: set[Path]) -> None:
    if hollow := sorted(path.name for path in shards if gauges.has_holes(path)):
        result.notes.append(
            f"{len(hollow)} of the shards, first {hollow[0]}, take far less disk than their size. "
            "If a download is still filling them in, let it finish."
        )
    if warning := result.plan and result.plan.reads_disk and compression_warning(shards):
        result.notes.append(warning)
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # loading raises the soft limit
    if 0 <= allowed < len(shards) + _OTHER_FILES:
        result.problems.append(
            f"The model has {len(shards)} shards, and a process may open only {allowed} files. "
            f"Raise the hard limit, `ulimit -Hn`, to {2 * (len(shards) + _OTHER_FILES)}."
        )


def _advice(result: Diagnosis) -> Iterator[str]:
    blueprint, decode, disk, link = (
        result.blueprint,
        result.speeds.decode() if result.speeds else None,
        result.rates.disk,
        result.rates.link,
    )
    if blueprint and blueprint.caveat:
        yield blueprint.caveat
    if result.instructions == "portable" and not result.gpu:
        yield "This processor has no AVX2, so slower kernels run and the forecast is too high."
    if not blueprint or not decode:
        return
    if decode.disk_reads and not disk:
        yield "The drive could not be measured, so the forecast assumes a typical NVMe SSD."
    if decode.limit == "disk" and disk and disk < _SLOW_DISK:
        yield "This drive is slow for streaming experts. A local NVMe SSD reads 3 to 12 GB/s."
    if decode.link_s and link and link < _SLOW_LINK:
        yield "The GPU's link is slow. Check that it has 16 PCIe lanes in `nvidia-smi -q`."
    if decode.disk_reads + decode.link_s and blueprint.catalog.main_encoding.gate.bits > 4:
        cure = "`glmchat prepare MODEL --out DIR --experts int4`"
        if isinstance(result.status.source, GgufCheckpoint):
            cure = "choose a quant such as Q4_K_M"
        yield (
            "Not all experts fit in the fastest memory. At 4 bits more would, for some loss of "
            f"quality: {cure}."
        )


def _compare_kernels(result: Diagnosis, report: Reporter) -> None:
    if not result.blueprint or not result.status.checkpoint:
        raise GlmchatError("--deep needs all the weights on disk. Run the model once to get them.")
    result.comparisons = check_layers(result.blueprint, result.options, result.gpu, report)
    failed = [comparison for comparison in result.comparisons if not comparison.is_passed]
    if damaged := [comparison.part for comparison in failed if comparison.error is None]:
        result.problems.append(
            f"Even plain NumPy gives zeros or values that are not finite for {damaged[0]}, so "
            "those weights are damaged. Download or prepare the model again."
        )
    if wrong := [comparison.part for comparison in failed if comparison.error is not None]:
        result.problems.append(
            f"This machine's kernels disagree with plain NumPy on {wrong[0]}. Try --exact or "
            "another --device, and report it with the output of `glmchat doctor --deep --json`."
        )
