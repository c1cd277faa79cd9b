"""Makes the engine's sampler for each stage."""

import re

from pyllama._base import checks
from pyllama.capi import ffi, lib
from pyllama.core.native.engine import Pointer
from pyllama.core.sampling import stages
from pyllama.core.text.grammar import GrammarState
from pyllama.core.text.vocab import text_pointer
from pyllama.errors import UnsupportedError

_ANY_VOCABULARY = checks.INT32_MAX  # only sampling on a device reads the size


def grammar(stage: stages.Grammar) -> GrammarState:
    patterns = [re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", word) for word in stage.triggers]
    return GrammarState(stage.vocab, stage.text, stage.root, patterns)


def sampler(stage: stages.Stage, seed: int) -> Pointer:
    match stage:
        case stages.LogitBias(biases):
            pairs = list(biases.items())
            return lib.llama_sampler_init_logit_bias(_ANY_VOCABULARY, len(pairs), pairs)
        case stages.Penalties(repeat, frequency, presence, last_n):
            amounts = (repeat, frequency, presence)
            return lib.llama_sampler_init_penalties(_ANY_VOCABULARY, last_n, *amounts)
        case stages.Dry(vocab, multiplier, base, allowed, last_n, breakers):
            texts = [ffi.new("char[]", text.encode()) for text in breakers]
            pointer = text_pointer(vocab) if texts else vocab.handle
            amounts_and_sizes = (multiplier, base, allowed, last_n)
            return lib.llama_sampler_init_dry(pointer, *amounts_and_sizes, texts, len(texts))
        case stages.TopK(k):
            return lib.llama_sampler_init_top_k(k)
        case stages.TopP(p, min_keep):
            return lib.llama_sampler_init_top_p(p, min_keep)
        case stages.MinP(p, min_keep):
            return lib.llama_sampler_init_min_p(p, min_keep)
        case stages.Typical(p, min_keep):
            return lib.llama_sampler_init_typical(p, min_keep)
        case stages.TopNSigma(n):
            return lib.llama_sampler_init_top_n_sigma(n)
        case stages.Xtc(probability, threshold, min_keep):
            return lib.llama_sampler_init_xtc(probability, threshold, min_keep, seed)
        case stages.Temperature(temperature, spread, exponent):
            temperature = temperature if temperature > 1e-10 else 0.0  # it would overflow
            return lib.llama_sampler_init_temp_ext(temperature, spread, exponent)
        case stages.Infill(vocab):
            if vocab.eos is None and lib.llama_vocab_eot(text_pointer(vocab)) < 0:
                raise UnsupportedError("Infill needs a vocabulary with an end token")
            return lib.llama_sampler_init_infill(text_pointer(vocab))
        case stages.Greedy():
            return lib.llama_sampler_init_greedy()
        case stages.Dist():
            return lib.llama_sampler_init_dist(seed)
        case stages.Mirostat(vocab, tau, eta, m):
            return lib.llama_sampler_init_mirostat(len(vocab), seed, tau, eta, m)
        case stages.MirostatV2(tau, eta):
            return lib.llama_sampler_init_mirostat_v2(seed, tau, eta)
        case stages.AdaptiveP(target, decay):
            return lib.llama_sampler_init_adaptive_p(target, decay, seed)
    raise checks.invalid("a stage", "one of those in pyllama.samplers", stage)
