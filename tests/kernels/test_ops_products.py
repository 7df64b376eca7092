"""Dense products, on the chosen device against the reference."""

import numpy as np
import pytest

from glmchat.kernels.formats import Format, HostMatrix
from tests.kernels.ops import (
    STORAGE,
    Inputs,
    assert_rows_independent,
    check,
    encoding_of,
)

EIGHT_BITS = 0.015  # what rounding the activations of one product may cost


@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize(("outputs", "columns"), [(7, 32), (37, 96), (200, 192), (130, 1408)])
def test_linear_in_every_format(backend, storage, outputs, columns):
    def case(on, inputs):
        matrix, outs = inputs.matrix(storage, outputs, columns), []
        for rows in (1, 3, 16, 17, 70):
            outs.append(inputs.poison(rows + 1, outputs))
            on.linear(inputs.normal(rows, columns), [(matrix, outs[-1][:rows])])
        return outs

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize("storage", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("columns", [16, 48])
@pytest.mark.parametrize("rows", [2, 33])
def test_float_columns_come_in_sixteens(backend, storage, columns, rows):
    def case(on, inputs):
        out = inputs.poison(rows, 21)
        on.linear(inputs.normal(rows, columns), [(inputs.matrix(storage, 21, columns), out)])
        return out

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize(
    ("storage", "outputs", "columns"),
    [("fp8", 576, 6144), ("int8", 96, 16384), ("int4", 72, 12288), ("bf16", 32, 6144)],
)
def test_linear_at_glm_widths(backend, storage, outputs, columns):
    def case(on, inputs):
        matrix, outs = inputs.matrix(storage, outputs, columns), []
        for rows in (1, 19):
            outs.append(inputs.poison(rows, outputs))
            on.linear(inputs.normal(rows, columns), [(matrix, outs[-1])])
        return outs

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize("rows", [1, 5, 40, 1024])
def test_linear_normalizes_once_for_products_of_mixed_formats(backend, rows):
    def case(on, inputs):
        shapes = [("int8", 37), ("bf16", 200), ("int4", 16), ("fp8", 200)]
        products = [(inputs.matrix(s, n, 192), inputs.poison(rows, n)) for s, n in shapes]
        x = inputs.floats(30 * inputs.rng.standard_normal((rows, 192)))
        on.linear(x, products, inputs.norm(192))
        return [x, *(out for _, out in products)]

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize("storage", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("rows", [2, 35])
def test_linear_add(backend, storage, rows):
    def case(on, inputs):
        out = inputs.normal(rows, 37)
        on.linear_add(inputs.normal(rows, 96), inputs.matrix(storage, 37, 96), 0.7, out)
        return out

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize("storage", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize(("rows", "size"), [(3, 0), (3, 1e-12), (3, 1e9), (20, 0), (20, 1e4)])
def test_zero_tiny_and_huge_activations(backend, storage, rows, size):
    def case(on, inputs):
        out = inputs.poison(rows, 37)
        x = inputs.floats(size * inputs.rng.standard_normal((rows, 192)))
        on.linear(x, [(inputs.matrix(storage, 37, 192), out)])
        return out

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize(
    ("storage", "byte"),
    [("int8", 0x80), ("int8", 0x7F), ("int4", 0), ("int4", 0xFF), ("mxfp4", 0x77), ("mxfp4", 0xFF)],
)
@pytest.mark.parametrize("rows", [4, 20])
def test_extreme_codes_do_not_saturate(backend, storage, byte, rows):
    encoding = encoding_of(storage, 16, 256)
    one = np.full(encoding.scale_shape, 1, np.float32).astype(encoding.scale_dtype)
    codes = np.full(encoding.part_bytes[0], byte, np.uint8)
    weights = HostMatrix(encoding, (codes, one.ravel().view(np.uint8), codes[:0]))
    x = np.full((rows, 256), 127, np.float32)
    x[1::2] *= -1
    inputs = Inputs(backend)
    out = inputs.poison(rows, 16)
    backend.linear(inputs.floats(x), [(backend.matrix(weights), out)])
    np.testing.assert_allclose(backend.download(out), x @ weights.decode().T, rtol=1e-6)


@pytest.mark.parametrize(
    ("storage", "heads", "dim", "columns", "outputs"),
    [
        ("f32", 4, 32, 16, 32),
        ("bf16", 20, 48, 32, 24),
        ("int8", 4, 48, 32, 16),
        ("fp8", 3, 96, 96, 48),
        ("int8", 64, 256, 192, 512),
        ("int4", 5, 512, 512, 256),
    ],
)
def test_head_linear(backend, storage, heads, dim, columns, outputs):
    def case(on, inputs):
        matrix, outs = inputs.matrix(storage, heads * outputs, columns), []
        for rows in (1, 3, 18):
            outs.append(inputs.poison(rows, heads, outputs))
            on.head_linear(inputs.normal(rows, heads, dim), matrix, outs[-1])
        return outs

    check(backend, case, EIGHT_BITS)


@pytest.mark.parametrize(
    "storages", [(name,) * 3 for name in STORAGE] + [("int8", "bf16", "int4")], ids="-".join
)
def test_mlp_add(backend, storages):
    def case(on, inputs):
        gate, up = (inputs.matrix(storage, 96, 192) for storage in storages[:2])
        down, outs = inputs.matrix(storages[2], 192, 96), []
        for rows in (1, 6, 45):
            outs.append(inputs.normal(rows, 192))
            on.mlp_add(inputs.normal(rows, 192), gate, up, down, outs[-1])
        return outs

    check(backend, case, 2 * EIGHT_BITS)


@pytest.mark.parametrize("storage", STORAGE)
def test_a_row_of_a_product_does_not_depend_on_its_neighbours(backend, storage):
    inputs = Inputs(backend)
    x, norm = inputs.normal(16, 1408), inputs.norm(1408)
    wide, square = inputs.matrix(storage, 192, 1408), inputs.matrix(storage, 192, 96)
    gate, down = inputs.matrix(storage, 96, 192), inputs.matrix(storage, 37, 96)

    def run(rows):
        count = rows.stop - rows.start
        hidden, heads = inputs.poison(count, 192), inputs.poison(count, 2, 96)
        out = backend.zeros((count, 37))
        backend.linear(x[rows], [(wide, hidden)], norm)
        backend.head_linear(hidden.reshape(count, 2, 96), square, heads)
        backend.mlp_add(heads.reshape(count, 192), gate, gate, down, out)
        return out

    assert_rows_independent(backend, run)


@pytest.mark.parametrize("storage", STORAGE)
def test_embed(backend, storage):
    def case(on, inputs):
        table, outs = inputs.matrix(storage, 200, 192), []
        for tokens in ([199], [0, 130, 130, 17] * 6):
            outs.append(inputs.poison(len(tokens), 192))
            on.embed(table, inputs.integers(tokens), 12.0, outs[-1])
        return outs

    check(backend, case)


def test_a_matrix_keeps_its_encoding(backend):
    matrix = Inputs(backend).matrix("int4", 37, 96)
    assert (matrix.encoding.format, matrix.encoding.rows) == (Format.INT4, 37)


@pytest.mark.parametrize(("rows", "width"), [(1, 16), (3, 48), (40, 6144)])
def test_normalize_copy_and_combine(backend, rows, width):
    def case(on, inputs):
        x, norm, total = inputs.normal(rows, width), inputs.norm(width), inputs.normal(rows, width)
        normed, copied = inputs.poison(rows, width), inputs.poison(rows + 1, width)
        on.normalize(x, norm, normed)
        on.copy(x, copied[:rows])
        on.normalize(x, norm, x)
        on.combine(inputs.normal(rows, 3, width), inputs.normal(rows, 3), 0.22, total)
        ids, copied_ids = inputs.integers([5, -1, 7]), inputs.integers([0] * 4)
        on.copy(ids, copied_ids[:3])
        return [normed, copied, x, total, copied_ids]

    check(backend, case)


def test_a_recording_runs_later_on_fresh_contents(backend):
    inputs = Inputs(backend)
    x, hidden, out = inputs.normal(2, 96), inputs.poison(2, 192), backend.zeros((2, 37))
    first, second = inputs.matrix("int8", 192, 96), inputs.matrix("bf16", 37, 192)
    norm, large = inputs.norm(96), inputs.matrix("int8", 130, 1408)

    def operations():
        backend.linear(x, [(first, hidden)], norm)
        backend.linear_add(hidden, second, 1.0, out)

    replay = backend.record(operations)
    assert not backend.download(out).any()
    for _ in range(2):
        backend.linear(inputs.normal(900, 1408), [(large, inputs.poison(900, 130))])  # new scratch
        backend.upload(inputs.rng.standard_normal((2, 96), np.float32), x)
        outs = []
        for run in (replay, operations):
            backend.upload(np.zeros((2, 37), np.float32), out)
            run()
            outs.append(backend.download(out))
        assert outs[0].any()
        np.testing.assert_array_equal(*outs)
