"""The CUDA back end."""

from glmchat.kernels.base import Array, Matrix
from glmchat.kernels.cuda.attention import Attention
from glmchat.kernels.cuda.memory import ceil_div, pack_layout, pack_parts
from glmchat.kernels.cuda.products import Products
from glmchat.progress import Reporter, ignore

_THREADS = 256


class CudaBackend(Products, Attention):
    name = "cuda"

    def __init__(self, is_exact: bool, report: Reporter = ignore) -> None:
        super().__init__(is_exact)

    def embed(self, table: Matrix, tokens: Array, scale: float, out: Array) -> None:
        arguments = pack_parts(table), pack_layout(table.encoding), tokens, float(scale), out
        self._launch(f"embed<{table.encoding.format.name}>", (len(out),), (_THREADS,), *arguments)

    def combine(self, outputs: Array, weights: Array, scale: float, out: Array) -> None:
        rows, picks, width = outputs.shape
        arguments = outputs, weights, picks, width, float(scale), out
        self._launch("combine", (rows, ceil_div(width, _THREADS)), (_THREADS,), *arguments)
