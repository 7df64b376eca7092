"""From logits to a token. The random number depends only on the seed and the position."""

import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from glmchat.engine.messages import Request
from glmchat.errors import GlmchatError
from glmchat.options import ReplyOptions

REPETITION_WINDOW = 256  # tokens
_GREEDY_BELOW = 1e-5
_BLOCK = 512


@dataclass(frozen=True)
class Sampler:
    seed: int
    temperature: float = 0.7
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def from_options(cls, options: ReplyOptions, defaults: Mapping[str, float]) -> "Sampler":
        names = ("seed", "temperature", "top_k", "top_p", "min_p")
        given = {name: value for name in names if (value := getattr(options, name)) is not None}
        return cls(**{"seed": secrets.randbits(63), **defaults, **given})

    def sample(self, logits: np.ndarray, position: int) -> int:
        """Applies the temperature, then top-k, top-p and min-p. Overwrites `logits`."""
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise GlmchatError(
                "No token can follow: the model's logits are not finite, or every token is ruled "
                "out. `glmchat doctor --deep` checks the weights and the kernels."
            )
        if self.temperature < _GREEDY_BELOW:
            return best
        logits -= logits[best]
        if self.temperature != 1:
            logits *= 1 / self.temperature
        weights = np.exp(logits, out=logits)  # the best token's is 1
        fraction = (xxhash.xxh3_64_intdigest(b"%d %d" % (self.seed, position)) >> 11) / 2**53
        if self.top_k > 0 or self.top_p < 1:
            kept = self._top_ids(weights)
        elif self.min_p:
            kept = np.flatnonzero(weights >= self.min_p)
        else:
            return _draw(weights, fraction)
        return int(kept[_draw(weights[kept], fraction)])

    def _top_ids(self, weights: np.ndarray) -> np.ndarray:
        """The tokens that top-k, top-p and min-p keep. Sorts only as much of the top as it must."""
        mass = 0.0 if self.top_k > 0 else float(weights.sum())
        for floor in (1e-3, 1e-6, 0):
            top = weights.take(ids := np.flatnonzero(weights > floor))  # faster than a mask
            if len(top) >= self.top_k and top.sum() >= self.top_p * mass:
                break
        return ids.compress(top >= max(self._cutoff(top, mass), self.min_p))

    def _cutoff(self, top: np.ndarray, mass: float) -> float:
        """The least weight that top-k and top-p keep. Without top-k, `mass` is all tokens'."""
        top = np.sort(top)[::-1]
        if self.top_k > 0:
            top = top[: self.top_k]
            mass = float(top.sum())
        if self.top_p >= 1:
            return float(top[-1])
        last = np.searchsorted(top.cumsum(dtype=np.float64), self.top_p * mass)
        return float(top[min(int(last), len(top) - 1)])


def _draw(weights: np.ndarray, fraction: float) -> int:
    """Sample by inverse CDF: first a block, then a token in it, since a full cumsum is slow."""
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    block, fraction = _invert(sums, fraction)
    start = block * _BLOCK
    return start + _invert(weights[start : start + _BLOCK], fraction)[0]


def _invert(weights: np.ndarray, fraction: float) -> tuple[int, float]:
    """The item under that fraction of the total weight, and how far into the item it lies."""
    edges = weights.cumsum(dtype=np.float64)
    point = min(fraction, 1 - 1e-12) * edges[-1]
    index = int(edges.searchsorted(point, "right"))
    return index, max(0.0, 1 - float(edges[index] - point) / float(weights[index]))


class Penalties:
    """What a request adds to the logits, given the tokens so far."""

    def __init__(self, request: Request, control_ids: frozenset[int], size: int) -> None:
        if outside := [token for token in request.logit_bias if not 0 <= token < size]:
            raise GlmchatError(f"logit_bias names token {outside[0]}, but ids end at {size - 1}.")
        self._request, self._control_ids = request, control_ids
        self._biased = np.fromiter(request.logit_bias.keys(), np.int64)
        self._biases = np.fromiter(request.logit_bias.values(), np.float32)

    def apply(self, logits: np.ndarray, tokens: Sequence[int], reply_start: int) -> None:
        request = self._request
        if (penalty := request.options.rep_penalty) != 1:
            # Earlier turns end in stop tokens, and penalising those would make replies run on.
            ids = [
                t for t in set(tokens[-REPETITION_WINDOW:]) - self._control_ids if t < len(logits)
            ]
            recent = logits[ids]
            logits[ids] = np.where(recent > 0, recent / penalty, recent * penalty)
        if request.presence_penalty or request.frequency_penalty:
            counts = Counter(tokens[reply_start:])
            times = np.fromiter(counts.values(), np.float32)
            logits[list(counts)] -= request.presence_penalty + request.frequency_penalty * times
        if request.logit_bias:
            logits[self._biased] += self._biases


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def top_tokens(scores: np.ndarray, count: int) -> list[int]:
    if count <= 0:
        return []
    top = np.argpartition(scores, -min(count, len(scores)))[-count:]
    return top[np.argsort(-scores[top], kind="stable")].tolist()
