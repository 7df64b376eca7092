"""The operations that multiply weights: which kernel suits them, and on what grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby

from glmchat.kernels.base import DECODE_ROWS, Array, Matrix, Norm, RouterRule
from glmchat.kernels.cuda.launcher import Address, pack
from glmchat.kernels.cuda.memory import DeviceBackend, ceil_div, pack_layout, pack_parts, round_up
from glmchat.kernels.formats import Encoding, MlpEncoding

_NARROW_ROWS = 64  # up to here, reading the weights again beats a half-empty grid
_NARROW_PICKS = 8  # likewise, in picks for each expert
_MAX_TOKEN_TILES = 96  # a grid loops beyond this many, so that absent experts cost few blocks
_TARGET_BYTES, _PICK_GROUP_BYTES = 64, 80  # the sizes of Dense::Target and PickGroup
_MAX_EXPERTS = 1024
TUNE = {
    "batches": 3,
    "warps": 1024,
    "dense_pack": 0,
    "expert_pack": 1,
    "wide_tokens": 128,
    "wide_warps": 8,
    "steps": 4,
}


class _Kernel(Enum):
    """The value is the pairs of weight rows in a block's tile."""

    FLOAT = 2
    NARROW = 8
    WIDE = 128


@dataclass(frozen=True)
class _Plan:
    kernel: _Kernel
    tokens: int  # in a tile

    @property
    def packed_type(self) -> str:
        return "float" if self.kernel is _Kernel.FLOAT else "Bf16"

    @property
    def packed_size(self) -> int:
        return 4 if self.kernel is _Kernel.FLOAT else 2

    def row_tiles(self, rows: int, is_gated: bool) -> int:
        return ceil_div(
            rows,
            (16 * TUNE["wide_warps"] if self.kernel is _Kernel.WIDE else self.kernel.value)
            * (1 if is_gated else 2),
        )


@dataclass(frozen=True)
class _Input:
    """Activations [rows, heads, head_stride] of a C type."""

    pointer: Array | Address
    type: str
    rows: int
    head_stride: int
    heads: int = 1


def _float_plan(rows: int) -> _Plan:
    return _Plan(_Kernel.FLOAT, 1 if rows == 1 else 4)


def _threads(kernel: _Kernel, encoding: Encoding, row_tiles: int) -> int:
    """Choose from the weights' shape alone, since it sets the order of each sum."""
    if kernel is _Kernel.WIDE:
        return 32 * TUNE["wide_warps"]
    if kernel is _Kernel.FLOAT:
        return 32 * min(8, ceil_div(encoding.columns, 512))
    batches = ceil_div(encoding.columns * encoding.bits, 512 * TUNE["steps"])  # of 256 bytes a row
    wanted = max(ceil_div(batches, TUNE["batches"]), ceil_div(TUNE["warps"], row_tiles))
    return 32 * ceil_div(batches, ceil_div(batches, min(wanted, 8)))


def _shared_bytes(plan: _Plan, encoding: Encoding) -> int:
    if plan.kernel is not _Kernel.WIDE:
        return 0
    planes = 4 if encoding.bits == 4 else 2
    return 3 * (planes * 64 * plan.tokens + 128)  # three of product_wide.cu's Stage


