"""From a model's name to a loaded model."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, cast

import xxhash

from glmchat import paths
from glmchat.checkpoint.base import WeightSource
from glmchat.checkpoint.fetch import fetch, open_checkpoint
from glmchat.checkpoint.gguf.splits import model_name
from glmchat.errors import GlmchatError
from glmchat.experts import rates
from glmchat.experts.assembly import Card, allocate_tiers
from glmchat.experts.assist import CpuAssist
from glmchat.experts.cache import ExpertCache
from glmchat.experts.dispatch import Dispatcher
from glmchat.experts.drive import Drive
from glmchat.experts.further_gpu import FurtherGpu
from glmchat.experts.gpu_check import check_gpus
from glmchat.experts.machine import available_ram, compression_warning
from glmchat.experts.mirrors import open_mirrors, remembered_rates
from glmchat.experts.pinning import Pinner
from glmchat.experts.places import HomePlace, Place
from glmchat.experts.plan import MemoryPlan
from glmchat.experts.planning import make_plan
from glmchat.experts.routes import RouteRecorder
from glmchat.experts.shard_watch import ShardWatch
from glmchat.experts.stopwatch import Stopwatch
from glmchat.experts.warming import Warmer
from glmchat.kernels.base import Backend
from glmchat.kernels.cpu.cores import default_threads, threads_beside_reads
from glmchat.kernels.cuda.probe import Gpu
from glmchat.kernels.devices import choose_gpus, offer_of_gpus, open_backend, open_link, shares_ram
from glmchat.kernels.link import Link
from glmchat.models.blueprint import Blueprint
from glmchat.models.decoder import Decoder, ModelIdentity
from glmchat.models.families import describe
from glmchat.models.layers import Network
from glmchat.models.offload import OffloadedWeights
from glmchat.models.speeds import SpeedModel
from glmchat.models.weights import WeightLoader
from glmchat.options import ModelOptions
from glmchat.progress import Notice, Progress, Reporter, ignore

if TYPE_CHECKING:
    from glmchat.kernels.cpu.backend import CpuBackend

_KV_VERSION = 1  # raised when the layout or meaning of saved KV changes
_MOST_LAYERS_AT_ONCE = 4  # each holds a matrix or two in memory beside its result
_MOSTLY_CACHED = 0.75  # of the experts; above this, CPU assist matters more than the readers


def load_model(options: ModelOptions, report: Reporter = ignore) -> Decoder:
    """Fetch a model if need be and load it. Its experts go on loading in the background."""
    choose_gpus(options)  # a missing GPU is refused before any download
    path = fetch(options.model, report, as_stored=options.exact, check_config=describe)
    source = open_checkpoint(path)
    blueprint = Blueprint(source, options)
    plan = plan_memory(blueprint, options, report)
    if blueprint.caveat:
        report(Notice(blueprint.caveat))
    if offer := plan.vram and plan.vram.slots < plan.footprint.experts and offer_of_gpus(options):
        report(Notice(offer))
    shards = ShardWatch(blueprint.paths())
    if warning := plan.reads_disk and compression_warning(blueprint.catalog.paths()):
        report(Notice(warning))
    weights = source.fingerprint()
    precision = f"{_KV_VERSION} {weights} {blueprint.dense} {options.exact}"
    name = _short_name(options.model)
    identity = ModelIdentity(name, path, xxhash.xxh3_128_hexdigest(precision.encode()))
    history = paths.cache_dir() / "usage" / weights
    mirrors = open_mirrors(options.mirror, blueprint.catalog.paths(), report)
    drives = [Drive(report, shards=shards), *mirrors]
    model = build_model(identity, blueprint, plan, options, report, history, drives)
    if change := shards.find_change():
        model.close()
        raise change
    model.dispatcher.warmer.start()
    return model


def _short_name(model: str) -> str:
    path = Path(model)
    if path.is_dir():
        return path.resolve().name
    return model_name(path.name) if path.expanduser().is_file() else model


def plan_for(source: WeightSource, options: ModelOptions) -> MemoryPlan:
    """Say what would go where, without reading a weight."""
    return plan_memory(Blueprint(source, options), options)


def plan_memory(
    blueprint: Blueprint, options: ModelOptions, report: Reporter = ignore
) -> MemoryPlan:
    gpus = choose_gpus(options, report)
    free_vram = [gpu.free_bytes for gpu in gpus]
    return make_plan(blueprint.footprint, options, free_vram, available_ram(), shares_ram(gpus))


def build_model(
    identity: ModelIdentity,
    blueprint: Blueprint,
    plan: MemoryPlan,
    options: ModelOptions,
    report: Reporter = ignore,
    history: Path | None = None,
    drives: Sequence[Drive] = (),
) -> Decoder:
    """Load the dense weights, and leave the tiers empty. `history` is the file of expert usage."""
    catalog = blueprint.catalog
    try:
        with ExitStack() as resources:
            recorder = None
            if options.record_routes:
                recorder = RouteRecorder(options.record_routes, catalog.model_layers)
                resources.callback(recorder.close)
            cards = _open_cards(plan, options, resources, report)
            pinner = offloaded = None
            if cards:
                ops = cards[0].ops
                pinner = Pinner(ops, cards[0].link, plan.ram.nbytes - plan.ram.program_bytes)
                offloaded = OffloadedWeights(ops, pinner, plan.offload, plan.footprint)
            else:
                ops = _open_backend(None, options.exact, options.threads, resources, report)
            network = _load_network(blueprint, ops, offloaded, options, report)
            drives = drives or [Drive(report)]
            tiers = allocate_tiers(plan, catalog, pinner, cards, drives, resources, report)
            cache, picks = tiers.cache, blueprint.model.moe.picks
            stopwatch = Stopwatch(cards[0].link if cards else None, cache.counters)
            places = _device_places(ops, cards, cache, stopwatch, picks)
            if cards and plan.ram.slots and options.may_assist:
                threads = options.threads or assist_threads(plan)
                cpu = cast("CpuBackend", _open_backend(None, False, threads, resources, report))
                places.append(CpuAssist(cpu, ops, cache, picks, cards[0].rate))
            warmer = Warmer(cache, history)
            resources.callback(warmer.close)
            dispatcher = Dispatcher(
                ops, cache, places, stopwatch, warmer, recorder, (plan.prefill_rows, picks)
            )
            known = remembered_rates(identity.path, options.mirror)
            speeds = SpeedModel(blueprint, tiers.plan, known, options, [one.rate for one in cards])
            return Decoder(
                identity,
                blueprint,
                tiers,
                ops,
                network,
                offloaded,
                dispatcher,
                speeds,
                resources,
                options.lookahead,
            )
    except MemoryError as error:
        raise GlmchatError(
            "Memory ran out while the model loaded; another program may have taken it. "
            f"Close that, or lower --{'vram' if plan.vram else 'ram'}."
        ) from error


def _open_backend(
    gpu: Gpu | None, is_exact: bool, threads: int | None, resources: ExitStack, report: Reporter
) -> Backend:
    return resources.enter_context(closing(open_backend(gpu, is_exact, threads, report)))


def _open_cards(
    plan: MemoryPlan, options: ModelOptions, resources: ExitStack, report: Reporter
) -> list[Card]:
    cards = []
    # The first GPU is measured last, so that its link's rate is the one remembered.
    for gpu in reversed(choose_gpus(options)[: len(plan.gpus)] if plan.vram else []):
        ops = _open_backend(gpu, options.exact, options.threads, resources, report)
        link = open_link(ops)
        assert link
        resources.callback(link.close)
        cards.append(Card(ops, link, _link_rate(ops, link)))
    return cards[::-1]


def assist_threads(plan: MemoryPlan) -> int:
    """Leave threads to the readers only where the drive takes most of a token's time."""
    cached = (plan.ram.slots + plan.vram_slots) / plan.footprint.experts
    return threads_beside_reads() if cached < _MOSTLY_CACHED else default_threads()


