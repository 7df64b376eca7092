"""Runs a checkpoint in transformers, in float32, and keeps what passes between its modules."""

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

# What is kept, by the name of a module within a layer.
INPUTS = {
    "input_layernorm": "input",
    "self_attn.o_proj": "heads",
    "post_attention_layernorm": "attended",
}
OUTPUTS = {
    "input_layernorm": "attention_input",
    "self_attn.q_a_layernorm": "query_latent",
    "self_attn.kv_a_layernorm": "latent",
    "self_attn.indexer": "selection",
    "post_attention_layernorm": "mlp_input",
    "mlp.shared_experts": "shared",
    "mlp.experts": "routed",
    "block_sparse_moe.experts": "routed",
}
RANKED = {
    "self_attn.indexer": "index_scores",
    "mlp.gate": "router_scores",
    "block_sparse_moe.router": "router_scores",
}


def set_lora_epsilon(model):
    """transformers leaves these norms at 1e-6, where the model's makers use the config's value."""
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model.eval().requires_grad_(False)


def load(folder):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"], "transformers would make these weights up"
    return set_lora_epsilon(model)


class LastRanking(TorchFunctionMode):
    """Routers and indexers do not return their scores, so catch them on their way into topk."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ == "topk":
            self.scores = arguments[0]
        return function(*arguments, **keywords or {})


def trace(model, tokens):
    """Return "logits", and each substep as "LAYER.name": arrays with one row a token."""
    kept, ranking = {}, LastRanking()

    def keep(name, tensor):
        kept[name] = tensor.reshape(len(tokens), -1).cpu().numpy()

    def watch(layer, path):
        def hook(module, inputs, output):
            if path in INPUTS:
                keep(f"{layer}.{INPUTS[path]}", inputs[0])
            if path in OUTPUTS:
                keep(f"{layer}.{OUTPUTS[path]}", output)
            if path in RANKED:
                keep(f"{layer}.{RANKED[path]}", ranking.scores)
            if path == "mlp" and not hasattr(module, "experts"):
                keep(f"{layer}.dense", output)
            if path.endswith(".experts"):
                keep(f"{layer}.picks", inputs[1])
                keep(f"{layer}.weights", inputs[2])

        return hook

    layers = model.model.layers
    hooks = [
        module.register_forward_hook(watch(index, path))
        for index, layer in enumerate(layers)
        for path, module in layer.named_modules()
    ]
    hooks.append(
        model.model.norm.register_forward_pre_hook(lambda _, x: keep(f"{len(layers)}.input", x[0]))
    )
    with ranking:
        ids = torch.tensor([tokens], device=model.device)
        keep("logits", model(ids, use_cache=False).logits)
    for hook in hooks:
        hook.remove()
    return kept
