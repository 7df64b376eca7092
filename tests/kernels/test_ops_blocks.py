"""Every operation that takes weights, in each of GGUF's block formats, on the chosen device.

The tests share one width for each format, so that few kernels are compiled.
"""

import numpy as np
import pytest

from glmchat.kernels.base import Phase
from glmchat.kernels.formats import HostMatrix, MlpEncoding
from tests.kernels import test_ops_experts as experts
from tests.kernels import test_ops_prefill as prefill
from tests.kernels import test_ops_products as products
from tests.kernels.ops import (
    BLOCK_STORAGE,
    Inputs,
    assert_rows_independent,
    check,
    encoding_of,
    random_weights,
    slow_except,
)

every_format = pytest.mark.parametrize("storage", BLOCK_STORAGE)
every_format_with_slow = pytest.mark.parametrize(
    "storage", slow_except(BLOCK_STORAGE, "q8_0", "q4_k", "q6_k", "iq2_xs", "iq3_xxs", "iq4_xs")
)


def width_of(storage):
    """Several blocks. Small ones end in the middle of a vector."""
    return {32: 160, 64: 192, 256: 512}[encoding_of(storage, 1, 256).block.columns]


def embedded(backend, weights):
    inputs, rows = Inputs(backend), weights.encoding.rows
    out = inputs.poison(rows, weights.encoding.columns)
    backend.embed(backend.matrix(weights), inputs.integers(range(rows)), 1.0, out)
    return backend.download(out)


@every_format
def test_embed_gives_the_decoded_values_exactly(backend, storage):
    """There are enough rows to use every entry of the largest codebook."""
    encoding = encoding_of(storage, 400, width_of(storage))
    weights = random_weights(np.random.default_rng(0), encoding)
    np.testing.assert_array_equal(embedded(backend, weights), weights.decode())


@pytest.mark.parametrize(("storage", "size"), [("gguf_mxfp4", 1), ("gguf_nvfp4", 4)])
def test_every_scale_byte_decodes_exactly(backend, storage, size):
    encoding = encoding_of(storage, 256, width_of(storage))
    weights = random_weights(np.random.default_rng(0), encoding)
    blocks = weights.parts[0].reshape(256, -1, encoding.block.nbytes)
    blocks[..., :size] = np.arange(256)[:, None, None]
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(embedded(backend, weights), weights.decode())


@every_format_with_slow
def test_linear(backend, storage):
    products.test_linear_in_every_format(backend, storage, 37, width_of(storage))


@every_format_with_slow
def test_head_linear(backend, storage):
    width = width_of(storage)
    products.test_head_linear(backend, storage, 3, width + 64, width, 48)


@pytest.mark.parametrize("storage", slow_except(BLOCK_STORAGE, "q8_0", "q4_k", "iq2_xs"))
def test_experts(backend, storage):
    experts.test_experts_in_every_format(backend, storage, width_of(storage), width_of(storage))


@every_format_with_slow
@pytest.mark.parametrize("rows", [4, 20])
def test_extreme_codes_do_not_saturate(backend, storage, rows):
    """Each row of weights repeats one byte, and each row of x has the signs of an extreme one."""
    encoding = encoding_of(storage, 256, width_of(storage))
    blocks = np.arange(256, dtype=np.uint8).repeat(encoding.row_bytes)
    with np.errstate(all="ignore"):
        values = HostMatrix(encoding, (blocks, blocks[:0], blocks[:0])).decode()
    is_sane = (np.abs(values).max(1) > 1e-20) & (np.abs(values).max(1) < 1e9)
    blocks.reshape(256, -1)[~is_sane] = values[~is_sane] = 0
    overall = np.ones(encoding.part_bytes[2] // 4, np.float32).view(np.uint8)
    peaks = np.abs(values).max(1, keepdims=True) + 1e-30
    fullest = np.argsort(-np.abs(values / peaks).sum(1))[:rows]
    x = np.where(values[fullest] < 0, -127.0, 127.0)
    x[0], x[1] = 127, -127
    inputs = Inputs(backend)
    out, matrix = inputs.poison(rows, 256), HostMatrix(encoding, (blocks, blocks[:0], overall))
    backend.linear(inputs.floats(x), [(backend.matrix(matrix), out)])
    errors = np.abs(backend.download(out) - x @ values.T)
    assert (errors <= 0.02 * 127 * np.abs(values).sum(1) + 1e-30).all()


@every_format_with_slow
def test_a_row_depends_on_neither_its_neighbours_nor_its_chunk(backend, storage):
    inputs, width = Inputs(backend), width_of(storage)
    gate = encoding_of(storage, width, width)
    encoding = MlpEncoding(gate, gate, gate)
    addresses = backend.constant(inputs.expert_addresses(encoding, 3))
    x, matrix = inputs.normal(prefill.ROWS, width), inputs.matrix(storage, width, width)
    picks = experts.random_picks(inputs, prefill.ROWS, 3, 2)

    def run(on, rows):
        count = rows.stop - rows.start
        hidden, out = inputs.poison(count, width), inputs.poison(count, 2, width)
        on.linear(x[rows], [(matrix, hidden)])
        on.experts(hidden, picks[rows], addresses, encoding, out)
        return out

    assert_rows_independent(backend, lambda rows: run(backend, rows))
    prefilling = backend.for_phase(Phase.PREFILL)
    prefill.assert_cuts_do_not_show(prefilling, lambda rows: run(prefilling, rows))


def test_products_of_one_input_mix_formats(backend):
    def case(on, inputs):
        matrices = [inputs.matrix(name, 40, 512) for name in ("q4_k", "q5_k", "q6_k", "iq2_xxs")]
        outs = []
        for rows in (2, 30):
            outs += [inputs.poison(rows, 40) for _ in matrices]
            pairs = list(zip(matrices, outs[-4:], strict=True))
            on.linear(inputs.normal(rows, 512), pairs, inputs.norm(512))
        return outs

    check(backend, case, products.EIGHT_BITS)


@pytest.mark.parametrize(
    ("storage", "down", "width", "inner"),
    [("iq2_xxs", "iq3_xxs", 512, 512), ("q4_k", "q5_1", 512, 1408)],
)
def test_experts_in_the_mixes_of_published_files(backend, storage, down, width, inner):
    encoding = experts.mlp_encoding(storage, width, inner, down)
    check(backend, experts.experts_case(encoding, 2, 2, (1, 18)), experts.TWO_PRODUCTS)


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("blocks", [1, 3, 24])
def test_linear_at_other_widths(backend, storage, blocks):
    columns = blocks * encoding_of(storage, 1, 256).block.columns
    products.test_linear_in_every_format(backend, storage, 130, columns)
