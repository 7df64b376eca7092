"""GLM-5.2's architecture in torch, with expanded attention. It shares nothing with the engine.

Shapes: B dialogues, T tokens, H heads, D values a head.
"""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

INDEXER_QUERIES = 16  # rows of each dialogue that an indexer learns from in one step


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.RMSNorm):
    def __init__(self, width, config):
        super().__init__(width, config.rms_norm_eps)

    def forward(self, x):
        return super().forward(x.float())


def rotate(x, turns):
    """Turn neighbouring pairs of x [B, T, H, D] by complex turns [B, T, 1, D / 2]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * turns).flatten(-2)


class Indexer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.wq_b = linear(config.q_lora_rank, config.index_n_heads * config.index_head_dim)
        self.wk = linear(config.hidden_size, config.index_head_dim)
        self.k_norm = nn.LayerNorm(config.index_head_dim, eps=1e-6)
        self.weights_proj = linear(config.hidden_size, config.index_n_heads)

    def forward(self, x, low_rank_q, turns, rows):
        """Score every position for the queries at `rows`: [B, rows, T]."""
        heads, rotary = self.config.index_n_heads, self.config.qk_rope_head_dim
        q = self.wq_b(low_rank_q[:, rows]).unflatten(-1, (heads, -1))
        k = self.k_norm(self.wk(x).float())[:, :, None]
        q = torch.cat([rotate(q[..., :rotary], turns[:, rows]).to(q.dtype), q[..., rotary:]], -1)
        k = torch.cat([rotate(k[..., :rotary], turns), k[..., rotary:]], -1)[:, :, 0]
        matches = (q.flatten(1, 2) @ k.mT).relu_().unflatten(1, (-1, heads))
        weights = self.weights_proj(x[:, rows]) * (heads * q.shape[-1]) ** -0.5
        return (weights[..., None] * matches).sum(2).float()


class Attention(nn.Module):
    def __init__(self, config, has_indexer):
        super().__init__()
        self.config = config
        hidden, heads = config.hidden_size, config.num_attention_heads
        plain, rotary = config.qk_nope_head_dim, config.qk_rope_head_dim
        self.q_a_proj = linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = Norm(config.q_lora_rank, config)
        self.q_b_proj = linear(config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = linear(hidden, config.kv_lora_rank + rotary)
        self.kv_a_layernorm = Norm(config.kv_lora_rank, config)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (plain + config.v_head_dim))
        self.o_proj = linear(heads * config.v_head_dim, hidden)
        self.indexer = Indexer(config) if has_indexer else None

    def forward(self, x, turns, state, is_further_draft=False):
        """Further drafts attend to the first draft's keys and values, under its selection."""
        heads, plain = self.config.num_attention_heads, self.config.qk_nope_head_dim
        low_rank_q = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(low_rank_q).unflatten(-1, (heads, -1))
        q = torch.cat([q[..., :plain], rotate(q[..., plain:], turns)], -1).transpose(1, 2)
        if not is_further_draft:
            state.keys, state.values = self.expand(x, turns)
            if self.indexer:
                self.select(x.detach(), low_rank_q.detach(), turns, state)
            if self.training:
                state.teach_indexer(q)
        with torch.autocast("cpu", enabled=False):
            mixed = functional.scaled_dot_product_attention(
                q, state.keys, state.values, state.visible[..., None, :, :]
            )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))

    def expand(self, x, turns):
        heads, plain = self.config.num_attention_heads, self.config.qk_nope_head_dim
        latent, rotary = self.kv_a_proj_with_mqa(x).tensor_split([self.config.kv_lora_rank], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (heads, -1)).float()
        rotary = rotate(rotary[:, :, None], turns).expand(-1, -1, heads, -1)
        keys = torch.cat([expanded[..., :plain], rotary], -1)
        return keys.transpose(1, 2), expanded[..., plain:].transpose(1, 2)

    def select(self, x, low_rank_q, turns, state):
        if self.training:
            state.guesses = self.indexer(x, low_rank_q, turns, state.lesson_rows)
        if state.is_sparse and x.shape[1] > self.config.index_topk:
            with torch.no_grad():
                scores = self.indexer(x, low_rank_q, turns, slice(None))
            best = scores.masked_fill(~state.causal, -torch.inf).topk(self.config.index_topk)
            chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best.indices, True)
            state.visible = chosen & state.causal


class AttentionState:
    """What one forward pass hands from layer to layer."""

    def __init__(self, length, is_sparse=True):
        self.is_sparse = is_sparse
        self.causal = self.visible = torch.ones(length, length, dtype=torch.bool).tril()
        self.lesson_rows = torch.randperm(length)[:INDEXER_QUERIES]
        self.keys = self.values = self.guesses = None
        self.indexer_loss = 0

    def teach_indexer(self, q):
        """An indexer learns where the layers that it serves would look if they saw everything."""
        hidden = ~self.causal[self.lesson_rows]
        with torch.no_grad():
            scores = q[:, :, self.lesson_rows] @ self.keys.mT * q.shape[-1] ** -0.5
            target = scores.float().masked_fill(hidden, -1e9).softmax(-1).mean(1)
        guesses = self.guesses.masked_fill(hidden, -1e9).log_softmax(-1)
        self.indexer_loss -= (target * guesses).sum(-1).mean()


