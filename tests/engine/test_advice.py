from dataclasses import replace

import pytest

from glmchat.engine.running.advice import advise
from glmchat.experts.counters import TierCounters, TierSizes
from tests.engine.fake import run, scripted_engine


def sizes(vram, ram):
    return TierSizes(19_200, 20 << 20, vram, vram, ram, ram)


@pytest.mark.parametrize(
    ("counters", "tiers", "expected"),
    [
        (
            TierCounters(ram_hits=1600, disk_reads=1200, fetch_s=7, step_s=10),
            sizes(3000, 5000),
            "The drive limits speed: 120 reads a token take 70% of the time; "
            "32.0 GiB more RAM would save 40% of them, "
            "and one more drive (--mirror) would add about 54% to the speed.",
        ),
        (
            TierCounters(disk_reads=1200, fetch_s=6, step_s=10),
            replace(sizes(3000, 5000), drives=2),
            "would add about 25% to",
        ),
        (TierCounters(disk_reads=50, fetch_s=2, step_s=10), sizes(0, 99), "costs some speed"),
        (TierCounters(disk_reads=50, fetch_s=7, step_s=10), sizes(0, 19_200), "cache has filled"),
        (TierCounters(ram_hits=2800, fetch_s=7, step_s=10), sizes(3000, 16_200), "The link"),
        (TierCounters(vram_hits=6000, step_s=1), sizes(19_200, 0), "The GPU"),
        (
            TierCounters(ram_hits=6000, disk_reads=1, fetch_s=1, step_s=50),
            sizes(0, 99),
            "processor",
        ),
    ],
)
def test_advice_names_the_limit(counters, tiers, expected):
    assert expected in advise(counters, 10, tiers, lambda extra: 0.6)


def test_advice_comes_from_the_latest_reply():
    with scripted_engine() as (engine, _):
        assert engine.advice() is None
        run(engine, draft="off")
        assert engine.advice() == (
            "The drive limits speed: 1.0 reads a token take 50% of the time; "
            "24.0 MiB more RAM would save 75% of them, "
            "and one more drive (--mirror) would add about 33% to the speed."
        )
