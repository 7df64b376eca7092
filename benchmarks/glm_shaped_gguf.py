"""Writes a GGUF of GLM-5.2's first layers with random weights, for `bench speed` and llama-bench.

python -m benchmarks.glm_shaped_gguf OUT.gguf [--quant UD-IQ2_M] [--layers 11]     27 GB
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from glmchat.bench.rehearsal.gguf_weights import RandomGguf
from glmchat.checkpoint.downloading.preset_configs import PRESET_CONFIGS
from glmchat.checkpoint.gguf.mixes import GLM_5_2_MIXES
from glmchat.checkpoint.gguf.names import gguf_name
from glmchat.kernels.formats import GGML_FORMATS, Format
from glmchat.models.blueprint import Blueprint
from glmchat.options import ModelOptions

TYPES = {stored: gguf.GGMLQuantizationType(number) for number, stored in GGML_FORMATS.items()}


def add_metadata(writer: gguf.GGUFWriter, config: dict) -> None:
    latent, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config["q_lora_rank"])
    writer.add_kv_lora_rank(latent)
    writer.add_key_length(latent + rotary)
    writer.add_value_length(latent)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rotary)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rotary)
    writer.add_rope_freq_base(8e6)
    writer.add_indexer_head_count(config["index_n_heads"])
    writer.add_indexer_key_length(config["index_head_dim"])
    writer.add_indexer_top_k(config["index_topk"])
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_count(config["n_routed_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    writer.add_expert_weights_norm(True)
    writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def stored_shape(name: str, shape: tuple[int, ...], config: dict) -> tuple[int, ...]:
    """A layer's experts are one tensor, and the halves of kv_b_proj have a matrix a head."""
    if ".experts." in name:
        return config["n_routed_experts"], *shape
    if name.endswith((".k_b_proj.weight", ".v_b_proj.weight")):
        heads = config["num_attention_heads"]
        return heads, shape[0] // heads, shape[1]
    return shape


def contents(weights: RandomGguf, name: str, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    if len(shape) == 1:
        yield weights.read_vector(name, *shape)
        return
    matrix = weights.read_matrix(name, *shape)
    blocks, block = matrix.parts[0], matrix.encoding.block
    if block and ".experts." in name:  # each expert is the first one, rotated by whole blocks
        for expert in range(weights.config["n_routed_experts"]):
            yield from np.split(blocks, [expert * block.nbytes])[::-1]
    else:
        yield blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--quant", choices=GLM_5_2_MIXES, default="UD-IQ2_M")
    parser.add_argument("--layers", type=int, default=11)
    arguments = parser.parse_args()
    config = PRESET_CONFIGS["glm-5.2"] | {"num_hidden_layers": arguments.layers}
    weights = RandomGguf(config, arguments.out, 1, GLM_5_2_MIXES[arguments.quant])
    tensors = {
        name: shape
        for name, shape in Blueprint(weights, ModelOptions()).expected_tensors().items()
        if not gguf_name(name)[1] and f".layers.{arguments.layers}." not in name  # no MTP layer
    }
    writer = gguf.GGUFWriter(arguments.out, "glm-dsa")
    add_metadata(writer, config)
    for name, shape in tensors.items():
        kind = TYPES[weights.locate(name, *shape).encoding.format if shape[1:] else Format.F32]
        in_bytes = gguf.quant_shape_to_byte_shape(stored_shape(name, shape, config), kind)
        size = int(np.prod(in_bytes))
        writer.add_tensor_info(gguf_name(name)[0], in_bytes, np.dtype(np.uint8), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with arguments.out.open("ab") as out:
        for name, shape in tensors.items():
            writer.write_padding(out, out.tell())
            out.writelines(part.data for part in contents(weights, name, shape))


if __name__ == "__main__":
    main()
