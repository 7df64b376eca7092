"""The record that tells a product's kernel what to multiply."""

from typing import Any, NamedTuple


class Job(NamedTuple):
    """Some rows of one matrix times some rows of activations. Each field is a 64-bit word."""

    codes: Any
    scales: Any
    overall: Any
    first_row: Any  # of the matrix
    x: Any
    x_stride: Any  # bytes
    x_rows: Any
    out: Any
    out_stride: Any  # bytes
    slots: Any  # int32 [x_rows]: the row of `out` for each row of x; 0 if they are the same


JOB_WORDS = len(Job._fields)
