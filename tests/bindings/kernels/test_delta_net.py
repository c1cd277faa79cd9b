"""The gated delta net, against its recurrence in numpy."""

import numpy as np
import pytest
from graphs import Graph, needs_kernels, same_bits

pytestmark = needs_kernels
SEQUENCES, HEADS, KEY_HEADS = 2, 4, 2


def random_inputs(tokens, size, gates):
    rng = np.random.default_rng(0)
    q, k = rng.normal(0, size**-0.5, (2, SEQUENCES, tokens, KEY_HEADS, size))
    v = rng.normal(size=(SEQUENCES, tokens, HEADS, size))
    gate, beta = (rng.random((SEQUENCES, tokens, HEADS, n)) for n in (gates, 1))
    state = rng.normal(size=(SEQUENCES, HEADS, size, size))
    return [x.astype("f4") for x in (q, k, v, -gate, beta, state)]


def computed(inputs, snapshots=1, threads=2):
    with Graph() as graph:
        result = graph.op("gated_delta_net", *map(graph.tensor, inputs), snapshots)
        outputs, states = np.split(graph.compute(result, threads).ravel(), [inputs[2].size])
    return outputs.reshape(inputs[2].shape), states.reshape(snapshots, *inputs[5].shape)


def expected(q, k, v, gate, beta, state):
    """Every output, and every state with the newest first."""
    q, k = (np.tile(x.astype("f8"), (HEADS // KEY_HEADS, 1)) for x in (q, k))
    outputs, states = [], []
    for t in range(v.shape[1]):
        state = state * np.exp(gate[:, t, :, None].astype("f8"))
        delta = (v[:, t] - np.einsum("shji,shi->shj", state, k[:, t])) * beta[:, t]
        state = state + delta[..., None] * k[:, t, :, None]
        outputs.append(np.einsum("shji,shi->shj", state, q[:, t]) / v.shape[-1] ** 0.5)
        states.insert(0, state)
    return np.stack(outputs, 1), np.stack(states)


@pytest.mark.parametrize(("size", "gates"), [(16, 1), (80, 80), (128, 1), (128, 128)])
@pytest.mark.parametrize(("tokens", "snapshots"), [(1, 1), (20, 1), (20, 4), (2, 4)])
def test_outputs_and_snapshots_follow_the_recurrence(size, gates, tokens, snapshots):
    inputs = random_inputs(tokens, size, gates)
    (outputs, states), (true_outputs, true_states) = computed(inputs, snapshots), expected(*inputs)
    assert abs(outputs - true_outputs).max() < 1e-5
    assert abs(states[:tokens] - true_states[:snapshots]).max() < 1e-5


def test_neither_batches_nor_threads_change_a_bit():
    *steps, state = random_inputs(20, 128, 1)
    outputs, states = computed([*steps, state], threads=1)
    for part in (slice(0, 1), slice(1, 8), slice(8, 20)):
        found, (state,) = computed([*(x[:, part] for x in steps), state], threads=64)
        assert same_bits(found, outputs[:, part])
    assert same_bits(state, states[0])
