"""Integer products of many rows.

A task first transposes its weights into a panel, where lanes run across outputs. Scales then cost
one multiplication for eight dot products, not for two, and no lanes have to be summed.
"""

from glmchat.kernels.cpu.compiler import Bytes, Integer, Real, Words
from glmchat.kernels.cpu.products import Task
from glmchat.kernels.cpu.values import F32, I32, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import CACHE_LINE, Cpu
from glmchat.kernels.cpu.weights import LANE_COLUMNS, Rounding, add_dot
from glmchat.kernels.formats import Encoding

PANEL_VECTORS = 2  # of outputs


def panel_bytes(columns: int, rounding: Rounding) -> int:
    """Bound the memory that each thread needs."""
    return PANEL_VECTORS * len(rounding.order) // LANE_COLUMNS * rounding.row_bytes(columns)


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
    """As `multiply`, for activations whose lanes share their scales in groups."""
    memory = panels + cpu.thread * panel_bytes(encoding.columns, rounding)
    size, height = PANEL_VECTORS * cpu.lanes, 6 if cpu.registers == 32 else 2
    for index in cpu.tasks():
        task = Task(cpu, encoding, rounding, (jobs, outputs, scale, adds), index, size)
        panel = _Panel(task, rounding, memory.view(I32))
        panel.pack()
        for row in cpu.range(0, task.job.x_rows, height):
            panel.multiply(row, height)


class _Panel:
    """For each group of columns: its quads of bytes and then its scale, PANEL_VECTORS wide."""

    def __init__(self, task: Task, rounding: Rounding, memory: Pointer) -> None:
        self._task, self._cpu, self._memory = task, task.cpu, memory
        self._block, self._shared = len(rounding.order), rounding.shared_lanes
        self._block_groups = task.cpu.lanes // self._shared
        self._next_task = task.weights(task.stop).codes
        self._asked = Variable(task.cpu.integer(0))

    def pack(self) -> None:
        cpu, task, lanes = self._cpu, self._task, self._cpu.lanes
        for span in cpu.spans(task.encoding.columns, self._block):
            first_group = span.start // self._block * self._block_groups
            for vector in cpu.range(0, PANEL_VECTORS):
                staged = cpu.local(3 * lanes * lanes, I32)
                for lane in cpu.range(0, lanes):
                    block = task.weights(task.first + vector * lanes + lane).block(span)
                    for part, values in enumerate([*block.halves, block.scales]):
                        staged[whole((lane + part * lanes) * lanes, lanes)] = values.view(I32)
                for part in range(3):
                    rows = [staged[whole((part * lanes + i) * lanes, lanes)] for i in range(lanes)]
                    for lane, values in enumerate(cpu.transposed(rows)):
                        group, member = divmod(lane, self._shared)
                        if part < 2 or not member:
                            place = self._place(first_group + group, part, member, vector)
                            place[whole(0, lanes)] = values

    def multiply(self, row: Value, height: int) -> None:
        cpu, task, lanes = self._cpu, self._task, self._cpu.lanes
        x_rows = [task.x((row + i).at_most(task.job.x_rows - 1)).view(I32) for i in range(height)]
        totals = [[Variable(cpu.full(0)) for _ in range(PANEL_VECTORS)] for _ in x_rows]
        blocks = -(-task.encoding.columns // self._block)
        for group in cpu.range(0, blocks * self._block_groups):
            self._read_ahead()
            at = (
                group // self._block_groups * (4 * lanes)
                + group % self._block_groups * self._shared
            )
            self._add_group(group, [x + at for x in x_rows], totals)
        results = cpu.local(height * PANEL_VECTORS * lanes)
        for index, total in enumerate(total for row_totals in totals for total in row_totals):
            results[whole(index * lanes, lanes)] = total.value
        size = PANEL_VECTORS * lanes
        for i in cpu.range(0, (task.job.x_rows - row).at_most(height)):
            task.store(row + i, task.first, results[whole(i * size, size)])

    def _add_group(self, group: Value, x_rows: list[Pointer], totals: list[list[Variable]]) -> None:
        cpu, lanes, vectors = self._cpu, self._cpu.lanes, range(PANEL_VECTORS)

        def weights(part: int, member: int = 0) -> list[Value]:
            return [self._place(group, part, member, v)[whole(0, lanes)] for v in vectors]

        def spread(x: Pointer, part: int, member: int = 0) -> Value:
            return x[whole(part * lanes + member, 1)].pick([0] * lanes)

        dots = [[Variable(spread(x, 3)) for _ in vectors] for x in x_rows]
        for part in range(2):
            for member in range(self._shared):
                quads = weights(part, member)
                for x, row_dots in zip(x_rows, dots, strict=True):
                    x_quad = spread(x, part, member)
                    for quad, dot in zip(quads, row_dots, strict=True):
                        add_dot(cpu, self._task.encoding, dot, quad, x_quad)
        scales = weights(2)
        for x, row_dots, row_totals in zip(x_rows, dots, totals, strict=True):
            for scale, dot, total in zip(scales, row_dots, row_totals, strict=True):
                both = scale.view(F32) * spread(x, 2).view(F32)
                total.value = cpu.fma(dot.value.to(F32), both, total.value)

    def _place(self, group: Value, part: int, member: int, vector: Value | int) -> Pointer:
        entry = group * (2 * self._shared + 1) + (part * self._shared + member)
        return self._memory + (entry * PANEL_VECTORS + vector) * self._cpu.lanes

    def _read_ahead(self) -> None:
        """Ask for the next task's weights, a little at a time."""
        size = PANEL_VECTORS * self._cpu.lanes * self._task.row_bytes
        self._cpu.prefetch(self._next_task + self._asked.value, 2 * CACHE_LINE)
        self._asked.value = (self._asked.value + 2 * CACHE_LINE).at_most(size)
