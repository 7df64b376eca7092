"""Ways to run a model, and to measure how far it is from an oracle."""

from contextlib import closing
from itertools import cycle, islice

import numpy as np

from glmchat.bench.quality import compare
from glmchat.kernels.base import DECODE_ROWS
from tests.fixtures.recorded import DRAFT_CONTEXTS, DRAFT_DEPTH

SUBSTEP = 1e-5
CHAIN = 1e-4
CUT = 1e-4  # how far from the last score that is kept a disputed pick may be

# The numbers of tokens in successive passes. Up to DECODE_ROWS of them make a decode step.
SCHEDULES = {"prefill": [1 << 20], "chunks": [17, 3, 30], "decode": [1], "verify": [4, 16, 2]}


def error(actual, expected):
    assert actual.shape == expected.shape, f"{actual.shape} is not {expected.shape}"
    return np.linalg.norm(actual - expected.astype(np.float64)) / np.linalg.norm(expected)


def mean_kl(actual, expected):
    """The divergence of `actual` logits from `expected` ones, in nats a token."""
    return np.mean([compare(*rows)[0] for rows in zip(expected, actual, strict=True)])


def assert_within(tolerance, measured, what="error"):
    print(f"{what}: {measured:.2g}")  # `pytest -rP` shows the figures that the docs quote
    assert measured <= tolerance, f"{what} is {measured:.2g}, above {tolerance}"


def feed(model, context, tokens, schedule="prefill"):
    """Add the tokens, and return the logits of each. A schedule is a name or a list of sizes."""
    logits, sizes = [], cycle(SCHEDULES[schedule] if isinstance(schedule, str) else schedule)
    while tokens:
        size = next(sizes)
        if size <= DECODE_ROWS:
            logits.append(model.step([(context, tokens[:size])]))
        else:
            size = min(size, model.prefill_rows)
            logits.append(model.prefill(context, tokens[:size], all_logits=True))
        tokens = tokens[size:]
    return np.concatenate(logits)


def logits_of(model, tokens, schedule="prefill"):
    with closing(model.open_context()) as context:
        return feed(model, context, tokens, schedule)


def draft_logits(model, context, token):
    return np.array(list(islice(model.draft_logits(context, token), DRAFT_DEPTH)))


def drafts_of(model, tokens, schedule="prefill", lengths=DRAFT_CONTEXTS):
    """Return [lengths, depth, vocabulary]. One context grows, so drafts must leave no trace."""
    drafts = []
    with closing(model.open_context()) as context:
        for length in lengths:
            feed(model, context, tokens[len(context.tokens) : length], schedule)
            drafts.append(draft_logits(model, context, tokens[length]))
    return np.array(drafts)


def greedy(model, prompt, count):
    with closing(model.open_context()) as context:
        tokens = [int(model.prefill(context, prompt).argmax())]
        while len(tokens) < count:
            tokens.append(int(model.step([(context, tokens[-1:])]).argmax()))
    return tokens


def swap_eh_proj(model):
    """Plant a defect: the MTP layer takes the hidden state first, and the embedding second."""
    ends, _ = model.network.mtp
    ends.from_embedding, ends.from_hidden = ends.from_hidden, ends.from_embedding
    return model
