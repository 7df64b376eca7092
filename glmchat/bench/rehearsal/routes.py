"""Routes with GLM-5.2's statistics, for when no recorded trace is at hand."""

import numpy as np

from glmchat.experts.routes import Trace

_REQUESTS, _STEPS, _ROWS = 6, 90, 4
# An expert's appeal is a sum of normal terms: one that is fixed, three that fade at different
# rates, and noise. The sizes were fitted to the LRU hit rates of real routes.
_FIXED = 0.35
_FADING = ((0.45, 0.995), (0.33, 0.92), (0.8, 0.55))  # size, correlation from token to token
_NOISE = 0.5


def generate_trace(layers: int, experts: int, picks: int) -> Trace:
    """Each step has a kept token, the next one, and two drafts that are then rejected."""
    rng = np.random.default_rng(0)
    sizes, kept = np.array(_FADING).T[:, :, None, None]

    def normal(*count: int) -> np.ndarray:
        return rng.standard_normal((*count, layers, experts), np.float32)

    fixed, state = _FIXED * normal(), normal(len(_FADING))
    routes = np.empty((_REQUESTS * _STEPS, _ROWS, layers, picks), np.uint16)
    for step in routes:
        terms = state
        for row in range(_ROWS):
            terms = kept * terms + np.sqrt(1 - kept**2) * normal(len(_FADING))
            appeal = fixed + (sizes * terms).sum(axis=0) + _NOISE * normal()
            step[row] = np.argpartition(-appeal, picks - 1)[:, :picks]
            if row == 1:
                state = terms
    return Trace(routes, np.arange(_REQUESTS + 1) * _STEPS)
