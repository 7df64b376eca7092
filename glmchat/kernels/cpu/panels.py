"""The integer products of a prefill.

A task first transposes its weights into a panel, where lanes run across outputs. Scales then cost
two multiplications for eight dot products, not for two, and no lanes have to be summed.
"""

from collections.abc import Iterable

from glmchat.kernels.cpu.compiler import Bytes, Integer, Real, Words
from glmchat.kernels.cpu.tasks import Product, Task
from glmchat.kernels.cpu.values import F32, I32, Index, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import CACHE_LINE, Cpu
from glmchat.kernels.cpu.weights import LANE_COLUMNS, Rounding, add_dot
from glmchat.kernels.formats import Encoding
from glmchat.units import ceil_div

_VECTORS = 2  # of outputs in a panel


def panel_outputs(rounding: Rounding) -> int:
    return _VECTORS * len(rounding.order) // LANE_COLUMNS


def panel_bytes(columns: int, rounding: Rounding) -> int:
    """Bound the memory that each thread needs."""
    return panel_outputs(rounding) * rounding.row_bytes(columns)


def multiply_packed(
    cpu: Cpu,
    jobs: Words,
    outputs: Integer,
    scale: Real,
    adds: Integer,
    panels: Bytes,
    *,
    encoding: Encoding,
    rounding: Rounding,
) -> None:
    product = Product(jobs, outputs, scale, adds, encoding, rounding)
    memory = panels + cpu.thread * panel_bytes(encoding.columns, rounding)
    tallest = 6 if cpu.registers == 32 else 3
    for index in cpu.tasks():
        task = Task(cpu, product, index, panel_outputs(rounding))
        rows = task.job.x_rows
        panel = _Panel(task, rounding, memory.view(I32), passes=(rows + (tallest - 1)) // tallest)
        panel.pack()
        for row in cpu.range(0, rows, tallest):
            count = (rows - row).at_most(tallest)
            step = tallest // 3
            for height in range(step, tallest + 1, step):
                with cpu.when((count > height - step) & (count < height + 1)):
                    panel.multiply(row, height)
            panel.store(row, count)


class _Panel:
    """For each group of columns: its quads of bytes and then its scale, each _VECTORS wide."""

    def __init__(self, task: Task, rounding: Rounding, memory: Pointer, passes: Value) -> None:
        self._task, self._cpu, self._memory = task, task.cpu, memory
        self._block, self._shared = len(rounding.order), rounding.shared_lanes
        self._block_groups = task.cpu.lanes // self._shared
        self._groups = ceil_div(task.encoding.columns, self._block) * self._block_groups
        self._size = panel_outputs(rounding)
        self._results = task.cpu.local(6 * self._size)
        # The next task's weights are asked for evenly over this one's work.
        self._next = task.weights(task.first).codes + self._size * task.row_bytes
        self._pace = task.cpu.integer(self._size * task.row_bytes // self._groups) // passes + 1
        self._asked = Variable(task.cpu.integer(0))

    def pack(self) -> None:
        cpu, task, lanes = self._cpu, self._task, self._cpu.lanes
        staged = cpu.local(3 * lanes * lanes, I32)
        for vector in cpu.range(0, _VECTORS):
            for span in cpu.spans(task.encoding.columns, self._block):
                for lane in cpu.range(0, lanes):
                    block = task.weights(task.first + vector * lanes + lane).block(span)
                    for part, values in enumerate([*block.halves, block.scales]):
                        staged[whole((lane + part * lanes) * lanes, lanes)] = values.view(I32)
                first_group = span.start // self._block * self._block_groups
                for part in range(3):
                    rows = [staged[whole((part * lanes + i) * lanes, lanes)] for i in range(lanes)]
                    for quad, values in enumerate(cpu.transposed(rows)):
                        group, member = divmod(quad, self._shared)
                        if part < 2 or not member:
                            place = self._place(first_group + group, part, member, vector)
                            place[whole(0, lanes)] = values

    def multiply(self, row: Value, height: int) -> None:
        """Rows past the end repeat the last."""
        cpu, task, lanes = self._cpu, self._task, self._cpu.lanes
        x_rows = [task.x((row + i).at_most(task.job.x_rows - 1)).view(I32) for i in range(height)]
        totals = [[Variable(cpu.full(0)) for _ in range(_VECTORS)] for _ in x_rows]
        for group in cpu.range(0, self._groups):
            asked = self._asked.value
            self._asked.value += self._pace
            for line in cpu.range(asked, self._asked.value, CACHE_LINE):
                cpu.prefetch(self._next + line, CACHE_LINE)
            block, within = group // self._block_groups, group % self._block_groups
            at = block * (4 * lanes) + within * self._shared
            self._add_group(group, [x + at for x in x_rows], totals)
        for index, total in enumerate(total for row_totals in totals for total in row_totals):
            self._results[whole(index * lanes, lanes)] = total.value

    def store(self, row: Value, count: Value) -> None:
        cpu, task, span = self._cpu, self._task, whole(0, self._size)
        left = task.outputs - task.first
        for i in cpu.range(0, count):
            out, results = task.out(row + i) + task.first, self._results + i * self._size
            with cpu.when(left > self._size - 1):
                task.store(out, span, results[span])
            with cpu.when(left < self._size):
                for output in cpu.range(0, left):
                    task.store(out, output, results[output])

    def _add_group(self, group: Value, x_rows: list[Pointer], totals: list[list[Variable]]) -> None:
        cpu, lanes, vectors = self._cpu, self._cpu.lanes, range(_VECTORS)

        def weights(part: int, member: Index = 0) -> list[Value]:
            return [self._place(group, part, member, v)[whole(0, lanes)] for v in vectors]

        def spread(x: Pointer, part: int, member: Index = 0) -> Value:
            return x[whole(part * lanes + member, 1)].pick([0] * lanes)

        dots = [[Variable(spread(x, 3)) for _ in vectors] for x in x_rows]
        # With few registers a real loop is faster: LLVM would overlap unrolled turns, and spill.
        members: Iterable[Index] = (range if cpu.registers == 32 else cpu.range)(0, self._shared)
        for member in members:
            pairs = list(zip(weights(0, member), weights(1, member), strict=True))
            for x, row_dots in zip(x_rows, dots, strict=True):
                x_pair = spread(x, 0, member), spread(x, 1, member)
                for pair, dot in zip(pairs, row_dots, strict=True):
                    dot.value = add_dot(cpu, self._task.encoding, dot.value, pair, x_pair)
        scales = weights(2)
        for x, row_dots, row_totals in zip(x_rows, dots, totals, strict=True):
            for scale, dot, total in zip(scales, row_dots, row_totals, strict=True):
                both = scale.view(F32) * spread(x, 2).view(F32)
                total.value = cpu.fma(dot.value.to(F32), both, total.value)

    def _place(self, group: Value, part: int, member: Index, vector: Index) -> Pointer:
        entry = group * (2 * self._shared + 1) + (part * self._shared + member)
        return self._memory + (entry * _VECTORS + vector) * self._cpu.lanes