class Products(DeviceBackend):
    def normalize(self, x: Array, norm: Norm, out: Array) -> None:
        self._normalize(x, norm, out, "float")

    def linear(
        self, x: Array, products: Sequence[tuple[Matrix, Array]], norm: Norm | None = None
    ) -> None:
        prepared: dict[str, _Input] = {}
        floats, rounded = self._scratch(x.size * 4, x.size * 2)
        by_format = sorted(products, key=lambda product: product[0].encoding.format)
        for _, same in groupby(by_format, key=lambda product: product[0].encoding.format):
            targets = list(same)
            plan = self._plan(len(x), targets[0][0].encoding)
            if plan.packed_type not in prepared:
                room = floats if plan.kernel is _Kernel.FLOAT else rounded
                prepared[plan.packed_type] = self._prepare(plan, x, room, norm)
            self._dense(plan, prepared[plan.packed_type], targets)

    def linear_add(self, x: Array, matrix: Matrix, scale: float, out: Array) -> None:
        plan = self._plan(len(x), matrix.encoding)
        (room,) = self._scratch(x.size * 2)
        self._dense(plan, self._prepare(plan, x, room), [(matrix, out)], added_scale=scale)

    def head_linear(self, x: Array, matrix: Matrix, out: Array) -> None:
        rows, heads, dim = x.shape
        plan, columns = self._plan(rows, matrix.encoding), matrix.encoding.columns
        inputs = _Input(x, "float", rows, dim, heads)
        if plan.kernel is _Kernel.WIDE or dim % 4:
            (room,) = self._scratch(rows * heads * columns * plan.packed_size)
            self._pack_rows(plan, x, columns, room)
            inputs = _Input(room, plan.packed_type, rows, columns, heads)
        self._dense(plan, inputs, [(matrix, out)])

    def mlp_add(self, x: Array, gate: Matrix, up: Matrix, down: Matrix, out: Array) -> None:
        rows, inner = len(x), gate.encoding.rows
        plan = self._plan(rows, gate.encoding, up.encoding, down.encoding)
        is_fused = gate.encoding == up.encoding
        room, hidden, *apart = self._scratch(
            x.size * 2, rows * inner * plan.packed_size, *[] if is_fused else [rows * inner * 4] * 2
        )
        inputs = self._prepare(plan, x, room)
        if is_fused:
            self._dense(plan, inputs, [(gate, hidden), (up, hidden)], is_gated=True)
        else:
            for matrix, values in zip((gate, up), apart, strict=True):
                self._dense(plan, inputs, [(matrix, values)])
            kernel, count = f"apply_gate<{plan.packed_type}>", rows * inner
            self._launch(kernel, (ceil_div(count, 256),), (256,), *apart, count, hidden)
        self._dense(plan, _Input(hidden, plan.packed_type, rows, inner), [(down, out)], 1.0)

    def route(
        self,
        x: Array,
        router: Matrix,
        bias: Array | None,
        rule: RouterRule,
        picks: Array,
        weights: Array,
    ) -> None:
        (rows, count), experts = picks.shape, router.encoding.rows
        assert experts <= _MAX_EXPERTS
        (logits,) = self._scratch(rows * experts * 4)
        self._dense(_float_plan(rows), _Input(x, "float", rows, x.shape[1]), [(router, logits)])
        is_softmax, scale = rule.scoring == "softmax", float(rule.scale)
        packed = pack(is_softmax, rule.is_normalized, scale, rule.groups, rule.kept_groups)
        arguments = logits, bias, experts, packed, count, picks, weights
        self._launch("pick_experts", (rows,), (round_up(experts, 32),), *arguments)

    def experts(
        self, x: Array, picks: Array, addresses: Array, encoding: MlpEncoding, out: Array
    ) -> None:
        count, experts = picks.size, len(addresses)
        assert experts <= _MAX_EXPERTS
        plan = self._plan(len(x), encoding.gate, encoding.down, picks_an_expert=count / experts)
        capacity = min(count, experts + count // plan.tokens)
        room, hidden, order, groups = self._scratch(
            x.size * 2,
            count * encoding.gate.rows * plan.packed_size,
            count * 4,
            capacity * _PICK_GROUP_BYTES,
        )
        threads = min(round_up(max(experts, count), 32), _MAX_EXPERTS)
        arguments = picks, count, addresses, experts, plan.tokens, capacity, groups, order
        self._launch("group_picks", (1,), (threads,), *arguments)
        inputs = self._prepare(plan, x, room, force=TUNE["expert_pack"])
        for source, x_type, stored, picks_an_input, target in (
            (inputs.pointer, inputs.type, encoding.gate, picks.shape[1], hidden),
            (hidden, plan.packed_type, encoding.down, 1, out),
        ):
            is_gated = target is hidden
            job = pack(source, groups, order, target, pack_layout(stored), capacity, picks_an_input)
            grid = plan.row_tiles(stored.rows, is_gated), capacity
            self._multiply(plan, stored, "Routed", is_gated, x_type, grid, job)

    def _plan(self, rows: int, *encodings: Encoding, picks_an_expert: float | None = None) -> _Plan:
        has_floats = any(encoding.is_float for encoding in encodings)
        if self.is_exact or (has_floats and rows <= DECODE_ROWS):
            return _float_plan(rows)
        is_few = (
            rows <= _NARROW_ROWS if picks_an_expert is None else picks_an_expert <= _NARROW_PICKS
        )
        if has_floats or not (is_few or rows <= DECODE_ROWS):
            return _Plan(_Kernel.WIDE, TUNE["wide_tokens"])
        return _Plan(_Kernel.NARROW, 16 if rows > 8 and picks_an_expert is None else 8)

    def _prepare(
        self, plan: _Plan, x: Array, room: Address, norm: Norm | None = None, force: int = 0
    ) -> _Input:
        """Return x [R, W] as `plan` takes it, in `room` if it has to change."""
        rows, width = x.shape
        if norm:
            self._normalize(x, norm, room, plan.packed_type)
        elif plan.kernel is _Kernel.WIDE or (
            plan.kernel is _Kernel.NARROW and (force or TUNE["dense_pack"])
        ):
            self._pack_rows(plan, x, width, room)
        else:
            return _Input(x, "float", rows, width)
        return _Input(room, plan.packed_type, rows, width)

    def _normalize(self, x: Array, norm: Norm, out: Array | Address, out_type: str) -> None:
        rows, width = x.shape
        threads = min(round_up(ceil_div(width, 8), 32), 1024)
        arguments = x, norm.weight, float(norm.eps), width, out
        self._launch(f"normalize<{out_type}>", (rows,), (threads,), *arguments)

    def _pack_rows(self, plan: _Plan, x: Array, columns: int, out: Address) -> None:
        stride = x.shape[-1]
        count = x.size // stride * columns
        kernel, grid = f"pack_rows<{plan.packed_type}>", (ceil_div(count, 4 * 256),)
        self._launch(kernel, grid, (256,), x, stride, columns, count, out)

    def _dense(
        self,
        plan: _Plan,
        x: _Input,
        products: Sequence[tuple[Matrix, Array | Address]],
        added_scale: float | None = None,
        is_gated: bool = False,
    ) -> None:
        targets, row_tiles = [], 0
        for matrix, out in products:
            head_rows, layout = matrix.encoding.rows // x.heads, pack_layout(matrix.encoding)
            if not (is_gated and targets):
                row_tiles += x.heads * plan.row_tiles(head_rows, is_gated)
            targets.append(pack(pack_parts(matrix), layout, out, head_rows, row_tiles))
        token_tiles = ceil_div(x.rows, plan.tokens)
        job = pack(
            x.pointer,
            x.heads * x.head_stride,
            x.head_stride,
            x.rows,
            token_tiles,
            float(added_scale or 0),
            added_scale is not None,
            b"".join(targets).ljust(4 * _TARGET_BYTES, b"\0"),
        )
        encoding = products[0][0].encoding
        self._multiply(plan, encoding, "Dense", is_gated, x.type, (row_tiles, token_tiles), job)

    def _multiply(
        self,
        plan: _Plan,
        encoding: Encoding,
        job_type: str,
        is_gated: bool,
        x_type: str,
        tiles: tuple[int, int],
        job: bytes,
    ) -> None:
        row_tiles, token_tiles = tiles
        if plan.kernel is not _Kernel.NARROW:
            token_tiles = min(token_tiles, _MAX_TOKEN_TILES)
        parameters = f"{encoding.format.name}, {job_type}, {int(is_gated)}, {x_type}, {plan.tokens}"
        self._launch(
            f"product_{plan.kernel.name.lower()}<{parameters}>",
            (row_tiles, token_tiles),
            (_threads(plan.kernel, encoding, row_tiles),),
            job,
            shared_bytes=_shared_bytes(plan, encoding),
        )
