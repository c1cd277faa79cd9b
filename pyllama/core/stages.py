"""The engine's samplers, as values that describe one stage of a Sampler."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar

from pyllama import _checks
from pyllama._checks import Integer, Number
from pyllama.capi import ffi, lib
from pyllama.core.engine import Pointer
from pyllama.core.grammar import GrammarState, grammar_text
from pyllama.core.vocab import Vocab
from pyllama.errors import InvalidArgumentError, UnsupportedError

MAX_WINDOW = 2**20
_BREAKER_BYTES = 40  # the engine would cut a longer one
_ANY_VOCABULARY = _checks.INT32_MAX  # only sampling on a device reads the size

probability = Number(0, 1)
window = Integer(0, MAX_WINDOW)
repeat_factor = Number(1e-6, 1e6)
penalty = Number(-1e6, 1e6)
non_negative = Number(0, 1e6)


def token_biases(name: str, value: Any) -> dict[int, float]:
    """-inf bans a token."""
    mapping = _checks.instance(name, value, Mapping, "a dict of token id to bias")  # type: ignore[type-abstract]
    bias = Number(-math.inf, 1e30)
    return {
        _checks.integer(f"a key of {name}", token): bias(f"{name}[{token}]", amount)
        for token, amount in mapping.items()
    }


def breaker_texts(name: str, value: Any) -> tuple[str, ...]:
    texts = _checks.texts(name, value)
    too_long = any(len(text.encode()) > _BREAKER_BYTES or "\0" in text for text in texts)
    if too_long or len(set(texts)) > lib.LLAMA_DRY_MAX_SEQ_BREAKERS:
        raise InvalidArgumentError(
            f"{name} takes at most {lib.LLAMA_DRY_MAX_SEQ_BREAKERS} strings, "
            f"of at most {_BREAKER_BYTES} bytes and with no NUL"
        )
    return texts


def _vocab(name: str, value: Any) -> Vocab:
    return _checks.instance(name, value, Vocab, "a model's vocab")


@dataclass(frozen=True)
class Stage:
    _selects: ClassVar[bool] = False
    """Whether it picks the token, and so must come last."""

    def __post_init__(self) -> None:
        for member in fields(self):
            check = member.type.__metadata__[0]  # type: ignore[union-attr]
            value = check(f"{type(self).__name__}'s {member.name}", getattr(self, member.name))
            object.__setattr__(self, member.name, value)

    def _create(self, seed: int) -> Pointer:
        raise NotImplementedError


@dataclass(frozen=True)
class LogitBias(Stage):
    """Adds to the logits of some tokens."""

    biases: Annotated[Mapping[int, float], token_biases]

    def _create(self, seed: int) -> Pointer:
        pairs = list(self.biases.items())
        return lib.llama_sampler_init_logit_bias(_ANY_VOCABULARY, len(pairs), pairs)


@dataclass(frozen=True)
class Penalties(Stage):
    """Lowers the logits of the tokens among the `last_n`."""

    repeat: Annotated[float, repeat_factor] = 1.0
    frequency: Annotated[float, penalty] = 0.0
    presence: Annotated[float, penalty] = 0.0
    last_n: Annotated[int, window] = 64

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_penalties(
            _ANY_VOCABULARY, self.last_n, self.repeat, self.frequency, self.presence
        )


@dataclass(frozen=True)
class Dry(Stage):
    """Penalises tokens that would extend a repeated run."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    multiplier: Annotated[float, non_negative] = 0.8
    base: Annotated[float, Number(1, 1e6)] = 1.75
    allowed_length: Annotated[int, window] = 2
    last_n: Annotated[int, window] = 64
    breakers: Annotated[Sequence[str], breaker_texts] = ("\n", ":", '"', "*")

    def _create(self, seed: int) -> Pointer:
        texts = [ffi.new("char[]", text.encode()) for text in self.breakers]
        settings = (self.multiplier, self.base, self.allowed_length, self.last_n)
        vocab = self.vocab._text_vocab() if texts else self.vocab.handle
        return lib.llama_sampler_init_dry(vocab, *settings, texts, len(texts))


