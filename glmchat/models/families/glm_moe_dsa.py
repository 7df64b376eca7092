"""GLM-5: DeepSeek-V3 with sparse attention, whose indexers are shared between layers."""

from dataclasses import replace

from glmchat.models.architecture import Architecture, IndexerSpec, LatentSpec
from glmchat.models.config import Config
from glmchat.models.families import deepseek_v3

_OWNS = {"full": True, "F": True, "shared": False, "S": False}


def describe(config: Config) -> Architecture:
    base = deepseek_v3.describe(config, eps=1e-5)
    assert isinstance(base.attention, LatentSpec)
    indexer = IndexerSpec(
        heads=config.count("index_n_heads", most=64),
        head_dim=config.count(
            "index_head_dim", least=base.attention.rotary_dim, most=128, multiple=16
        ),
        kept=config.count("index_topk", most=1 << 16),
        is_interleaved=config.flag("indexer_rope_interleave", False),
        # The MTP layer owns one too, though the config's schedule stops short of it.
        owners=_owners(config, base.layers) | {base.layers},
    )
    shares = config.flag("index_share_for_mtp_iteration", False)
    attention = replace(base.attention, indexer=indexer, do_drafts_share_selection=shares)
    return replace(base, attention=attention)


def _owners(config: Config, layers: int) -> frozenset[int]:
    key = "indexer_types" if config.has("indexer_types") else "index_topk_pattern"
    if config.has(key):
        kinds = config.values[key]
        owns = [_OWNS.get(str(kind)) for kind in kinds] if isinstance(kinds, list | str) else []
    else:
        key = "index_skip_topk_offset"
        offset, period = config.count(key, 2, least=0), config.count("index_topk_freq", 1)
        owns = [max(layer - offset + 1, 0) % period == 0 for layer in range(layers)]
    if len(owns) < layers or None in owns or not owns[0]:
        raise config.refusal(key, f"full or shared for each of {layers} layers, the first one full")
    return frozenset(layer for layer in range(layers) if owns[layer])