def _device_places(
    ops: Backend, cards: Sequence[Card], cache: ExpertCache, stopwatch: Stopwatch, picks: int
) -> list[Place]:
    rate = cards[0].rate if cards else math.inf
    home = HomePlace(ops, cache.home, cache.catalog, stopwatch, rate)
    places: list[Place] = [home]
    for card, memory in zip(cards[1:], cache.mover.gpus[1:], strict=True):
        places.append(FurtherGpu(card.ops, memory, cache.catalog, card.rate, ops, home, picks))
    if len(places) > 1:
        check_gpus(ops, cache, places, picks)
    return places


def _load_network(
    blueprint: Blueprint,
    ops: Backend,
    offloaded: OffloadedWeights | None,
    options: ModelOptions,
    report: Reporter,
) -> Network:
    total = sum(blueprint.sizer.sizes)
    threads = options.threads or os.cpu_count() or 1
    workers, builders = (
        ThreadPoolExecutor(n) for n in (threads, min(threads, _MOST_LAYERS_AT_ONCE))
    )
    try:
        loader = WeightLoader(
            blueprint.source,
            blueprint.dense,
            ops,
            workers,
            lambda done: report(Progress("load", done, total)),
            offloaded,
        )
        network = Network(loader, blueprint.model, blueprint.pages, builders.map)
        report(Progress("load", total, total))
        return network
    finally:
        builders.shutdown(cancel_futures=True)
        workers.shutdown()


def _link_rate(ops: Backend, link: Link) -> float:
    rate = rates.measure_link(ops, link)
    rates.remember(rates.Rates(link=rate))
    return rate
