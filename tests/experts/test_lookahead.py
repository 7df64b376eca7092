"""Look-ahead changes when experts are fetched, and never the answer or what the tiers keep."""

import itertools
import os
import random
import shutil
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from glmchat.bench.lookahead import measure_lookahead
from glmchat.errors import GlmchatError
from glmchat.experts import catalog, guessed_reads
from glmchat.experts.catalog import BLOCK
from glmchat.experts.guesses import Guesses
from glmchat.experts.lookahead_trials import LookAheadTrials
from glmchat.experts.plan import Offload
from glmchat.experts.reader_threads import LEFT, QUEUED, WAKE
from glmchat.models.loading import load_model
from glmchat.options import ModelOptions
from glmchat.progress import ignore
from tests.experts.test_placement import TOKENS, answer, converse, options_for
from tests.experts.test_small_cards import build
from tests.fixtures.random_models import random_model


@pytest.fixture
def any_progress(monkeypatch):
    """When a layer's picks come, guesses are whole, partly fetched or not begun, by turns."""
    rng, turns = random.Random(0), itertools.count()

    def start(self, keys, tiers, spare_link_bytes, real=Guesses.start):
        mover = self._mover
        size = mover.catalog.mean_expert_bytes
        real(self, keys, tiers, rng.randint(1, 2 * size) if mover.gpus else 0)
        if next(turns) % 2:
            time.sleep(0.002 * rng.random())
            return
        deadline = time.monotonic() + 60
        while (mover.readers.table.guess_states >= LEFT).any():
            assert time.monotonic() < deadline, "no thread takes up the guesses"
            time.sleep(0.0005)

    monkeypatch.setattr(Guesses, "start", start)
    monkeypatch.setattr(guessed_reads, "_MOST_CHUNK", BLOCK)
    monkeypatch.setattr(catalog, "_PIECE", 3 * BLOCK)


def with_staging(count, plan):
    def changed(tier):
        return replace(tier, pools=tuple(replace(pool, staging=count) for pool in tier.pools))

    return replace(plan, vram=changed(plan.vram), ram=changed(plan.ram))


def assert_nothing_is_lost(model):
    mover = model.experts.mover
    for memory in mover.memory.values():
        slots = sum(len(pool.in_use) - len(pool.free) for pool in memory.pools)
        assert slots == len(memory.held)
    free = mover.readers.table.free
    assert sorted(free) == list(range(len(mover.readers.table.rows)))


@pytest.mark.parametrize(
    ("slots", "change"),
    [
        ((0, 0), partial(with_staging, 5)),
        ((1, 6), partial(with_staging, 2)),
        ((3, 8), lambda plan: replace(plan, offload=Offload(True, (0, 2)))),
        ((2, 1000), lambda plan: plan),
    ],
)
def test_guessed_reads_and_uploads_give_the_same_logits(expected, any_progress, slots, change):
    with build(change, lookahead="on", vram_slots=slots[0], ram_slots=slots[1]) as model:
        model.experts.mover.readers.drive.slow_to(2e7)
        np.testing.assert_array_equal(converse(model), expected)
        # Two staging slots are seldom left to a guess by a layer's own misses.
        assert model.experts.counters.guesses_used > 0 or model.plan.ram.pools[0].staging == 2
        assert_nothing_is_lost(model)


def test_further_gpus_and_a_bonus_go_with_it(expected, any_progress):
    with build(gpus="0,0", lookahead="on") as model:
        np.testing.assert_array_equal(converse(model), expected)
        with closing(model.open_context()) as context:
            for token in TOKENS[:30]:
                assert np.isfinite(model.step([(context, [token])], [0.1])).all()
        assert_nothing_is_lost(model)


def test_on_the_cpu_it_beats_chance_and_leaves_the_tiers_as_they_would_be(any_progress):
    def run(mode):
        with build(device="cpu", ram_slots=4, lookahead=mode) as model:
            context, moe = model.open_context(), model.architecture.moe
            logits = [model.step([(context, [token])]) for token in TOKENS[:40]]
            assert_nothing_is_lost(model)
            kept = logits, model.experts.placement(), model.experts.counters.disk_reads
            return kept, model.experts.counters, moe.picks / moe.experts

    (without, off, chance), (kept, on, _) = run("off"), run("on")
    np.testing.assert_equal(kept, without)
    assert off.guesses == 0 and on.guesses_used > 1.5 * chance * on.guesses


