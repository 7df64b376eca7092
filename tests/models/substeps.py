"""Measures each substep of a real forward pass, given the oracle's inputs.

The back end's operations are intercepted. What one computes is set aside and replaced with the
oracle's value, so that no error carries over into the next.
"""

from collections import defaultdict
from contextlib import closing
from functools import partial
from unittest.mock import patch

import numpy as np

from glmchat.kernels.base import PAGE_TOKENS
from glmchat.models.graphs import run_now
from tests.models.measures import CUT, SUBSTEP, assert_within, error, feed

CHOICES = {"selection": "index_scores", "picks": "router_scores"}  # and what they are made by


class Probe:
    """Its public methods stand in for the back end's, and get the real one first."""

    def __init__(self, model, oracle):
        self.computed = defaultdict(list)  # by the oracle's names, a piece for each call
        self._model, self._ops, self._oracle = model, model.ops, oracle
        self._index = 0
        self._is_inside = False
        public = [name for name in vars(Probe) if not name.startswith("_")]
        self._patch = patch.multiple(type(self._ops), **{n: self._intercept(n) for n in public})

    def linear(self, real, x, products, norm=None):
        for index, layer in enumerate(self._model.network.layers):
            if norm is layer.attention_norm:
                self._index = index
                self._replace("input", x)
                self._keep_normed("attention_input", x, norm)
            elif norm is getattr(layer.attention, "q_norm", False):
                self._keep_normed("query_latent", x, norm)
        real(x, products, norm)

    def top_positions(self, real, scores, rows, out):
        real(scores, rows, out)
        positions, length = self._ops.download(rows.positions), len(self._oracle["logits"])
        seen = np.zeros((len(positions), length), np.float32)
        for row, values in enumerate(self._ops.download(scores)):
            seen[row, : positions[row] + 1] = values[: positions[row] + 1]
        self._keep("index_scores", seen)
        self._replace("selection", out)

    def linear_add(self, real, x, matrix, scale, out):
        if any(matrix is layer.attention.o_proj for layer in self._model.network.layers):
            self._replace("heads", x)
        real(x, matrix, scale, out)

    def normalize(self, real, x, norm, out):
        network = self._model.network
        is_before_mlp = any(norm is layer.mlp_norm for layer in network.layers)
        if is_before_mlp:
            self._replace("attended", x)
        elif norm is network.norm:
            self._index = len(network.layers)
            self._replace("input", x)
        real(x, norm, out)
        if is_before_mlp:
            self._replace("mlp_input", out)

    def route(self, real, x, router, bias, rule, picks, weights, bonus):
        real(x, router, bias, rule, picks, weights, bonus)
        self._replace("picks", picks)
        self._replace("weights", weights)

    def mlp_add(self, real, x, gate, up, down, out):
        alone = self._ops.zeros(out.shape)
        real(x, gate, up, down, alone)
        is_shared = self._model.network.layers[self._index].router
        self._keep("shared" if is_shared else "dense", self._ops.download(alone))
        real(x, gate, up, down, out)

    def combine(self, real, outputs, weights, scale, out):
        alone = self._ops.zeros(out.shape)
        real(outputs, weights, 1.0, alone)
        self._keep("routed", self._ops.download(alone))
        real(outputs, weights, scale, out)

    def _intercept(self, name):
        method = getattr(type(self._ops), name)

        def operation(ops, *arguments, **keywords):
            real = partial(method, ops)
            if self._is_inside:  # one operation may be built from others
                return real(*arguments, **keywords)
            self._is_inside = True
            getattr(self, name)(real, *arguments, **keywords)
            self._is_inside = False
            return None

        return operation

    def _keep(self, name, values):
        self.computed[f"{self._index}.{name}"].append(values)

    def _keep_normed(self, name, x, norm):
        """These norms are fused into a product, so run them once more on their own."""
        normed = self._ops.zeros(x.shape)
        self._ops.normalize(x, norm, normed)
        self._keep(name, self._ops.download(normed))

    def _replace(self, name, buffer):
        key = f"{self._index}.{name}"
        start = sum(map(len, self.computed[key]))
        self._keep(name, self._ops.download(buffer))
        values = self._oracle[key][start : start + len(buffer)]
        self._ops.upload(np.ascontiguousarray(values, buffer.dtype), buffer)


