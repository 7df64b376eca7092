"""Products with the weights read as they are stored: all of decode, and floats in prefill.

Lanes run along a matrix row, and each result is summed in one order whatever the tile around it.
A tile takes a row from each quarter of the matrix: four long streams reach memory's full rate,
where four neighbouring rows defeat the processor's prefetchers.
"""

from glmchat.kernels.cpu.compiler import Integer, Real, Words
from glmchat.kernels.cpu.tasks import Product, Task
from glmchat.kernels.cpu.values import F32, I32, Pointer, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu
from glmchat.kernels.cpu.weights import Block, Rounding, add_dot
from glmchat.kernels.formats import Encoding

TASK_OUTPUTS = 16
_STREAMS = 4
_READ_AHEAD = 2048  # bytes


def multiply(
    cpu: Cpu,
    jobs: Words,
    outputs: Integer,
    scale: Real,
    adds: Integer,
    *,
    encoding: Encoding,
    rounding: Rounding | None,
) -> None:
    product = Product(jobs, outputs, scale, adds, encoding, rounding)
    tallest = 3 if cpu.registers == 32 else 2  # rows of x in a tile
    quarter = (outputs + (_STREAMS - 1)) // _STREAMS
    for index in cpu.tasks():
        task = Task(cpu, product, index, TASK_OUTPUTS)
        first, rows = task.first // _STREAMS, task.job.x_rows
        stop = (first + TASK_OUTPUTS // _STREAMS).at_most(quarter)
        ahead = _ReadAhead(task, first, passes=(rows + (tallest - 1)) // tallest, quarter=quarter)
        for row in cpu.range(0, rows, tallest):
            for height in range(1, tallest + 1):
                with cpu.when((rows - row).at_most(tallest).equals(height)):
                    for output in cpu.range(first, stop):
                        tile = [output + stream * quarter for stream in range(_STREAMS)]
                        _multiply_tile(task, ahead, [row + i for i in range(height)], tile)


class _ReadAhead:
    """Asks for each stream's coming weights, evenly over a task's passes through its own."""

    def __init__(self, task: Task, first: Value, passes: Value, quarter: Value) -> None:
        self._cpu = cpu = task.cpu
        own_bytes = TASK_OUTPUTS // _STREAMS * task.row_bytes
        distance = (passes > 1).choose(cpu.integer(max(own_bytes, _READ_AHEAD)), _READ_AHEAD)
        self._starts = [task.weights(first + i * quarter).codes + distance for i in range(_STREAMS)]
        self._pace = cpu.integer(256) // passes  # in 256ths of a byte
        self._asked = Variable(cpu.integer(0))

    def keep_up(self, size: int) -> None:
        for start in self._starts:
            self._cpu.prefetch(start + (self._asked.value >> 8), size)
        self._asked.value += self._pace * size


def _multiply_tile(task: Task, ahead: _ReadAhead, rows: list[Value], outputs: list[Value]) -> None:
    cpu, encoding, rounding = task.cpu, task.encoding, task.rounding
    weight_rows, x_rows = list(map(task.weights, outputs)), list(map(task.x, rows))
    totals = [[Variable(cpu.full(0)) for _ in rows] for _ in outputs]
    for span in cpu.spans(encoding.columns, len(rounding.order) if rounding else cpu.lanes):
        ahead.keep_up(span.count * encoding.bits // 8)
        for weights, output_totals in zip(weight_rows, totals, strict=True):
            read = weights.block(span) if rounding else weights.floats(span)
            for x, total in zip(x_rows, output_totals, strict=True):
                if isinstance(read, Block):
                    _add_block(task, total, read, (x + 2 * span.start).view(I32))
                else:
                    total.value = cpu.fma(read, x.view(F32)[span], total.value)
    for row, row_totals in zip(rows, zip(*totals, strict=True), strict=True):
        out, sums = task.out(row), cpu.sums([total.value for total in row_totals])
        for lane, output in enumerate(outputs):
            with cpu.when(output < task.outputs):
                task.store(out, output, sums.lane(lane))


def _add_block(task: Task, total: Variable, weights: Block, x: Pointer) -> None:
    cpu = task.cpu
    *halves, scales, start = (x[whole(i * cpu.lanes, cpu.lanes)] for i in range(4))
    if task.rounding and not task.rounding.bias:  # there is nothing to cancel
        start = cpu.vector([0] * cpu.lanes, I32)
    dot = add_dot(cpu, task.encoding, start, weights.halves, halves)
    total.value = cpu.fma(dot.to(F32), weights.scales * scales.view(F32), total.value)
