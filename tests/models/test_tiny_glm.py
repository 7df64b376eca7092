"""The trained tiny GLM, against the torch model that it was trained as."""

from contextlib import closing
from itertools import islice

import pytest

from tests.fixtures.recorded import (
    DRAFT_DEPTH,
    TINY_GLM,
    recording,
    tiny_glm_replies,
    tiny_glm_reply,
    tiny_glm_tokens,
)
from tests.models.measures import (
    CHAIN,
    SCHEDULES,
    assert_within,
    drafts_of,
    error,
    greedy,
    logits_of,
    mean_kl,
    swap_eh_proj,
)

each_precision = pytest.mark.parametrize("exact", [True, False], ids=["exact", "default"])


def tokens_a_forward(model, names):
    """Decode greedily, verifying each run of drafts in one step."""
    tokens = forwards = 0
    for reply in map(tiny_glm_reply, names):
        prompt, expected = reply["prompt_ids"], reply["token_ids"]
        with closing(model.open_context()) as context:
            written = [model.prefill(context, prompt).argmax()]
            while len(written) < len(expected):
                drafts = [
                    guess for guess, _ in islice(model.draft(context, written[-1]), DRAFT_DEPTH)
                ]
                choices = model.step([(context, [written[-1], *drafts])]).argmax(1)
                kept = next(
                    (i for i, guess in enumerate(drafts) if guess != choices[i]), len(drafts)
                )
                written += list(choices[: kept + 1])
                context.truncate(len(prompt) + len(written) - 1)
                forwards += 1
        assert written[: len(expected)] == expected
        tokens += len(expected) - 1
    print(f"tokens a forward: {tokens / forwards:.2f}")
    return tokens / forwards


def test_logits_match_transformers_at_four_times_index_topk(load):
    model = load(TINY_GLM)
    for schedule in SCHEDULES:
        logits = logits_of(model, tiny_glm_tokens(), schedule)
        assert_within(CHAIN, error(logits[7::8], recording("tiny-glm")["logits"]), schedule)


def test_default_precision_stays_near_float32(load):
    tokens = tiny_glm_reply("distant_recall")["prompt_ids"] + tiny_glm_reply("story")["token_ids"]
    exact, default = load(TINY_GLM), load(TINY_GLM, exact=False)
    for schedule in "prefill", "verify":
        divergence = mean_kl(logits_of(default, tokens, schedule), logits_of(exact, tokens))
        assert_within(0.03, divergence, f"KL in {schedule}")


@each_precision
@pytest.mark.parametrize("think", [True, False])
def test_greedy_replies_are_the_torch_models(load, think, exact):
    model = load(TINY_GLM, exact=exact)
    for reply in tiny_glm_replies():
        # A story's choices are near ties by design, which rounding may settle either way.
        if reply["think"] == think and (exact or reply["name"] != "story"):
            expected = reply["token_ids"]
            assert greedy(model, reply["prompt_ids"], len(expected)) == expected, reply["name"]


def test_draft_logits_match_the_torch_model_at_each_depth(load):
    drafts, expected = drafts_of(load(TINY_GLM), tiny_glm_tokens()), recording("tiny-glm")["drafts"]
    for depth in range(DRAFT_DEPTH):
        assert_within(CHAIN, error(drafts[:, depth], expected[:, depth]), f"depth {depth + 1}")


@each_precision
def test_drafting_keeps_two_tokens_a_forward_unless_eh_proj_is_swapped(load, exact):
    names = ["greeting", "markdown", "json", "repeat", "weather", "distant_recall"]
    assert tokens_a_forward(load(TINY_GLM, exact=exact), names) >= 2
    assert tokens_a_forward(swap_eh_proj(load(TINY_GLM, exact=exact)), names) < 1.5
