"""`glmchat bench kernels`: the GPU's operations at GLM-5.2's shapes, against their floors."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from glmchat.bench.kernel_layer import (
    DISTINCT_EXPERTS,
    EXPERTS,
    PICKS,
    WIDTH,
    ExpertPool,
    Layer,
    Operation,
    Step,
    routed_experts,
)
from glmchat.kernels.base import TILE_ROWS, Backend

_LAYERS = 12  # taken in turn, so that weights come from memory and not from the L2 cache
_INDEXER_PERIOD = 4
_PROMPT_TOKENS = 8192
_SECONDS = 0.01  # for each of a timing's samples


@dataclass(frozen=True)
class Ceilings:
    bytes_per_s: float  # a copy's, counting both what it reads and what it writes
    flops_per_s: float  # cuBLAS's, in float16


@dataclass(frozen=True)
class Timing:
    name: str
    microseconds: float
    floor_microseconds: float


class KernelBench:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.ceilings = Ceilings(self._copy_rate(), self._product_rate())
        self._layers = [Layer(backend) for _ in range(_LAYERS)]
        self._pool = ExpertPool(backend)

    def decode(self, rows: int, context: int) -> list[Timing]:
        """Time each operation and then whole layers, as graphs."""
        step, layers = Step(self._backend, rows, context), []
        for index, layer in enumerate(self._layers):
            picks = np.arange(rows * PICKS).reshape(rows, PICKS) + index * PICKS
            experts = routed_experts(
                self._backend, self._pool, step.normed, picks % EXPERTS, EXPERTS, step.outputs
            )
            layers.append(layer.operations(step, experts))
        cases = {name: [layer[name] for layer in layers] for name in layers[0]}
        cases["whole layer"] = [
            operation
            for index, layer in enumerate(layers)
            for name, operation in layer.items()
            if "index" not in name or index % _INDEXER_PERIOD == 0
        ]
        return [
            self._timing(name, operations, self._backend.record(_all_of(operations)), 1 / _LAYERS)
            for name, operations in cases.items()
        ]

    def prefill(self) -> list[Timing]:
        """Time a layer's share of a long prompt: the last tile, and one call of its experts."""
        backend, rng = self._backend, np.random.default_rng(0)
        x = backend.constant(rng.standard_normal((_PROMPT_TOKENS, WIDTH), np.float32))
        picks = rng.random((_PROMPT_TOKENS, EXPERTS)).argpartition(PICKS)[:, :PICKS]
        out = backend.zeros((_PROMPT_TOKENS, PICKS, WIDTH))
        experts = routed_experts(backend, self._pool, x, picks, DISTINCT_EXPERTS, out)
        operations = self._layers[0].operations(Step(backend, TILE_ROWS, _PROMPT_TOKENS), experts)
        calls = _PROMPT_TOKENS // TILE_ROWS
        assert calls == EXPERTS // DISTINCT_EXPERTS
        whole = list(operations.values())
        return [
            *(self._timing(name, [one], one.run, calls) for name, one in operations.items()),
            self._timing("whole layer", whole, _all_of(whole), calls),
        ]

    def _timing(
        self, name: str, operations: Sequence[Operation], run: Callable[[], None], factor: float
    ) -> Timing:
        floor = sum(
            max(one.bytes / self.ceilings.bytes_per_s, one.flops / self.ceilings.flops_per_s)
            for one in operations
        )
        seconds = _seconds(run, self._backend.synchronize)
        return Timing(name, 1e6 * factor * seconds, 1e6 * factor * floor)

    def _copy_rate(self) -> float:
        values = np.tile(np.random.default_rng(0).random(1 << 20, np.float32), 128)
        source, target = self._backend.constant(values), self._backend.zeros(values.shape)
        seconds = _seconds(lambda: self._backend.copy(source, target), self._backend.synchronize)
        return 2 * values.nbytes / seconds

    def _product_rate(self) -> float:
        from cupy.cuda import runtime

        size = 4096
        values = np.random.default_rng(0).standard_normal((size, size), np.float32)
        square = self._backend.constant(values.astype(np.float16))
        self._backend.synchronize()
        return 2 * size**3 / _seconds(lambda: square @ square, runtime.deviceSynchronize)


def _all_of(operations: Sequence[Operation]) -> Callable[[], None]:
    def run() -> None:
        for operation in operations:
            operation.run()

    return run


def _seconds(run: Callable[[], object], wait: Callable[[], None]) -> float:
    """Return the median time of a call, with enough of them queued to hide their launching."""

    def sample(repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        wait()
        return (time.perf_counter() - start) / repeats

    sample(1)  # compiles
    repeats = 1 + int(_SECONDS / sample(1))
    return statistics.median(sample(repeats) for _ in range(3))
