"""A byte-level tokenizer with GLM's control tokens, written into a model folder."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.fixtures.recorded import TINY_GLM

SPECIAL = ["<|endoftext|>", "[gMASK]", "<sop>"]
SPECIAL += [f"<|{role}|>" for role in ("system", "user", "assistant", "observation")]
TAGS = ["think", "tool_call", "tool_response", "arg_key", "arg_value"]
MARKERS = [f"<{slash}{tag}>" for tag in TAGS for slash in ("", "/")]


def write_tokenizer(folder, template=None, pieces=(), special=SPECIAL, markers=MARKERS):
    """Token n is byte n. `pieces` (bytes) follow, as tokens that only a model writes."""
    printable = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    others = [byte for byte in range(256) if byte not in printable]
    letters = {byte: chr(byte) for byte in printable}
    letters |= {byte: chr(256 + n) for n, byte in enumerate(others)}
    spellings = [letters[byte] for byte in range(256)]
    spellings += ["".join(letters[byte] for byte in piece) for piece in pieces]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(markers))
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": special[0]}))
    template = template or (TINY_GLM / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template)
    return folder
