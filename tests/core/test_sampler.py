import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import log_softmax, run_python
from tiny_models import tiny_model

import pyllama as pl
from pyllama import samplers as s
from pyllama.capi import ffi, lib
from pyllama.core.sampling.logprobs import top_logprobs

CANDIDATE = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])


def engine_chain(stages, seed):
    """The engine's samplers made from C, with nothing of ours in between."""
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    for stage in stages(seed):
        lib.llama_sampler_chain_add(chain, stage)
    return ffi.gc(chain, lib.llama_sampler_free)


def engine_sample(chain, logits):
    candidates = np.zeros(len(logits), CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(logits)), logits
    data = ffi.cast("llama_token_data *", candidates.ctypes.data)
    array = ffi.new("llama_token_data_array *", [data, len(logits), -1, False])
    lib.llama_sampler_apply(chain, array)
    token = array.data[array.selected].id
    lib.llama_sampler_accept(chain, token)
    return token


def pairs(vocab):
    """Each chain as our stages, and as C calls."""
    n, v, dist = len(vocab), vocab.handle, lib.llama_sampler_init_dist
    top_k, temp = lib.llama_sampler_init_top_k, lib.llama_sampler_init_temp
    bias = {5: 9.0, 777: 12.0, 31999: 11.0, 3: -np.inf}

    def edits():
        return [
            lib.llama_sampler_init_logit_bias(n, 4, list(bias.items())),
            lib.llama_sampler_init_penalties(n, 32, 1.3, 0.4, -0.6),
        ]

    def dry():
        return lib.llama_sampler_init_dry(v, 2.0, 1.75, 1, 48, [ffi.new("char[]", b"\n")], 1)

    ours = [s.LogitBias(bias), s.Penalties(1.3, 0.4, -0.6, last_n=32)]
    return {
        "greedy": ([s.Greedy()], lambda seed: [lib.llama_sampler_init_greedy()]),
        "plain": ([], lambda seed: [dist(seed)]),
        "edits, greedy": (
            [*ours, s.Greedy()],
            lambda _: [*edits(), lib.llama_sampler_init_greedy()],
        ),
        "edits, top-k": ([*ours, s.TopK(5)], lambda seed: [*edits(), top_k(5), dist(seed)]),
        "dry": (
            [s.Dry(vocab, 2.0, allowed_length=1, last_n=48, breakers=["\n"]), s.TopK(2)],
            lambda seed: [dry(), top_k(2), dist(seed)],
        ),
        "default": (
            [s.TopK(40), s.TopP(0.9), s.MinP(0.05), s.Temperature(0.8)],
            lambda seed: [
                top_k(40),
                lib.llama_sampler_init_top_p(0.9, 0),
                lib.llama_sampler_init_min_p(0.05, 0),
                temp(0.8),
                dist(seed),
            ],
        ),
        "temperature first": (
            [s.Temperature(2), s.TopK(300)],
            lambda seed: [temp(2), top_k(300), dist(seed)],
        ),
        "typical, xtc, dynamic": (
            [s.TopK(50), s.Typical(0.8), s.Xtc(0.5, 0.05), s.Temperature(1, 0.5, 2)],
            lambda seed: [
                top_k(50),
                lib.llama_sampler_init_typical(0.8, 0),
                lib.llama_sampler_init_xtc(0.5, 0.05, 0, seed),
                lib.llama_sampler_init_temp_ext(1, 0.5, 2),
                dist(seed),
            ],
        ),
        "sigma": (
            [s.TopNSigma(1)],
            lambda seed: [lib.llama_sampler_init_top_n_sigma(1), dist(seed)],
        ),
        "infill": (
            [s.TopK(4), s.Infill(vocab)],
            lambda seed: [top_k(4), lib.llama_sampler_init_infill(v), dist(seed)],
        ),
        "mirostat": (
            [s.TopK(200), s.Mirostat(vocab, 3, 0.2, 50)],
            lambda seed: [top_k(200), lib.llama_sampler_init_mirostat(n, seed, 3, 0.2, 50)],
        ),
        "mirostat 2": (
            [s.TopK(200), s.MirostatV2(3, 0.2)],
            lambda seed: [top_k(200), lib.llama_sampler_init_mirostat_v2(seed, 3, 0.2)],
        ),
        "adaptive": (
            [s.MinP(0.01), s.AdaptiveP(0.2, 0.8)],
            lambda seed: [
                lib.llama_sampler_init_min_p(0.01, 0),
                lib.llama_sampler_init_adaptive_p(0.2, 0.8, seed),
            ],
        ),
    }


