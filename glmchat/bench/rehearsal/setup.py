"""A rehearsal's model and engine, set up for one scenario."""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, cast

from glmchat import paths
from glmchat.bench.rehearsal import warmup
from glmchat.bench.rehearsal.drives import SimulatedDrive, keep_on_disk, kept_in_memory
from glmchat.bench.rehearsal.gguf_weights import RandomGguf
from glmchat.bench.rehearsal.replay import ReplayModel
from glmchat.bench.rehearsal.routes import generate_trace
from glmchat.bench.rehearsal.tokenizer import write_tokenizer
from glmchat.bench.rehearsal.weights import RandomWeights
from glmchat.checkpoint.downloading.preset_configs import PRESET_CONFIGS
from glmchat.checkpoint.gguf.mixes import GLM_5_2_MIXES
from glmchat.engine.running.thread import Engine
from glmchat.errors import GlmchatError
from glmchat.experts.counters import Tier
from glmchat.experts.plan import MemoryPlan
from glmchat.experts.routes import Trace
from glmchat.kernels.cpu.cores import default_threads
from glmchat.kernels.devices import choose_gpu
from glmchat.models.base import LanguageModel
from glmchat.models.blueprint import Blueprint
from glmchat.models.decoder import ModelIdentity
from glmchat.models.loading import build_model, plan_for, plan_memory
from glmchat.options import ModelOptions
from glmchat.progress import Reporter


@dataclass(frozen=True)
class Scenario:
    experts_in: Literal["disk", "ram", "vram"] = "disk"  # the lowest tier that is used
    drive_rates: tuple[float, ...] = ()  # bytes a second of each simulated drive
    layers: int | None = None
    folder: Path | None = None  # for the file of experts
    config: dict[str, Any] = field(default_factory=lambda: PRESET_CONFIGS["glm-5.2"])
    folds: int = 864  # 17.3 GB
    quant: str | None = None  # a published GGUF's name, in place of the MXFP4 release
    slots: int = 1  # requests at once

    @property
    def is_file_in_memory(self) -> bool:
        """A simulated drive with a folder slows that folder's real one down instead."""
        return bool(self.drive_rates) and not self.folder


class Rehearsal:
    """Holds an engine whose tiers `warm` prepares, and the routes to run on it."""

    def __init__(
        self, scenario: Scenario, options: ModelOptions, trace: Trace | None, report: Reporter
    ) -> None:
        self.scenario = scenario
        self.config = _shortened(scenario)
        self.trace = _fitted(trace, self.config)
        if scenario.experts_in == "vram" and not choose_gpu(options.device):
            raise GlmchatError("--experts-in vram needs a GPU. Use --experts-in ram on the CPU.")
        self.weights = _weights(scenario, self.config)
        began = time.perf_counter()
        with ExitStack() as resources:
            if scenario.is_file_in_memory:
                resources.enter_context(kept_in_memory(self.weights))
            self._tokenizer_folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
            write_tokenizer(self._tokenizer_folder, self.config["vocab_size"])
            self.setup_s = time.perf_counter() - began  # on what a user's start does not do
            self.engine = Engine(options, report, slots=scenario.slots, load=self._load)
            resources.callback(self.engine.close)
            self.close = resources.pop_all().close

    def _load(self, options: ModelOptions, report: Reporter) -> LanguageModel:
        scenario = self.scenario
        blueprint = self.blueprint = Blueprint(self.weights, options)
        plan = self._plan(blueprint, options, report)
        if not scenario.is_file_in_memory:
            began = time.perf_counter()
            keep_on_disk(self.weights, report)
            self.setup_s += time.perf_counter() - began
        is_direct = not scenario.is_file_in_memory
        drives = [SimulatedDrive(rate, is_direct) for rate in scenario.drive_rates]
        if drives:
            self.weights.wait_for_read = drives[0].wait_for
        if scenario.experts_in != "disk":  # the plan has fewer slots than experts, but none is read
            options = replace(options, threads=options.threads or default_threads())
        identity = ModelIdentity("rehearsal", self._tokenizer_folder, kv_fingerprint="")
        model = build_model(identity, blueprint, plan, options, report, None, drives)
        if scenario.experts_in != "disk":
            warmup.hold_all(model.experts, Tier[scenario.experts_in.upper()])
        self.replay = ReplayModel(model)
        return cast(LanguageModel, self.replay)

    def _plan(self, blueprint: Blueprint, options: ModelOptions, report: Reporter) -> MemoryPlan:
        scenario, slots = self.scenario, {}
        if scenario.layers:
            # Fewer layers get the share of the whole model's slots that would be theirs.
            whole = plan_for(_weights(scenario, scenario.config), options)
            share = blueprint.catalog.model_experts / whole.footprint.experts
            slots["ram_slots"] = round(whole.ram.slots * share)
            if whole.gpus:
                slots["vram_slots"] = round(whole.vram_slots * share / len(whole.gpus))
        if scenario.experts_in != "disk":
            slots |= {"ram_slots": 0} | {f"{scenario.experts_in}_slots": scenario.folds}
        plan = plan_memory(blueprint, replace(options, **slots), report)  # type: ignore[arg-type]
        if scenario.experts_in == "ram":  # folded experts share their slots, so none can be lent
            plan = replace(plan, ram=replace(plan.ram, lendable_slots=0))
        return plan


def _weights(scenario: Scenario, config: dict[str, Any]) -> RandomWeights:
    folder = scenario.folder or paths.cache_dir()
    if not scenario.quant:
        return RandomWeights(config, folder / f"{paths.REHEARSAL_STEM}.bin", scenario.folds)
    if scenario.quant not in GLM_5_2_MIXES:
        raise GlmchatError(f"--quant must be one of {', '.join(GLM_5_2_MIXES)}.")
    file = folder / f"{paths.REHEARSAL_STEM}-{scenario.quant}.bin"
    return RandomGguf(config, file, scenario.folds, GLM_5_2_MIXES[scenario.quant])


def _shortened(scenario: Scenario) -> dict[str, Any]:
    config = scenario.config
    least, most = config["first_k_dense_replace"] + 1, config["num_hidden_layers"]
    if scenario.layers and not least <= scenario.layers <= most:
        raise GlmchatError(f"--layers must be from {least} to {most}.")
    return config | {"num_hidden_layers": scenario.layers or most}


def _fitted(trace: Trace | None, config: dict[str, Any]) -> Trace:
    layers = config["num_hidden_layers"] - config["first_k_dense_replace"]
    experts, picks = config["n_routed_experts"], config["num_experts_per_tok"]
    if trace is None:
        return generate_trace(layers, experts, picks)
    shape = trace.routes.shape
    if shape[2] < layers or shape[3] != picks or trace.routes.max() >= experts:
        raise GlmchatError(
            f"The trace has {shape[2]} layers of {shape[3]} picks, and the rehearsal needs "
            f"{layers} of {picks} from {experts}. `glmchat bench cache` replays any shape."
        )
    return replace(trace, routes=trace.routes[:, :, :layers])