@dataclass(frozen=True)
class TopK(Stage):
    """Keeps the `k` likeliest tokens. 0 keeps all."""

    k: Annotated[int, Integer()]

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_top_k(self.k)


@dataclass(frozen=True)
class TopP(Stage):
    """Keeps the likeliest tokens, until their probabilities add up to `p`."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_top_p(self.p, self.min_keep)


@dataclass(frozen=True)
class MinP(Stage):
    """Keeps the tokens at least `p` times as likely as the best."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_min_p(self.p, self.min_keep)


@dataclass(frozen=True)
class Typical(Stage):
    """Keeps the tokens whose surprise is nearest the entropy, up to a probability of `p`."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_typical(self.p, self.min_keep)


@dataclass(frozen=True)
class TopNSigma(Stage):
    """Keeps the logits within `n` standard deviations of the best. 0 keeps all."""

    n: Annotated[float, non_negative]

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_top_n_sigma(self.n)


@dataclass(frozen=True)
class Xtc(Stage):
    """With some `probability`, drops all but the least likely of the tokens above `threshold`."""

    probability: Annotated[float, probability]
    threshold: Annotated[float, probability] = 0.1
    min_keep: Annotated[int, Integer()] = 0

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_xtc(self.probability, self.threshold, self.min_keep, seed)


@dataclass(frozen=True)
class Temperature(Stage):
    """Divides the logits. With a `spread`, the divisor moves that far either way with the entropy."""

    temperature: Annotated[float, non_negative]
    spread: Annotated[float, non_negative] = 0.0
    exponent: Annotated[float, non_negative] = 1.0

    def _create(self, seed: int) -> Pointer:
        temperature = self.temperature if self.temperature > 1e-10 else 0.0  # it would overflow
        return lib.llama_sampler_init_temp_ext(temperature, self.spread, self.exponent)


@dataclass(frozen=True)
class Infill(Stage):
    """For filling in the middle: merges tokens with a common prefix, and prefers to stop."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)

    def _create(self, seed: int) -> Pointer:
        vocab = self.vocab._text_vocab()
        if self.vocab.eos is None and lib.llama_vocab_eot(vocab) < 0:
            raise UnsupportedError("Infill needs a vocabulary with an end token")
        return lib.llama_sampler_init_infill(vocab)


@dataclass(frozen=True)
class Grammar(Stage):
    """Keeps the tokens that a GBNF grammar allows: at once, or from the first of its `triggers`."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    text: Annotated[str, grammar_text]
    root: Annotated[str, grammar_text] = "root"
    triggers: Annotated[Sequence[str], _checks.texts] = ()

    def _start(self) -> GrammarState:
        patterns = [re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", word) for word in self.triggers]
        return GrammarState(self.vocab, self.text, self.root, patterns)


@dataclass(frozen=True)
class Greedy(Stage):
    """Picks the likeliest token."""

    _selects = True

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_greedy()


@dataclass(frozen=True)
class Dist(Stage):
    """Draws a token by its probability. A Sampler ends with this unless told otherwise."""

    _selects = True

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_dist(seed)


@dataclass(frozen=True)
class Mirostat(Stage):
    """Draws so that the surprise stays near `tau`, estimating from the `m` likeliest tokens."""

    _selects = True
    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    tau: Annotated[float, non_negative] = 5.0
    eta: Annotated[float, non_negative] = 0.1
    m: Annotated[int, Integer(2)] = 100

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_mirostat(len(self.vocab), seed, self.tau, self.eta, self.m)


@dataclass(frozen=True)
class MirostatV2(Stage):
    """Draws so that the surprise stays near `tau`."""

    _selects = True
    tau: Annotated[float, non_negative] = 5.0
    eta: Annotated[float, non_negative] = 0.1

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_mirostat_v2(seed, self.tau, self.eta)


@dataclass(frozen=True)
class AdaptiveP(Stage):
    """Draws tokens whose probability is, on average, near `target`."""

    _selects = True
    target: Annotated[float, probability]
    decay: Annotated[float, Number(0, 0.99)] = 0.9

    def _create(self, seed: int) -> Pointer:
        return lib.llama_sampler_init_adaptive_p(self.target, self.decay, seed)
