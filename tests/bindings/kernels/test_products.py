"""Products of each format, against numpy on the weights that gguf's own reader gives."""

import gguf
import numpy as np
import pytest
from graphs import FLOATS, QUANTIZED, Graph, needs_kernels, random_matrix, same_bits

from pyllama.core.native import kernels

pytestmark = needs_kernels
every_format = pytest.mark.parametrize("kind", QUANTIZED + FLOATS, ids=lambda kind: kind.name)


def multiply(stored, kind, inputs, choices=None, threads=1):
    with Graph() as graph:
        tensors = graph.tensor(stored, kind), graph.tensor(inputs)
        if choices is None:
            return graph.compute(graph.op("mul_mat", *tensors), threads).reshape(
                *inputs.shape[:-1], -1
            )
        return graph.compute(graph.op("mul_mat_id", *tensors, graph.tensor(choices)), threads)[0]


def in_range(codes, kind):
    """On AVX2, the inputs of these also keep the sum of each pair within 8 bits."""
    if kernels.chosen() == "avx2" and kind.name in ("Q8_0", "IQ4_NL", "IQ4_XS"):
        first = codes[..., ::2]
        codes[..., 1::2] = np.clip(codes[..., 1::2], -127 - first, 127 - first)
    return codes


def exact_inputs(rng, shape, kind):
    """Rounding to 8 bits loses nothing of these, so a single wrong weight shows."""
    codes = rng.integers(-127, 128, shape)
    codes[..., ::16] = 127
    scales = np.repeat(2.0 ** rng.integers(-3, 3, (*shape[:-1], -(-shape[-1] // 32))), 32, -1)
    return (in_range(codes, kind) * scales[..., : shape[-1]]).astype("f4")


def assert_product(found, inputs, weights):
    size = abs(inputs) @ abs(weights).swapaxes(-1, -2)
    assert (abs(found - inputs @ weights.swapaxes(-1, -2)) <= 3e-6 * size).all()


def width(rng, kind):
    block = gguf.GGML_QUANT_SIZES[kind][0]
    return block * int(rng.integers(1, 1400 // block + 1))


@every_format
def test_any_shape_is_exact(kind):
    rng = np.random.default_rng(kind)
    for tokens in [*range(1, 16), 37, 300]:
        shape = int(rng.integers(1, 150)), width(rng, kind)
        stored, weights = random_matrix(rng, shape, kind)
        inputs = exact_inputs(rng, (tokens, shape[1]), kind)
        assert_product(multiply(stored, kind, inputs, threads=2), inputs, weights)


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_codes_overflow_nothing(kind, fill):
    stored, weights = random_matrix(np.random.default_rng(0), (16, 256), kind, fill)
    for tokens in (2, 20):
        inputs = np.resize(np.repeat(np.float32([127, -127]), 256), (tokens, 256))
        size = abs(inputs) @ abs(weights).T
        assert (abs(multiply(stored, kind, inputs) - inputs @ weights.T) <= 0.008 * size).all()
        assert_product(multiply(stored, kind, in_range(inputs, kind)), inputs, weights)


@every_format
def test_a_token_gets_the_same_bits_in_any_batch_and_on_any_threads(kind):
    rng = np.random.default_rng(kind)
    stored, weights = random_matrix(rng, (333, 1280), kind)
    inputs = rng.normal(size=(290, 1280)).astype("f4")
    whole = multiply(stored, kind, inputs)
    exact = inputs @ weights.T
    assert np.linalg.norm(whole - exact) < 0.007 * np.linalg.norm(exact)
    for count, threads in [(1, 1), (1, 64), (2, 3), (8, 2), (9, 1), (33, 7), (290, 64)]:
        assert same_bits(multiply(stored, kind, inputs[-count:], threads=threads), whole[-count:])


@every_format
@pytest.mark.parametrize("slots", [1, 3], ids=["shared input", "input for each"])
def test_an_expert_gives_what_its_matrix_gives_alone(kind, slots):
    rng = np.random.default_rng(kind)
    stored, _ = random_matrix(rng, (6, 70, 768), kind)
    for tokens, threads in [(1, 2), (5, 1), (60, 64)]:
        inputs = rng.normal(size=(tokens, slots, 768)).astype("f4")
        choices = np.int32([rng.permutation(np.arange(-1, 6))[:3] for _ in range(tokens)])
        expected = np.zeros((tokens, 3, 70), "f4")  # which is what the expert -1 gives
        for expert in range(6):
            alone = np.broadcast_to(multiply(stored[expert], kind, inputs), expected.shape)
            expected[choices == expert] = alone[choices == expert]
        assert same_bits(multiply(stored, kind, inputs, choices, threads), expected)


@every_format
def test_matrices_are_shared_among_batches(kind):
    rng = np.random.default_rng(kind)
    stored, weights = random_matrix(rng, (2, 2, 19, 256), kind)
    inputs = exact_inputs(rng, (4, 6, 5, 256), kind)
    assert_product(
        multiply(stored, kind, inputs, threads=2), inputs, weights.repeat(2, 0).repeat(3, 1)
    )


@every_format
@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_a_nan_or_an_infinity_reaches_its_own_token_and_no_other(kind, tokens):
    rng = np.random.default_rng(kind)
    stored, _ = random_matrix(rng, (40, 768), kind)
    inputs = rng.normal(size=(tokens, 768)).astype("f4")
    clean = multiply(stored, kind, inputs)
    for column in rng.integers(0, 768, 8):
        spoiled = inputs.copy()
        spoiled[0, column] = np.nan
        assert np.isnan(found := multiply(stored, kind, spoiled))[0].all()
        assert same_bits(found[1:], clean[1:])
        spoiled[0, column] = -np.inf
        assert not np.isfinite(multiply(stored, kind, spoiled)[0]).any()


@every_format
def test_zeros_and_tiny_inputs_stay_finite(kind):
    stored, _ = random_matrix(np.random.default_rng(0), (20, 256), kind)
    found = multiply(stored, kind, np.float32([[0], [1e-42], [-1e-35]]).repeat(256, 1))
    assert not found[0].any()
    assert abs(found).max() < 1e-25


def test_a_type_left_to_ggml_gets_a_thread_for_each_of_its_parts():
    """They wait for each other, so one that nobody took would hang this."""
    rng, kind = np.random.default_rng(0), gguf.GGMLQuantizationType.TQ2_0
    stored = gguf.quantize(rng.normal(size=(128, 256)).astype("f4"), kind)
    inputs = rng.normal(size=(2, 256)).astype("f4")
    alone = multiply(stored, kind, inputs)
    for threads in [2, 3, 5] * 10:
        assert same_bits(multiply(stored, kind, inputs, threads=threads), alone)
