"""The five published formats, against the oracles run on their decoded weights."""

import numpy as np
import pytest

from glmchat.progress import Notice
from tests.fixtures.recorded import random_tokens, recording
from tests.fixtures.releases import RELEASES, encode_release, write_release
from tests.models.measures import CHAIN, assert_within, drafts_of, error, logits_of

TOKENS = random_tokens(40)


@pytest.fixture(scope="module", params=RELEASES)
def folder(request, tmp_path_factory):
    return write_release(tmp_path_factory.mktemp("release") / request.param, request.param)


@pytest.mark.parametrize("slots", [None, 0], ids=["cached", "streamed"])
def test_a_release_runs_as_it_is_stored(load, folder, slots):
    model, expected = load(folder, ram_slots=slots, vram_slots=slots), recording(folder.name)
    for schedule in "prefill", "verify":
        assert_within(
            CHAIN, error(logits_of(model, TOKENS, schedule), expected["logits"]), schedule
        )
    drafts = drafts_of(model, TOKENS, lengths=[len(TOKENS) - 1])
    assert_within(CHAIN, error(drafts, expected["drafts"]), "drafts")


def test_a_release_is_close_at_default_precision(load, folder):
    model, expected = load(folder, exact=False), recording(folder.name)["logits"]
    for schedule in "prefill", "verify":
        # The median, because random weights make near ties, and a flipped pick is far off.
        errors = map(error, logits_of(model, TOKENS, schedule), expected)
        assert_within(0.05, np.median(list(errors)), schedule)


def test_only_a_release_without_indexers_says_that_it_is_approximate(load, folder):
    events = []
    load(folder, events.append)
    said = " ".join(event.text for event in events if isinstance(event, Notice))
    assert ("exact up to 20 tokens" in said) == (folder.name == "colibri")


def test_colibri_with_added_indexers_selects_in_every_layer_but_the_mtp_one(load, tmp_path):
    stored, decoded = encode_release("colibri")
    indexer = {
        name: values
        for name, values in encode_release("bf16")[1].items()
        if "0.self_attn.indexer" in name
    }
    model = load(write_release(tmp_path / "added", "colibri", stored | indexer))
    plain = load(write_release(tmp_path / "plain", "bf16", decoded | indexer))
    logits, dense = logits_of(model, TOKENS), recording("colibri")["logits"]
    assert_within(CHAIN, error(logits, logits_of(plain, TOKENS)))
    assert error(logits[:20], dense[:20]) < CHAIN < error(logits[20:], dense[20:])
    drafts = [drafts_of(each, TOKENS, lengths=[39]) for each in (model, plain)]
    assert_within(CHAIN, error(*drafts), "drafts")
