"""Products of few rows, with the weights read as they are stored.

Lanes run along a matrix row, and each result is summed in one order whatever the tile around it.
"""

from glmchat.kernels.cpu.compiler import Integer, Real, Words
from glmchat.kernels.cpu.jobs import JOB_WORDS, Job
from glmchat.kernels.cpu.values import F32, I8, I32, Pointer, Span, Value, Variable, whole
from glmchat.kernels.cpu.vocabulary import Cpu
from glmchat.kernels.cpu.weights import Block, Rounding, WeightRow, add_dot, gain
from glmchat.kernels.formats import Encoding

TASK_OUTPUTS = 16
_READ_AHEAD = 4096  # bytes, at least


class Task:
    """`size` consecutive outputs of one job, for all its rows of x."""

    def __init__(
        self,
        cpu: Cpu,
        encoding: Encoding,
        rounding: Rounding | None,
        arguments: tuple[Pointer, Value, Value, Value],
        index: Value,
        size: int,
    ) -> None:
        jobs, self._outputs, scale, self._adds = arguments
        self.cpu, self.encoding, self.rounding = cpu, encoding, rounding
        per_job = (self._outputs + (size - 1)) // size
        record = jobs + index // per_job * JOB_WORDS
        self.job = Job(*(record[word] for word in range(JOB_WORDS)))
        self.first = index % per_job * size
        self.stop = (self.first + size).at_most(self._outputs)
        self.row_bytes = encoding.columns * encoding.bits // 8
        self._gain = gain(encoding, self.job.overall, scale, rounding is not None)

    def weights(self, output: Value) -> WeightRow:
        """Outputs past the end repeat the last, and are never stored."""
        row = self.job.first_row + output.at_most(self._outputs - 1)
        return WeightRow(self.cpu, self.encoding, self.job.codes, self.job.scales, row)

    def x(self, row: Value) -> Pointer:
        return Pointer.at(self.job.x + row * self.job.x_stride, I8)

    def store(self, row: Value, output: Value, sums: Value) -> None:
        cpu, job, slot = self.cpu, self.job, Variable(row)
        with cpu.when(job.slots > 0):
            slot.value = Pointer.at(job.slots, I32)[row]
        out = Pointer.at(job.out + slot.value * job.out_stride, F32) + output
        left, results = self._outputs - output, sums * self._gain
        with cpu.when(left > sums.lanes - 1):
            self._put(out, whole(0, sums.lanes), results)
        with cpu.when(left < sums.lanes):
            for lane in cpu.range(0, left):
                self._put(out, lane, results.lane(lane))

    def _put(self, out: Pointer, place: Span | Value, results: Value) -> None:
        total = Variable(results)
        with self.cpu.when(self._adds > 0):
            total.value += out[place]
        out[place] = total.value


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
    """For each job, out = scale * x @ matrix.T, or with `adds`, out += that."""
    tallest = 3 if cpu.registers == 32 else 2
    for index in cpu.tasks():
        task = Task(cpu, encoding, rounding, (jobs, outputs, scale, adds), index, TASK_OUTPUTS)
        stream = _ReadAhead(task, passes=(task.job.x_rows + (tallest - 1)) // tallest)
        for row in cpu.range(0, task.job.x_rows, tallest):
            for height in range(1, tallest + 1):
                width = 4 if cpu.registers == 32 or height == 1 or not rounding else 2
                with cpu.when((task.job.x_rows - row).at_most(tallest).equals(height)):
                    for output in cpu.range(task.first, task.stop, width):
                        _multiply_tile(task, stream, row, height, output, width)


class _ReadAhead:
    """Asks for the coming weights in address order, evenly over a task's passes."""

    def __init__(self, task: Task, passes: Value) -> None:
        self._cpu, self._start = task.cpu, task.weights(task.first).codes
        near, far = (max(_READ_AHEAD, rows * task.row_bytes) for rows in (4, TASK_OUTPUTS))
        self._start += (passes > 1).choose(task.cpu.integer(far), near)
        self._pace = task.cpu.integer(256) // passes  # in 256ths of a byte
        self._asked = Variable(task.cpu.integer(0))

    def keep_up(self, size: int) -> None:
        self._cpu.prefetch(self._start + (self._asked.value >> 8), size)
        self._asked.value += self._pace * size


def _multiply_tile(
    task: Task, stream: _ReadAhead, row: Value, height: int, output: Value, width: int
) -> None:
    cpu, encoding, rounding = task.cpu, task.encoding, task.rounding
    weight_rows = [task.weights(output + i) for i in range(width)]
    x_rows = [task.x(row + i) for i in range(height)]
    totals = [[Variable(cpu.full(0)) for _ in x_rows] for _ in weight_rows]
    for span in cpu.spans(encoding.columns, len(rounding.order) if rounding else cpu.lanes):
        stream.keep_up(width * span.count * encoding.bits // 8)
        for weights, row_totals in zip(weight_rows, totals, strict=True):
            read = weights.block(span) if rounding else weights.floats(span)
            for x, total in zip(x_rows, row_totals, strict=True):
                if isinstance(read, Block):
                    _add_block(task, total, read, (x + 2 * span.start).view(I32))
                else:
                    total.value = cpu.fma(read, x.view(F32)[span], total.value)
    for i in range(height):
        task.store(row + i, output, cpu.sums([row_totals[i].value for row_totals in totals]))


def _add_block(task: Task, total: Variable, weights: Block, x: Pointer) -> None:
    cpu = task.cpu
    *halves, scales, start = (x[whole(i * cpu.lanes, cpu.lanes)] for i in range(4))
    dot = Variable(start)
    for half, x_half in zip(weights.halves, halves, strict=True):
        add_dot(cpu, task.encoding, dot, half, x_half)
    total.value = cpu.fma(dot.value.to(F32), weights.scales * scales.view(F32), total.value)