def test_every_chain_picks_what_the_engine_picks(model):
    rng = np.random.default_rng(0)
    favourites = rng.normal(0, 3, len(model.vocab))  # the same each time, so that penalties bite
    rows = (favourites + rng.normal(0, 0.5, (80, len(favourites)))).astype(np.float32)
    for name, (stages, in_c) in pairs(model.vocab).items():
        sampler, chain = pl.Sampler(*stages, seed=7), engine_chain(in_c, 7)
        tokens = [sampler.sample(row) for row in rows]
        assert tokens == [engine_sample(chain, row) for row in rows], name
        assert len(set(tokens)) > 1, name


def test_every_sampler_of_the_engine_has_a_stage():
    in_c = {
        name.removeprefix("llama_sampler_init_") for name in dir(lib) if "sampler_init_" in name
    }
    spelled = {name.lower() for name in s.__all__} | {"temp", "tempext"}
    missing = {name for name in in_c if name.replace("_", "") not in spelled}
    assert missing == {"grammar_lazy_patterns"}, "which is Grammar with triggers"


@given(
    st.lists(st.sampled_from([-np.inf, -50, -1, 0, 0, 2.5, 80]), min_size=1, max_size=300),
    st.integers(0, 400),
)
def test_logprobs_equal_numpy(values, count):
    logits = np.array([*values, 1], np.float32)
    expected = log_softmax(logits)
    order = [i for i in np.argsort(-logits, kind="stable") if logits[i] > -np.inf][:count]
    normalizer, top = top_logprobs(logits, count)
    assert 1 - normalizer == pytest.approx(expected[-1], abs=1e-5)
    assert top == [(i, pytest.approx(expected[i], abs=2e-5)) for i in order]


def test_functions_run_in_their_place_and_see_the_history():
    seen = []

    def last_survivor(logits, history):
        seen.append((np.isfinite(logits).sum(), list(history)))
        logits[np.flatnonzero(np.isfinite(logits))[1:]] = -np.inf

    logits = np.arange(100, dtype=np.float32)
    sampler = pl.Sampler(s.TopK(3), last_survivor)
    sampler.accept(5)
    assert [sampler.sample(logits), sampler.sample(logits)] == [97, 97]
    assert seen == [(3, [5]), (3, [5, 97])]
    assert logits.tolist() == list(range(100))


def test_a_seed_repeats_and_reset_starts_again():
    def draw(sampler):
        return [sampler.sample(np.zeros(1000)) for _ in range(10)]

    for seed in (0, 2**32 - 1, 2**64 - 1):
        sampler = pl.Sampler(seed=seed)
        first = draw(sampler)
        assert sampler.history == first == draw(pl.Sampler(seed=seed)) != draw(sampler)
        sampler.reset()
        assert draw(sampler) == first
    assert draw(pl.Sampler()) != draw(pl.Sampler())


def test_an_exception_in_a_function_arrives_unchanged():
    with pytest.raises(ZeroDivisionError):
        pl.Sampler(lambda logits, history: 1 / 0).sample([0.0])


