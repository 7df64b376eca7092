"""Qwen3 MoE: each query and key head is normed."""

from glmchat.kernels.base import RouterRule
from glmchat.models.architecture import (
    Architecture,
    GroupedSpec,
    MoeSpec,
    read_common,
    read_experts,
    read_heads,
)
from glmchat.models.config import Config
from glmchat.models.rope import read_rotary


def describe(config: Config) -> Architecture:
    config.require("use_sliding_window", False)
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    heads, kv_heads, head_dim = read_heads(config)
    rotary = read_rotary(config, head_dim, theta=10_000)
    count_key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    return Architecture(
        **read_common(config, eps=1e-6),
        attention=GroupedSpec(heads, kv_heads, head_dim, head_dim**-0.5, rotary, qk_norm="head"),
        moe=MoeSpec(
            *read_experts(config, count_key),
            width=config.width("moe_intermediate_size"),
            rule=RouterRule("softmax", is_normalized=config.flag("norm_topk_prob", False)),
        ),
    )
