"""One layer of GLM-5.2's real width, against transformers on the same device."""

import numpy as np
import pytest

from tests.fixtures.random_models import random_config, write_model
from tests.fixtures.recorded import random_tokens
from tests.models.measures import CHAIN, CUT, assert_within, error, logits_of
from tests.models.substeps import assert_close_at_default_precision, assert_substeps, substep_errors

pytestmark = pytest.mark.oracle

ONE_LAYER = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "num_nextn_predict_layers": 0,
    "indexer_types": ["full"],
    "n_routed_experts": 12,  # of 256, which would be 19 GB
    "num_experts_per_tok": 8,
    "hidden_size": 6144,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_head_dim": 128,
}
INDEX_TOPK = {"cuda": 2048, "cpu": 64}  # the test runs on twice as many tokens


def is_clear_cut(scores, kept):
    """For each row, whether the best score that is left out is well below those that are kept."""
    ranked = np.sort(np.maximum(scores, -1e30))
    return (ranked[:, -kept] - ranked[:, -kept - 1] > CUT) | (ranked[:, -kept - 1] <= -1e30)


def test_one_layer_matches_transformers(load, device, tmp_path):
    import torch

    from tests.oracle import tracing

    config = random_config("glm_moe_dsa", **ONE_LAYER, index_topk=INDEX_TOPK[device])
    folder, tokens = write_model(tmp_path, config), random_tokens(2 * config["index_topk"])
    trace = tracing.trace(tracing.load(folder).to(device), tokens)
    torch.cuda.empty_cache()
    schedule = [len(tokens) - 16, 1, 4, 11]  # a prefill, then decode steps

    model = load(folder)
    rows = is_clear_cut(trace["0.index_scores"], config["index_topk"])
    rows &= is_clear_cut(trace["0.router_scores"], config["num_experts_per_tok"])
    assert rows[config["index_topk"] :].mean() > 0.5
    logits = logits_of(model, tokens, schedule)
    assert_within(CHAIN, error(logits[rows], trace["logits"][rows]), "chain")
    assert_substeps(substep_errors(model, tokens, trace, schedule), CHAIN)
    model.close()

    errors = substep_errors(load(folder, exact=False), tokens, trace, schedule)
    assert_close_at_default_precision(errors)
