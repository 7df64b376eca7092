"""Each family against what transformers computed in float32."""

import numpy as np
import pytest

from tests.fixtures.random_models import (
    FAMILIES,
    random_config,
    random_model,
    random_tensors,
    write_model,
)
from tests.fixtures.recorded import (
    LONG_LENGTH,
    LONG_STRIDE,
    family_tokens,
    random_tokens,
    recording,
)
from tests.models.measures import CHAIN, SCHEDULES, SUBSTEP, assert_within, error, logits_of
from tests.models.substeps import assert_close_at_default_precision, assert_substeps, substep_errors

GLM = "glm_moe_dsa"
each_family = pytest.mark.parametrize("family", FAMILIES)
each_kind_of_pass = pytest.mark.parametrize("schedule", ["prefill", "verify"])


def substeps(load, family, schedule, **options):
    model = load(random_model(family), **options)
    return substep_errors(model, family_tokens(family), recording(family), schedule)


@each_family
@each_kind_of_pass
def test_each_substep_matches_given_the_oracles_inputs(load, family, schedule):
    assert_substeps(substeps(load, family, schedule), SUBSTEP)


@each_family
@each_kind_of_pass
def test_each_substep_is_close_at_default_precision(load, family, schedule):
    assert_close_at_default_precision(substeps(load, family, schedule, exact=False))


@pytest.mark.parametrize("family", [GLM, "glm4_moe_lite", "deepseek_v3"])
def test_absorbed_decode_agrees_with_expanded_attention(load, family):
    """transformers expands each head's keys and values, and glmchat never does."""
    errors = substeps(load, family, "decode")
    assert_within(SUBSTEP, max(errors[name] for name in errors if name.endswith("heads")))


@each_family
def test_the_whole_chain_matches_however_the_tokens_are_fed(load, family):
    model = load(random_model(family))
    for schedule in SCHEDULES:
        logits = logits_of(model, family_tokens(family), schedule)
        assert_within(CHAIN, error(logits, recording(family)["logits"]), schedule)


@each_family
def test_the_whole_chain_matches_in_a_long_context(load, family):
    logits = logits_of(load(random_model(family)), random_tokens(LONG_LENGTH))
    errors = map(error, logits[LONG_STRIDE - 1 :: LONG_STRIDE], recording(family)["long_logits"])
    # Among so many picks, other hardware may settle a tie the other way and spoil a row or two.
    assert_within(CHAIN, sorted(errors)[-3])


def test_lora_norm_eps_gives_what_unpatched_transformers_does(load, tmp_path):
    model = load(write_model(tmp_path, random_config(GLM, lora_norm_eps=1e-6)))
    expected = recording("stock-epsilon")["logits"]
    assert_within(CHAIN, error(logits_of(model, random_tokens(8)), expected))


def test_an_indexer_rotates_half_split_pairs_unless_the_config_says_otherwise(load, tmp_path):
    config = random_config(GLM)
    del config["indexer_rope_interleave"]
    tensors, width = random_tensors(config), config["index_head_dim"]
    order = np.r_[0:16:2, 1:16:2, 16:width]  # the same indexer, with its rotary pairs moved apart
    for name, values in tensors.items():
        if ".indexer." in name and "weights_proj" not in name:
            by_head = values.reshape(len(values) // width, width, -1)
            tensors[name] = by_head[:, order].reshape(values.shape)
    logits = logits_of(load(write_model(tmp_path, config, tensors)), family_tokens(GLM))
    assert_within(CHAIN, error(logits, recording(GLM)["logits"]))


@pytest.mark.parametrize(
    "schedule",
    [{"index_topk_pattern": "FSFS"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}],
)
def test_the_indexer_schedule_may_be_written_in_other_ways(load, tmp_path, schedule):
    tensors = random_tensors(random_config(GLM))
    config = random_config(GLM, indexer_types=None, **schedule)
    logits = logits_of(load(write_model(tmp_path, config, tensors)), family_tokens(GLM))
    assert_within(CHAIN, error(logits, recording(GLM)["logits"]))