@pytest.mark.parametrize(
    "stages", [(), (s.Greedy(),), (s.TopK(2),), (s.Typical(0.5), s.MirostatV2())]
)
def test_logits_that_are_not_finite(stages):
    sampler, row = pl.Sampler(*stages), np.full(1000, -np.inf)
    with pytest.raises(pl.InvalidArgumentError, match="ruled out"):
        sampler.sample(row)
    row[[3, 900]] = 1, np.inf
    assert sampler.sample(row) == 900
    row[500] = np.nan
    with pytest.raises(pl.InvalidArgumentError, match="NaN"):
        sampler.sample(row)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda v: s.TopP(1.5), "TopP's p"),
        (lambda v: s.Temperature(float("nan")), "temperature"),
        (lambda v: s.Penalties(last_n=-1), "last_n"),
        (lambda v: s.LogitBias({-1: 1}), "key"),
        (lambda v: s.Dry(v, breakers=["x" * 41]), "40 bytes"),
        (lambda v: s.Mirostat(32000), "vocab"),
        (lambda v: pl.Sampler(s.TopK), "stage"),
        (lambda v: pl.Sampler(s.Greedy(), s.TopK(1)), "last"),
        (lambda v: pl.Sampler(s.Infill(v)), "TopK"),
        (lambda v: pl.Sampler(seed=-1), "seed"),
        (lambda v: pl.Sampler().sample([]), "shape"),
        (lambda v: pl.Sampler().sample([[1.0]]), "shape"),
        (lambda v: pl.Sampler().sample("text"), "numbers"),
        (lambda v: pl.Sampler().accept(-1), "tokens"),
        (lambda v: pl.Sampler(s.Dry(v)).accept(len(v)), "tokens"),
        (lambda v: pl.Sampler(s.Dry(v)).sample([1.0]), "1 logits"),
        (lambda v: pl.Sampler(s.LogitBias({9: 1})).sample([1.0]), "at least 10"),
        (lambda v: pl.Sampler(lambda logits, _: logits + 1).sample([1.0]), "in place"),
    ],
)
def test_misuse_names_its_cause(model, misuse, cause):
    with pytest.raises(pl.InvalidArgumentError, match=cause):
        misuse(model.vocab)


def test_a_sampler_closes_with_the_model_whose_vocabulary_it_uses():
    with pl.Model(tiny_model("llama")) as model:
        sampler, row = pl.Sampler(s.TopK(5), s.Infill(model.vocab)), np.zeros(len(model.vocab))
    with pytest.raises(pl.ClosedError):
        sampler.sample(row)


def test_no_chain_of_extreme_settings_kills_the_process():
    picked = run_python("""
        import random
        import numpy as np, pyllama as pl
        from pyllama import samplers as s
        from tiny_models import tiny_model

        vocab = pl.Model(tiny_model("llama", vocab="test")).vocab
        r = random.Random(0)
        p, big = lambda: r.choice([0, 1e-9, 0.5, 1]), lambda: r.choice([0, 1e-30, 1e-9, 1, 1e6])
        n = lambda: r.choice([0, 1, 3, 1000, 2**20])
        filters = [
            lambda: s.TopK(n()), lambda: s.TopP(p(), n()), lambda: s.MinP(p(), n()),
            lambda: s.Typical(p(), n()), lambda: s.TopNSigma(big()), lambda: s.Xtc(p(), p(), n()),
            lambda: s.Temperature(big(), big(), big()), lambda: s.LogitBias({0: -np.inf, 1: 1e30}),
            lambda: s.Penalties(r.choice([1e-6, 1e6]), big(), -big(), n()),
            lambda: s.Dry(vocab, big(), 1 + p(), n(), n() % 999), lambda: lambda row, _: sampler.close(),
        ]
        pickers = [
            s.Greedy, s.Dist, lambda: s.Mirostat(vocab, big(), big(), 2 + n()),
            lambda: s.MirostatV2(big(), big()), lambda: s.AdaptiveP(p(), p() * 0.99),
        ]
        picked = 0
        for _ in range(1500):
            stages = [r.choice(filters)() for _ in range(r.randrange(5))]
            sampler = pl.Sampler(*stages, r.choice(pickers)(), seed=1)
            for scale in (0, 1, 1, 300, 3e38):
                row = [r.choice([-np.inf, -scale, 0, r.random() * scale]) for _ in range(len(vocab))]
                try:
                    assert row[sampler.sample(row)] > -np.inf
                    picked += 1
                except (pl.InvalidArgumentError, pl.ClosedError):
                    pass
        print(picked)
    """)
    assert int(picked) > 4000
