"""The engine's samplers, as values that describe one stage of a Sampler."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pyllama._base import checks
from pyllama._base.checks import Integer, Number
from pyllama.capi import lib
from pyllama.core.text.grammar import grammar_text
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError

MAX_WINDOW = 2**20
_BREAKER_BYTES = 40  # the engine would cut a longer one

probability = Number(0, 1)
window = Integer(0, MAX_WINDOW)
repeat_factor = Number(1e-6, 1e6)
penalty = Number(-1e6, 1e6)
non_negative = Number(0, 1e6)


def token_biases(name: str, value: Any) -> dict[int, float]:
    """-inf bans a token."""
    mapping = checks.instance(name, value, Mapping, "a dict of token id to bias")  # type: ignore[type-abstract]
    bias = Number(-math.inf, 1e30)
    return {
        checks.integer(f"a key of {name}", token): bias(f"{name}[{token}]", amount)
        for token, amount in mapping.items()
    }


def breaker_texts(name: str, value: Any) -> tuple[str, ...]:
    texts = checks.texts(name, value)
    too_long = any(len(text.encode()) > _BREAKER_BYTES or "\0" in text for text in texts)
    if too_long or len(set(texts)) > lib.LLAMA_DRY_MAX_SEQ_BREAKERS:
        raise InvalidArgumentError(
            f"{name} takes at most {lib.LLAMA_DRY_MAX_SEQ_BREAKERS} strings, "
            f"of at most {_BREAKER_BYTES} bytes and with no NUL"
        )
    return texts


def _vocab(name: str, value: Any) -> Vocab:
    return checks.instance(name, value, Vocab, "a model's vocab")


@dataclass(frozen=True)
class Stage:
    """One step of a `Sampler`. A stage that picks the token must come last."""

    def __post_init__(self) -> None:
        for member in fields(self):
            check = member.type.__metadata__[0]  # type: ignore[union-attr]
            value = check(f"{type(self).__name__}'s {member.name}", getattr(self, member.name))
            object.__setattr__(self, member.name, value)


@dataclass(frozen=True)
class LogitBias(Stage):
    """Adds `biases` to the logits of their token ids, as the option `logit_bias` does."""

    biases: Annotated[Mapping[int, float], token_biases]


@dataclass(frozen=True)
class Penalties(Stage):
    """Lowers the logits of the tokens among the `last_n`, as the penalty options do."""

    repeat: Annotated[float, repeat_factor] = 1.0
    frequency: Annotated[float, penalty] = 0.0
    presence: Annotated[float, penalty] = 0.0
    last_n: Annotated[int, window] = 64


@dataclass(frozen=True)
class Dry(Stage):
    """Penalises tokens that would extend a repeated run, as the `dry_` options do."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    multiplier: Annotated[float, non_negative] = 0.8
    base: Annotated[float, Number(1, 1e6)] = 1.75
    allowed_length: Annotated[int, window] = 2
    last_n: Annotated[int, window] = 64
    breakers: Annotated[Sequence[str], breaker_texts] = ("\n", ":", '"', "*")


@dataclass(frozen=True)
class TopK(Stage):
    """Keeps the `k` likeliest tokens. 0 keeps all."""

    k: Annotated[int, Integer()]


@dataclass(frozen=True)
class TopP(Stage):
    """Keeps the likeliest tokens until their probabilities add up to `p`, and at least `min_keep`."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0


@dataclass(frozen=True)
class MinP(Stage):
    """Keeps the tokens at least `p` times as likely as the best."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0


@dataclass(frozen=True)
class Typical(Stage):
    """Keeps the tokens whose surprise is nearest the entropy, up to a probability of `p`."""

    p: Annotated[float, probability]
    min_keep: Annotated[int, Integer()] = 0


@dataclass(frozen=True)
class TopNSigma(Stage):
    """Keeps the logits within `n` standard deviations of the best. 0 keeps all."""

    n: Annotated[float, non_negative]


@dataclass(frozen=True)
class Xtc(Stage):
    """With some `probability`, drops all but the least likely of the tokens above `threshold`."""

    probability: Annotated[float, probability]
    threshold: Annotated[float, probability] = 0.1
    min_keep: Annotated[int, Integer()] = 0


@dataclass(frozen=True)
class Temperature(Stage):
    """Divides the logits. With a `spread`, the divisor moves that far either way with the entropy."""

    temperature: Annotated[float, non_negative]
    spread: Annotated[float, non_negative] = 0.0
    exponent: Annotated[float, non_negative] = 1.0


@dataclass(frozen=True)
class Infill(Stage):
    """For filling in the middle: merges tokens with a common prefix, and prefers to stop.

    It must follow a `TopK` of at most 1,024.
    """

    vocab: Annotated[Vocab, _vocab] = field(repr=False)


@dataclass(frozen=True)
class Grammar(Stage):
    """Keeps the tokens that a GBNF grammar allows: at once, or from the first of its `triggers`."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    text: Annotated[str, grammar_text]
    root: Annotated[str, grammar_text] = "root"
    triggers: Annotated[Sequence[str], checks.texts] = ()


@dataclass(frozen=True)
class Greedy(Stage):
    """Picks the likeliest token."""


@dataclass(frozen=True)
class Dist(Stage):
    """Draws a token by its probability. A Sampler ends with this unless told otherwise."""


@dataclass(frozen=True)
class Mirostat(Stage):
    """Draws so that the surprise stays near `tau`, estimating from the `m` likeliest tokens."""

    vocab: Annotated[Vocab, _vocab] = field(repr=False)
    tau: Annotated[float, non_negative] = 5.0
    eta: Annotated[float, non_negative] = 0.1
    m: Annotated[int, Integer(2)] = 100


@dataclass(frozen=True)
class MirostatV2(Stage):
    """Draws so that the surprise stays near `tau`."""

    tau: Annotated[float, non_negative] = 5.0
    eta: Annotated[float, non_negative] = 0.1


@dataclass(frozen=True)
class AdaptiveP(Stage):
    """Draws tokens whose probability is, on average, near `target`."""

    target: Annotated[float, probability]
    decay: Annotated[float, Number(0, 0.99)] = 0.9


PICKERS = (Greedy, Dist, Mirostat, MirostatV2, AdaptiveP)
