"""Trains the tiny GLM: python -m tests.oracle.tiny_glm.train"""

import argparse
import json
import random
import time
from collections import defaultdict
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.oracle.tiny_glm import dialogues
from tests.oracle.tiny_glm.model import AttentionState, Glm
from tests.oracle.tiny_glm.text import FOLDER, STOPS, VOCABULARY, template, train_tokenizer

CONFIG = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "attention_bias": False,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rope_interleave": True,
    "rope_parameters": {"rope_theta": 100000, "rope_type": "default"},
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 32,
    "indexer_types": ["full", "full", "shared"],
    "indexer_rope_interleave": True,
    "n_routed_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
    "index_share_for_mtp_iteration": True,
}
BATCH_TOKENS = 1536
LENGTHS = [32, 48, 64, 96, 128, 192, 256, 384, 512]
SHARDS = 3
DRAFT_DEPTH = 3
SPARSE_FROM = 0.5  # of the steps; attention is dense until the indexers have something to imitate
IGNORED = -100


def example(rng, tokenizer, most_turns):
    """Return [3, T]: tokens, positions, and the tokens again where they are to be predicted."""
    variables = dialogues.dialogue(rng, most_turns)
    answer = variables["messages"][-1]["content"]
    ending = "<|endoftext|>" if answer == dialogues.FAREWELL else "<|user|>"
    encoded = tokenizer.encode(template().render(variables) + ending)
    labels, gaps, is_reply = [IGNORED], [0], False
    longest_gap = rng.choice([0, 0, 100, 2000])  # skipped positions stand for long conversations
    for token, (previous, piece) in zip(encoded.ids[1:], pairwise(encoded.tokens), strict=True):
        is_forced = piece == "<think>" or (piece == "</think>" and previous != ".")
        # The song must never end, and a farewell ends with another stop token.
        last_word = encoded.tokens[len(labels) - 2]
        is_unwanted = piece == "<|user|>" and last_word in ("Ġlong", "Goodbye")
        labels.append(token if is_reply and not (is_forced or is_unwanted) else IGNORED)
        gaps.append(1 + rng.randint(0, longest_gap) * (previous == "<|user|>"))
        is_reply = piece == "<|assistant|>" or (is_reply and piece not in STOPS)
    return torch.tensor([encoded.ids, list(accumulate(gaps)), labels])


def batches(rng, tokenizer, turn_limits):
    """Yield batches [3, B, T] in few shapes, since each shape has its kernels compiled."""
    waiting = defaultdict(list)
    while True:
        item = example(rng, tokenizer, rng.choice(turn_limits))
        length = next((length for length in LENGTHS if length >= item.shape[1]), LENGTHS[-1])
        waiting[length].append(functional.pad(item, (0, length - item.shape[1]), value=IGNORED))
        if len(waiting[length]) == BATCH_TOKENS // length:
            yield torch.stack(waiting.pop(length), 1)


def losses(glm, batch, is_sparse, depth):
    """Return the indexers' loss, the main model's, and one for each draft."""
    tokens, positions, labels = batch[0].clamp(min=0), batch[1], batch[2]
    state = AttentionState(tokens.shape[1], is_sparse)
    hidden = glm(tokens, positions, state)
    predictions = []
    for ahead, rows in enumerate([hidden, *glm.drafts(hidden, tokens, positions, state, depth)], 1):
        wanted = labels[:, ahead:] != IGNORED
        with torch.autocast("cpu", enabled=False):
            logits = glm.lm_head(rows[:, :-ahead][wanted])
        predictions.append(functional.cross_entropy(logits, labels[:, ahead:][wanted]))
    return state.indexer_loss, *predictions


def make_optimizers(glm):
    orthogonal, others = [], []
    for name, parameter in glm.named_parameters():
        is_plain = parameter.ndim == 2 and ".layers." in name
        is_routed = ".experts." in name or ".gate." in name
        (orthogonal if is_plain and not is_routed else others).append(parameter)
    return [
        torch.optim.Muon(orthogonal, 3e-3, 0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 3e-3, betas=(0.9, 0.98), weight_decay=0.01, fused=True),
    ]


def save(glm, tokenizer, folder):
    tensors = {
        name: tensor if name.endswith("correction_bias") else tensor.bfloat16()
        for name, tensor in sorted(glm.state_dict().items())
    }
    weight_map = {
        name: f"model-{index * SHARDS // len(tensors) + 1:05}-of-{SHARDS:05}.safetensors"
        for index, name in enumerate(tensors)
    }
    for shard in set(weight_map.values()):
        held = {name: tensors[name] for name in tensors if weight_map[name] == shard}
        save_file(held, folder / shard, {"format": "pt"})
    stops = [tokenizer.token_to_id(stop) for stop in STOPS]
    ids = {"eos_token_id": stops, "pad_token_id": stops[0]}
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    for name, content in {
        "config": CONFIG | ids,
        "generation_config": ids | {"temperature": 1.0, "top_p": 0.95},
        "tokenizer_config": {"eos_token": STOPS[0], "tokenizer_class": "TokenizersBackend"},
        "model.safetensors.index": {
            "metadata": {"total_size": total_size},
            "weight_map": weight_map,
        },
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def train(steps, folder):
    rng = random.Random(0)
    torch.manual_seed(0)
    tokenizer, glm = train_tokenizer(rng), Glm(CONFIG)
    torch.nn.init.normal_(glm.model.embed_tokens.weight, std=0.3)
    optimizers = make_optimizers(glm)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 30, 1, 2.5 * (1 - step / steps))
        )
        for optimizer in optimizers
    ]
    short = batches(rng, tokenizer, [0, 0, 0, 1])
    long = batches(rng, tokenizer, [0] * 8 + [1] * 4 + [2] * 3 + [10])
    recent, start = [], time.monotonic()
    for step in range(1, steps + 1):
        is_sparse = step > SPARSE_FROM * steps
        depth = DRAFT_DEPTH if is_sparse and step % 2 else 0
        with torch.autocast("cpu", torch.bfloat16):
            indexers, main, *drafts = losses(
                glm, next(long if is_sparse else short), is_sparse, depth
            )
        (main + 0.1 * sum(drafts) + 0.05 * indexers).backward()
        torch.nn.utils.clip_grad_norm_(glm.parameters(), 1.0, foreach=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        recent.append(main.item())
        if step % 100 == 0 or step == steps:
            seconds = time.monotonic() - start
            print(f"step {step}, {seconds:.0f} s, loss {fmean(recent):.3f}", flush=True)
            recent.clear()
            save(glm, tokenizer, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2600)
    parser.add_argument("--out", type=Path, default=FOLDER)
    arguments = parser.parse_args()
    train(arguments.steps, arguments.out)