class Mlp(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.gate_proj, self.up_proj = linear(hidden, width), linear(hidden, width)
        self.down_proj = linear(width, hidden)

    def forward(self, x):
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class Moe(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        count, sizes = config.n_routed_experts, (config.hidden_size, config.moe_intermediate_size)
        self.gate = linear(config.hidden_size, count)
        self.gate.register_buffer("e_score_correction_bias", torch.zeros(count))
        self.experts = nn.ModuleList(Mlp(*sizes) for _ in range(count))
        self.shared_experts = Mlp(*sizes)

    @torch.autocast("cpu", enabled=False)  # bfloat16 would compile a kernel for each group's size
    def forward(self, x):
        rows, bias = x.flatten(0, 1), self.gate.e_score_correction_bias
        scores = self.gate(rows).sigmoid()
        picks = (scores + bias).topk(self.config.num_experts_per_tok).indices
        weights = scores.gather(1, picks)
        weights = weights / weights.sum(1, keepdim=True) * self.config.routed_scaling_factor
        loads = picks.flatten().bincount(minlength=len(self.experts))
        if self.training:
            bias += 0.002 * (loads.float().mean() - loads).sign()
        order = picks.flatten().argsort()
        owners = order // picks.shape[1]
        groups = rows.index_select(0, owners).split(loads.tolist())
        routed = torch.cat([mlp(group) for mlp, group in zip(self.experts, groups, strict=True)])
        routed = routed * weights.flatten()[order, None]
        return self.shared_experts(rows).index_add(0, owners, routed).view_as(x)


class Layer(nn.Module):
    def __init__(self, config, is_dense, has_indexer):
        super().__init__()
        self.input_layernorm = Norm(config.hidden_size, config)
        self.self_attn = Attention(config, has_indexer)
        self.post_attention_layernorm = Norm(config.hidden_size, config)
        self.mlp = Mlp(config.hidden_size, config.intermediate_size) if is_dense else Moe(config)

    def forward(self, x, *attention_arguments):
        x = x + self.self_attn(self.input_layernorm(x), *attention_arguments)
        return x + self.mlp(self.post_attention_layernorm(x))


class MtpLayer(Layer):
    def __init__(self, config):
        super().__init__(config, is_dense=False, has_indexer=True)
        self.enorm, self.hnorm = Norm(config.hidden_size, config), Norm(config.hidden_size, config)
        self.eh_proj = linear(2 * config.hidden_size, config.hidden_size)
        self.shared_head = nn.ModuleDict({"norm": Norm(config.hidden_size, config)})

    def forward(self, embedded, hidden, *attention_arguments):
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], -1)).float()
        return self.shared_head.norm(super().forward(x, *attention_arguments))


class Glm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config = SimpleNamespace(**config)
        layers = [
            Layer(config, index < config.first_k_dense_replace, kind == "full")
            for index, kind in enumerate(config.indexer_types)
        ]
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList([*layers, MtpLayer(config)])
        self.model.norm = Norm(config.hidden_size, config)
        self.lm_head = linear(config.hidden_size, config.vocab_size)

    @classmethod
    def load(cls, folder):
        glm = cls(json.loads((folder / "config.json").read_text()))
        shards = [load_file(path) for path in folder.glob("*.safetensors")]
        glm.load_state_dict({name: shard[name] for shard in shards for name in shard})
        return glm.eval().requires_grad_(False)

    def turns(self, positions):
        width, theta = self.config.qk_rope_head_dim, self.config.rope_parameters["rope_theta"]
        angles = positions[..., None, None] * (1 / theta ** (torch.arange(0, width, 2) / width))
        return torch.polar(torch.ones_like(angles), angles)

    def forward(self, tokens, positions, state):
        """Return the hidden states after the last norm."""
        x, turns = self.model.embed_tokens(tokens), self.turns(positions)
        for layer in self.model.layers[:-1]:
            x = layer(x, turns, state)
        return self.model.norm(x)

    def drafts(self, hidden, tokens, positions, state, depth):
        """Yield, for d = 1 to depth, states whose row i predicts tokens[i + d + 1].

        The last d rows of each are meaningless.
        """
        for step in range(depth):
            embedded = self.model.embed_tokens(tokens.roll(-step - 1, 1))
            hidden = self.model.layers[-1](
                embedded, hidden, self.turns(positions + step), state, step > 0
            )
            yield hidden

    def logits(self, tokens, depth=0):
        """Return [1 + depth, T, vocabulary]: the main model's logits, then each draft's."""
        positions, state = torch.arange(len(tokens))[None], AttentionState(len(tokens))
        tokens = torch.tensor([tokens])
        hidden = self(tokens, positions, state)
        drafts = self.drafts(hidden, tokens, positions, state, depth)
        return self.lm_head(torch.cat([hidden, *drafts]))
