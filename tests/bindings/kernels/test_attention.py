"""Attention, against its definition in numpy."""

import dataclasses

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from graphs import Graph, call, needs_kernels, same_bits

pytestmark = needs_kernels


@dataclasses.dataclass
class Case:
    tokens: int = 5
    keys: int = 700
    heads: int = 4
    key_heads: int = 2
    key_width: int = 64
    value_width: int = 64
    kind: Type = Type.F16
    window: int = 10**6
    softcap: float = 0.0
    max_bias: float = 0.0
    has_sinks: bool = False
    holes: float = 0.0

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.q = rng.normal(0, 2, (self.heads, self.tokens, self.key_width)).astype("f4")
        self.k = rng.normal(size=(self.key_heads, self.keys, self.key_width)).astype("f4")
        self.v = rng.normal(size=(self.key_heads, self.keys, self.value_width)).astype("f4")
        self.sinks = rng.normal(3, 3, self.heads).astype("f4")
        age = np.arange(self.keys - self.tokens, self.keys)[:, None] - np.arange(self.keys)
        seen = (age >= 0) & (age < self.window) & (rng.random(age.shape) >= self.holes)
        self.mask = np.where(seen, -age if self.max_bias else 0, -np.inf).astype("f2")

    def computed(self, tokens=slice(None), threads=2):
        with Graph() as graph:
            k, v = (graph.tensor(self._stored(x), self.kind) for x in (self.k, self.v))
            q, mask = graph.tensor(self.q[:, tokens]), graph.tensor(self.mask[tokens])
            settings = self.key_width**-0.5, self.max_bias, self.softcap
            result = graph.op("flash_attn_ext", q, k, v, mask, *settings)
            if self.has_sinks:
                call("flash_attn_ext_add_sinks", result, graph.tensor(self.sinks))
            return graph.compute(result, threads)[0]

    def expected(self):
        k, v = (
            gguf.dequantize(self._stored(x), self.kind)
            .astype("f8")
            .repeat(self.heads // self.key_heads, 0)
            for x in (self.k, self.v)
        )
        scores = self.q @ k.swapaxes(1, 2) * self.key_width**-0.5
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        power = 2 ** int(np.log2(self.heads))
        steps = np.concatenate([np.arange(power) + 1, np.arange(self.heads - power) + 0.5])
        weights = np.exp(scores + 2 ** (-self.max_bias * steps / power)[:, None, None] * self.mask)
        total = weights.sum(-1, keepdims=True) + self.has_sinks * np.exp(self.sinks)[:, None, None]
        return (weights @ v / np.maximum(total, 1e-300)).swapaxes(0, 1)

    def _stored(self, values):
        return gguf.quantize(values, self.kind).view("u1")


CACHES = [Type.F32, Type.BF16, Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1]
CASES = {
    "one token": {"tokens": 1},
    "one key": {"tokens": 1, "keys": 1},
    "a whole prompt": {"tokens": 300, "keys": 300},
    "many waves of chunks": {"tokens": 2, "keys": 20_000, "key_width": 32, "value_width": 32},
    "no groups": {"heads": 3, "key_heads": 3},
    "one large group": {"heads": 200, "key_heads": 1, "keys": 300},
    "odd groups": {"heads": 21, "key_heads": 3, "tokens": 40},
    **{f"heads of {n}": {"key_width": n, "value_width": n} for n in (4, 40, 72, 96, 128, 256)},
    "latent heads": {"key_width": 576, "value_width": 512, "key_heads": 1},
    **{kind.name: {"kind": kind, "key_width": 160, "value_width": 96} for kind in CACHES},
    "window": {"window": 100, "tokens": 400},
    "window of one": {"window": 1, "tokens": 30},
    "softcap": {"softcap": 2.5, "tokens": 70},
    "sinks": {"has_sinks": True, "window": 300},
    "alibi": {"max_bias": 8.0, "heads": 6},
    "holes": {"holes": 0.5, "tokens": 20},
    "nothing seen": {"holes": 1.0},
    "only sinks": {"holes": 1.0, "has_sinks": True},
}


@pytest.mark.parametrize("name", CASES)
def test_attention_equals_its_definition(name):
    case = Case(**CASES[name])
    assert abs(case.computed() - case.expected()).max() < 2e-5


@pytest.mark.parametrize("name", CASES)
def test_any_number_of_threads_gives_the_same_bits(name):
    case = Case(**CASES[name])
    assert same_bits(case.computed(threads=1), case.computed(threads=64))


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0], ids=lambda kind: kind.name)
def test_a_token_gets_the_same_bits_in_any_batch(kind):
    case = Case(tokens=700, kind=kind, softcap=20.0, has_sinks=True)
    whole = case.computed()
    for first, end in [(0, 1), (255, 256), (256, 257), (250, 262), (699, 700), (100, 600)]:
        assert same_bits(case.computed(slice(first, end)), whole[first:end])