@pytest.mark.parametrize("needed_reads", [1, 2])
def test_guesses_are_read_behind_the_last_needed_read_and_no_sooner(needed_reads, monkeypatch):
    with build(device="cpu", ram_slots=0, lookahead="on") as model:
        (queue,) = model.experts.mover.readers.queues
        queue._counts[QUEUED] += needed_reads  # they never end
        monkeypatch.setattr(
            queue, "offer_guesses", lambda: os.write(queue._requests[1], np.uint16([WAKE]))
        )
        converse(model)
        assert (model.experts.counters.guesses > 0) == (needed_reads == 1)


def test_a_step_that_fails_gives_back_the_guesses_slots(expected, any_progress, monkeypatch):
    def fail(run):
        raise GlmchatError("broken")

    with build(lookahead="on") as model:
        converse(model)
        with monkeypatch.context() as patch, pytest.raises(GlmchatError, match="broken"):
            patch.setattr(model.dispatcher, "finish", fail)
            model.step([(model.open_context(), TOKENS[:4])])
        assert_nothing_is_lost(model)
        np.testing.assert_array_equal(converse(model), expected)


@pytest.mark.parametrize("is_broken", [False, True])
def test_guesses_are_read_from_mirrors_even_one_that_fails(tmp_path, any_progress, is_broken):
    mirror = shutil.copytree(random_model("glm_moe_dsa"), tmp_path / "mirror")
    options = options_for(device="cpu", ram_slots=0, mirror=[mirror], lookahead="on")
    with closing(load_model(options)) as model:

        def step(*arguments, real=model.step):
            for shard in mirror.glob("*.safetensors") if is_broken else ():
                os.truncate(shard, 9)
            return real(*arguments)

        model.step = step
        np.testing.assert_array_equal(converse(model), answer(device="cpu", lookahead="off")[0])
        assert model.experts.counters.guesses_used > 0
        assert_nothing_is_lost(model)


def share_of_steps_on(trials, gain, steps):
    """Steps differ far more by their misses, and by a stall now and then, than by look-ahead."""
    rng, on = np.random.default_rng(0), 0
    for step in range(steps):
        misses, on = rng.integers(50, 200), on + trials.is_on
        seconds = (0.05 + 0.002 * misses) * rng.normal(1, 0.005) / (gain if trials.is_on else 1)
        trials.note(seconds + 3 * (step % 37 == 5), (1, misses))
    return on / steps


def test_auto_keeps_it_only_while_it_is_faster():
    trials = LookAheadTrials()
    assert share_of_steps_on(trials, 0.97, 2000) < 0.03
    assert share_of_steps_on(trials, 1.05, 6000) > 0.8
    assert share_of_steps_on(trials, 0.97, 6000) < 0.2
    assert share_of_steps_on(LookAheadTrials(), 1.0, 2000) < 0.1


def test_auto_tries_both_ways_in_a_model(expected):
    with build(lookahead="auto") as model, closing(model.open_context()) as context:
        modes = []
        for token in TOKENS[:20]:
            modes.append(model.lookahead.is_on)
            model.step([(context, [token])])
        assert sum(modes[:16]) == 8 and len(set(modes[16:])) == 1
        np.testing.assert_array_equal(converse(model), expected)


def test_the_benchmark_times_both_ways_and_refuses_a_resident_model(any_progress):
    fixtures = Path(__file__).parents[1] / "fixtures"
    options = ModelOptions(str(fixtures / "tiny-glm"), device="cpu")
    text = fixtures / "prose_and_code.txt"
    figures = measure_lookahead(replace(options, ram_slots=4), text, 24, 1e8, ignore)
    assert figures["gain"] == pytest.approx(figures["on"]["tok_s"] / figures["off"]["tok_s"])
    assert figures["tokens"] == 24 and 0 < figures["guesses_used"] <= 1
    with pytest.raises(GlmchatError, match="nothing to fetch early"):
        measure_lookahead(options, text, 4, None, ignore)