def in_engine_layout(trace):
    """A selection lists visible positions in order, then anything; hidden scores are zero."""
    oracle = {name: values for name, values in trace.items() if name[0].isdigit()}
    for name, values in oracle.items():
        if name.endswith("index_scores"):
            oracle[name] = np.tril(values)
        elif name.endswith("selection"):
            is_visible = (values >= 0) & (values <= np.arange(len(values))[:, None])
            oracle[name] = np.sort(np.where(is_visible, values, len(values) - 1))
    return oracle | {"logits": trace["logits"]}


def distance_from_cut(picks, expected, scores, is_causal):
    """How far the worst disputed pick's score is from the lowest one that the oracle kept."""
    worst = 0.0
    for row, (ours, theirs) in enumerate(zip(picks, expected, strict=True)):
        visible = slice(row + 1 if is_causal else None)
        if len(np.unique(ours[visible])) < len(theirs[visible]):
            return np.inf
        disputed = np.setxor1d(ours[visible], theirs[visible])
        cut = scores[row, theirs[visible]].min()
        worst = max(worst, np.abs(scores[row, disputed] - cut).max(initial=0))
    return worst


def weights_error(computed, oracle, layer):
    """Compare expert by expert, in the rows where both sides picked the same ones."""
    sides = []
    for side in computed, oracle:
        order = side[f"{layer}.picks"].argsort()
        sides += [np.take_along_axis(side[f"{layer}.{n}"], order, 1) for n in ("picks", "weights")]
    our_picks, ours, their_picks, theirs = sides
    agreed = (our_picks == their_picks).all(1)
    return error(ours[agreed], theirs[agreed])


def cached_latents(model, context, oracle):
    kv = context.read_kv(0, len(oracle["logits"]))
    for index, layer in enumerate(model.network.layers):
        if (name := f"{index}.latent") in oracle:
            start = layer.attention.latents.offset // (PAGE_TOKENS * kv.itemsize)
            yield name, kv[:, start : start + oracle[name].shape[1]]


def run_unrecorded(ops, forward):
    """A recorded step would pass the probe by."""
    return partial(forward, ops, run_now)


def substep_errors(model, tokens, trace, schedule="prefill"):
    """Return an error for everything in the trace. The model is of no other use afterwards."""
    oracle = in_engine_layout(trace)
    probe = Probe(model, oracle)
    model._steps.clear()
    # Until the warmer has filled the cache, look-ahead would run routers that the trace lacks.
    model.lookahead.mode = "off"
    unrecorded = patch("glmchat.models.decoder.capture", run_unrecorded)
    with (
        closing(model.open_context()) as context,
        probe._patch,
        unrecorded,
    ):
        computed = {"logits": feed(model, context, tokens, schedule)}
        computed |= cached_latents(model, context, oracle)
    computed |= {name: np.concatenate(pieces) for name, pieces in probe.computed.items()}
    errors = {}
    for name, expected in oracle.items():
        layer, _, kind = name.rpartition(".")
        if kind in CHOICES:
            scores = oracle[f"{layer}.{CHOICES[kind]}"]
            errors[name] = distance_from_cut(computed[name], expected, scores, kind == "selection")
        elif kind == "weights":
            errors[name] = weights_error(computed, oracle, layer)
        elif kind != "router_scores":
            errors[name] = error(computed[name], expected)
    return errors


def assert_substeps(errors, tolerance, **special):
    """`special` has the tolerances of some kinds of substep."""
    tolerances = dict.fromkeys(CHOICES, CUT) | special
    for name, measured in errors.items():
        assert_within(tolerances.get(name.rpartition(".")[2], tolerance), measured, name)


def assert_close_at_default_precision(errors):
    """Dense weights and activations have 8 bits, but norms and routers are still float32."""
    assert_substeps(errors, 0.03, selection=0.1, mlp_input=SUBSTEP, weights=SUBSTEP)