def test_each_slice_reads_its_own_list_of_rows():
    case, rng = Case(), np.random.default_rng(1)
    cells = rng.permutation(2 * case.keys).astype("i4").reshape(2, -1)
    k, v = np.zeros((2, case.key_heads, 2 * case.keys, 64), "f2")
    for sign, rows in zip((1, -1), cells, strict=True):
        k[:, rows], v[:, rows] = case.k, sign * case.v
    lists = np.pad(cells, [(0, 0), (0, 68)], constant_values=-1)
    masks = np.pad(case.mask, [(0, 0), (0, 68)])[None, None].repeat(2, 0)
    with Graph() as graph:
        tensors = map(graph.tensor, (case.q[None].repeat(2, 0), k, v, masks, lists))
        found = graph.compute(graph.op("flash_attn_ext_rows", *tensors, 0.125, 0.0, 0.0), 2)
    assert same_bits(found[0], case.computed())
    assert same_bits(found[1], -found[0])


@pytest.mark.parametrize("spoiled", ["q", "k", "v"])
@pytest.mark.parametrize("softcap", [0.0, 30.0])
def test_a_nan_reaches_the_heads_that_read_it(spoiled, softcap):
    case = Case(softcap=softcap)
    getattr(case, spoiled)[0, 3] = np.nan
    assert np.array_equal(np.isnan(case.computed()), np.isnan(case.expected()))
    assert np.isnan(case.expected()).any()


def test_scores_far_apart_overflow_nothing():
    case = Case(tokens=1)
    case.q *= 1e6
    best = (case.q @ case.k.astype("f2").repeat(2, 0).swapaxes(1, 2)).argmax(-1)[:, 0]
    assert np.array_equal(case.computed()[0], case.v.astype("f2").repeat(2, 0)[range(4), best])


def test_a_mask_with_holes_gives_the_same_bits_in_any_batch():
    case = Case(tokens=8)
    for token in range(8):
        case.mask[token, 100 : 101 + token] = -np.inf
    for token, found in enumerate(case.computed()):
        assert same_bits(case.computed(slice(token, token + 1))[0], found)


@pytest.mark.parametrize("width", [40, 128])
def test_an_infinite_value_spoils_no_token_that_comes_before_it(width):
    case = Case(tokens=8, value_width=width)
    clean = case.computed(threads=1)
    case.v[:, -1, 3] = np.inf
    assert same_bits(case.computed(threads=1)[:-1], clean[:-1])
    assert not np.isfinite(case.computed(threads=1)[-1, :, 3]).any()


@pytest.mark.parametrize("seed", range(12))
def test_slices_that_share_their_first_cells_get_the_bits_that_each_gets_alone(seed):
    rng = np.random.default_rng(seed)
    slices, tokens, shared = (
        int(rng.integers(2, 60)),
        int(rng.integers(1, 4)),
        int(rng.integers(200, 900)),
    )
    q = rng.normal(size=(slices, 4, tokens, 64)).astype("f4")
    k, v = rng.normal(size=(2, 2, 2000, 64)).astype("f2")
    lists, masks = (
        np.full((slices, 1400), -1, "i4"),
        np.full((slices, 1, tokens, 1400), -np.inf, "f2"),
    )
    for cells, mask in zip(lists, masks, strict=True):
        common, own = shared - rng.choice([0, 0, 0, 100]), rng.integers(tokens, 400)
        cells[: common + own] = [*range(common), *rng.permutation(1000)[:own] + 1000]
        for token in range(tokens):
            seen = common + own - tokens + token + 1
            mask[0, token, :seen] = -rng.random(seen) * (seed % 3 == 0)

    def computed(part, threads):
        with Graph() as graph:
            tensors = map(graph.tensor, (q[part], k, v, masks[part], lists[part]))
            return graph.compute(
                graph.op("flash_attn_ext_rows", *tensors, 0.125, 0.0, 0.0), threads
            )

    alone = np.concatenate([computed(slice(i, i + 1), 1) for i in range(slices)])
    assert same_bits(computed(slice(None), 1 + seed % 4), alone)
