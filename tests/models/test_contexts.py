"""What the engine relies on: batching, placement and interruptions never change a result."""

from contextlib import closing

import numpy as np
import pytest

from glmchat.errors import ContextFullError, GlmchatError
from tests.fixtures.random_models import random_model
from tests.fixtures.recorded import random_tokens
from tests.models.measures import feed, logits_of

TOKENS = random_tokens(80)
GLM = "glm_moe_dsa"
each_attention = pytest.mark.parametrize("family", [GLM, "granitemoe"])
each_precision = pytest.mark.parametrize("exact", [True, False], ids=["exact", "default"])


def all_kv(model, context):
    return context.read_kv(0, len(context.tokens) - model.kv_lookahead)


@each_attention
@each_precision
def test_a_row_does_not_depend_on_its_neighbours_to_the_bit(load, family, exact):
    model = load(random_model(family), exact=exact)
    alone, together, other = (model.open_context() for _ in range(3))
    expected, logits = feed(model, alone, TOKENS, "decode"), []
    for start in range(0, len(TOKENS), 5):
        batch = [(other, TOKENS[: 1 + start % 11]), (together, TOKENS[start : start + 5])]
        logits.append(model.step(batch)[-5:])
    np.testing.assert_array_equal(np.concatenate(logits), expected)
    np.testing.assert_array_equal(all_kv(model, together), all_kv(model, alone))


@each_precision
def test_where_the_experts_are_changes_no_bit(load, exact):
    logits = []
    for slots in None, 0, 4:
        model = load(random_model(GLM), exact=exact, vram_slots=slots, ram_slots=slots)
        logits.append(logits_of(model, TOKENS, [40, 1, 4]))
        assert slots is None or model.experts.counters.disk_reads > 24
    np.testing.assert_array_equal(logits[1], logits[0])
    np.testing.assert_array_equal(logits[2], logits[0])


@each_attention
@each_precision
def test_restored_kv_continues_like_an_unbroken_run(load, family, exact):
    first, second = (load(random_model(family), exact=exact) for _ in range(2))
    unbroken, resumed = first.open_context(), second.open_context()
    expected = feed(first, unbroken, TOKENS, "verify")
    for start, stop in (0, 30), (30, 70):
        resumed.append_kv(TOKENS[start:stop], unbroken.read_kv(start, stop))
    np.testing.assert_array_equal(feed(second, resumed, TOKENS[70:], "verify"), expected[70:])
    np.testing.assert_array_equal(all_kv(second, resumed), all_kv(first, unbroken))


def test_a_cancelled_prefill_leaves_the_context_as_it_was(load):
    def cancel(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    model = load(random_model(GLM), vram_slots=4, ram_slots=4)
    with closing(model.open_context()) as context:
        model.prefill(context, TOKENS[:40])
        with pytest.raises(KeyboardInterrupt):
            model.prefill(context, TOKENS[::-1], cancel)
        assert context.tokens == TOKENS[:40]
        logits = feed(model, context, TOKENS[40:])
    np.testing.assert_array_equal(logits, logits_of(model, TOKENS, [40])[40:])


@pytest.mark.parametrize(
    ("tokens", "refusal"),
    [([1] * 5, ContextFullError), ([100], GlmchatError), ([-1], GlmchatError)],
)
def test_a_refused_step_adds_nothing_to_any_context(load, tokens, refusal):
    model = load(random_model(GLM), max_seq=4)
    innocent, guilty = model.open_context(), model.open_context()
    with pytest.raises(refusal):
        model.step([(innocent, [1, 2]), (guilty, tokens)])
    assert not innocent.tokens and not guilty.tokens
    np.testing.assert_array_equal(model.step([(innocent, [3])]), logits_of(model, [3], "decode"))
