"""Which of the three product kernels suits a matrix and a number of rows, and in what shape."""

from dataclasses import dataclass
from enum import Enum

from glmchat.kernels.base import Backend
from glmchat.kernels.cuda.memory import ceil_div
from glmchat.kernels.formats import Encoding

TUNE = {"batches": 3, "fill": 3168, "expert_fill": 1024, "wide_tokens": 128, "wide_warps": 8}


class Kernel(Enum):
    """The value is the pairs of weight rows in a block's tile."""

    FLOAT = 2
    NARROW = 8
    WIDE = 128


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    tokens: int  # the most in a tile
    warps_wanted: int = 0  # on the whole GPU, for one tile of tokens

    @property
    def input_type(self) -> str:
        return "float" if self.kernel is Kernel.FLOAT else "Bf16"

    @property
    def input_size(self) -> int:
        return 4 if self.kernel is Kernel.FLOAT else 2

    def row_tiles(self, rows: int, is_gated: bool) -> int:
        pairs = 16 * TUNE["wide_warps"] if self.kernel is Kernel.WIDE else self.kernel.value
        return ceil_div(rows, pairs * (1 if is_gated else 2))

    def warps(self, encoding: Encoding, row_tiles: int) -> int:
        """In decode this sets the order of each sum, so it never follows the number of rows."""
        if self.kernel is Kernel.WIDE:
            return TUNE["wide_warps"]
        if self.kernel is Kernel.FLOAT:
            return min(ceil_div(encoding.columns, 512), 8 if self.warps_wanted else 2)
        turns = ceil_div(encoding.columns, _narrow_columns(encoding))
        wanted = min(
            max(ceil_div(turns, TUNE["batches"]), self.warps_wanted // row_tiles),
            12 if row_tiles <= 264 and encoding.bits == 8 else 8,
        )
        return ceil_div(turns, ceil_div(turns, wanted))

    def shared_bytes(self, encoding: Encoding, warps: int) -> int:
        if self.kernel is Kernel.FLOAT:
            return 0
        columns = warps * _narrow_columns(encoding)
        if self.kernel is Kernel.WIDE:
            columns = 3 * (128 if encoding.bits == 4 else 64)
        return 2 * columns * self.tokens


def float_plan(rows: int, is_prefill: bool) -> Plan:
    return Plan(Kernel.FLOAT, 1 if rows == 1 else 4, 0 if is_prefill else TUNE["fill"])


def choose_plan(backend: Backend, rows: int, *encodings: Encoding, is_routed: bool = False) -> Plan:
    is_prefill = backend.is_prefill(rows)
    if is_prefill and not backend.is_exact:
        return Plan(Kernel.WIDE, TUNE["wide_tokens"])
    if backend.is_exact or any(encoding.is_float for encoding in encodings):
        return float_plan(rows, is_prefill)
    if is_routed:  # few rows share an expert, and shared memory is taken from the L1 cache
        return Plan(Kernel.NARROW, min(rows, 4), TUNE["expert_fill"])
    most = 8 if any(encoding.bits == 4 for encoding in encodings) else 16
    return Plan(Kernel.NARROW, min(rows, most), TUNE["fill"])


def _narrow_columns(encoding: Encoding) -> int:
    """Return the columns that a warp of the narrow kernel has in flight."""
    return 256 * 8 // encoding.bits
