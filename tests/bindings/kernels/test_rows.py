"""The small operations, against numpy."""

import numpy as np
import pytest
from graphs import Graph, needs_kernels, same_bits

pytestmark = needs_kernels
SHAPES = [(1, 1, 1, 1), (2, 3, 5, 37), (3, 70, 4, 128), (1, 1, 9, 9000)]


def computed(name, *operands):
    with Graph() as graph:
        tensors = [graph.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
        return graph.compute(graph.op(name, *tensors), threads=3)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f4")


@pytest.mark.parametrize("shape", SHAPES)
def test_rms_norm(shape):
    x = normal(*shape).astype("f8")
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01)
    assert abs(computed("rms_norm", normal(*shape), 0.01) - expected).max() < 2e-6


@pytest.mark.parametrize("shape", SHAPES)
def test_a_factor_for_each_row(shape):
    for factors in (normal(*shape[:3], 1), normal(1, shape[1], 1, 1)):
        assert same_bits(computed("mul", normal(*shape), factors), normal(*shape) * factors)


@pytest.mark.parametrize("taps", [1, 3, 4, 16])
@pytest.mark.parametrize("tokens", [1, 2, 125, 126, 300])
def test_convolution(taps, tokens):
    x, weights = normal(2, 192, tokens + taps - 1), normal(192, taps)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), taps, -1)
    found = computed("ssm_conv", x, weights)[0]
    assert abs(found - np.einsum("sctk,ck->stc", windows, weights)).max() < 1e-5
    assert same_bits(computed("ssm_conv", x[..., -taps:], weights)[0], found[:, -1:])
