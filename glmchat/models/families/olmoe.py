"""OLMoE: the whole query and key projections are normed, and perhaps clamped."""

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
    heads, kv_heads, head_dim = read_heads(config)
    rotary = read_rotary(config, head_dim, theta=10_000)
    limit = config.number("clip_qkv") if config.has("clip_qkv") else None
    return Architecture(
        **read_common(config, eps=1e-5),
        attention=GroupedSpec(
            heads, kv_heads, head_dim, head_dim**-0.5, rotary, "projection", limit
        ),
        moe=MoeSpec(
            *read_experts(config, "num_experts"),
            width=config.width("intermediate_size"),
            rule=RouterRule("softmax", is_normalized=config.flag("norm_topk_prob", False)),
        ),
    )
