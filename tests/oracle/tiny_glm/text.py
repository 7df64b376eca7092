"""The tiny GLM's tokenizer and prompts."""

import json
from functools import cache
from pathlib import Path

import jinja2
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.oracle.tiny_glm import dialogues

FOLDER = Path(__file__).parents[2] / "fixtures/tiny-glm"
STOPS = ["<|endoftext|>", "<|user|>", "<|observation|>"]
SPECIAL = [*STOPS, "[gMASK]", "<sop>", "<|system|>", "<|assistant|>"]
TAGS = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
MARKERS = [marker for tag in TAGS for marker in (f"<{tag}>", f"</{tag}>")]
VOCABULARY = 1024
PADDING_ROWS = 8


@cache
def template():
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = json.dumps
    return environment.from_string((FOLDER / "chat_template.jinja").read_text())


def train_tokenizer(rng):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    corpus = "".join(template().render(dialogues.dialogue(rng, 1)) for _ in range(3000))
    for unmerged in [*SPECIAL, *MARKERS, dialogues.UNICODE]:
        corpus = corpus.replace(unmerged, "\0")
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - PADDING_ROWS - len(SPECIAL) - len(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus.split("\0"), trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer
