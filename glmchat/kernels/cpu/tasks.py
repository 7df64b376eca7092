"""What both kinds of product do with a Job: find its rows, and store their results."""

from typing import NamedTuple

from glmchat.kernels.cpu.jobs import JOB_WORDS, Job
from glmchat.kernels.cpu.values import F32, I8, I32, Pointer, Span, Value, Variable
from glmchat.kernels.cpu.vocabulary import Cpu
from glmchat.kernels.cpu.weights import Rounding, WeightRow, gain
from glmchat.kernels.formats import Encoding


class Product(NamedTuple):
    """For each job, out = scale * x @ matrix.T; with `adds`, out += that."""

    jobs: Pointer
    outputs: Value  # of each job
    scale: Value
    adds: Value
    encoding: Encoding
    rounding: Rounding | None


class Task:
    """`size` outputs of one job, for all its rows of x."""

    def __init__(self, cpu: Cpu, product: Product, index: Value, size: int) -> None:
        self.cpu, self._adds, self.outputs = cpu, product.adds, product.outputs
        self.encoding, self.rounding = product.encoding, product.rounding
        per_job = (self.outputs + (size - 1)) // size
        record = product.jobs + index // per_job * JOB_WORDS
        self.job = Job(*(record[word] for word in range(JOB_WORDS)))
        self.first = index % per_job * size
        self.row_bytes = self.encoding.columns * self.encoding.bits // 8
        self._gain = gain(self.encoding, self.job.overall, product.scale, bool(self.rounding))

    def weights(self, output: Value) -> WeightRow:
        """Outputs past the end repeat the last, and must not be stored."""
        row = self.job.first_row + output.at_most(self.outputs - 1)
        return WeightRow(self.cpu, self.encoding, self.job.codes, self.job.scales, row)

    def x(self, row: Value) -> Pointer:
        return Pointer.at(self.job.x + row * self.job.x_stride, I8)

    def out(self, row: Value) -> Pointer:
        slot = Variable(row)
        with self.cpu.when(self.job.slots > 0):
            slot.value = Pointer.at(self.job.slots, I32)[row]
        return Pointer.at(self.job.out + slot.value * self.job.out_stride, F32)

    def store(self, out: Pointer, place: Span | Value, sums: Value) -> None:
        total = Variable(sums * self._gain)
        with self.cpu.when(self._adds > 0):
            total.value += out[place]
        out[place] = total.value
