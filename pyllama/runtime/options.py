"""The options of a generation, and the sampler that they describe."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pyllama import _checks
from pyllama._checks import Choice, Integer, Number, boolean
from pyllama.core import stages
from pyllama.core.adapters import Adapters, scaled
from pyllama.core.grammar import grammar_text
from pyllama.core.sampler import Function, Sampler, check_seed
from pyllama.core.stages import Stage, non_negative, probability, window
from pyllama.core.vocab import Vocab
from pyllama.errors import InvalidArgumentError
from pyllama.runtime.triggers import Trigger, trigger_list

CONSTRAINTS = ("schema", "regex", "choices", "grammar")
MAX_TOP_LOGPROBS = 1000
MAX_STOPS = 256
MAX_STOP_BYTES = 1024


def _stops(name: str, value: Any) -> tuple[bytes, ...]:
    stops = tuple(text.encode() for text in _checks.texts(name, value))
    if len(stops) > MAX_STOPS or max(map(len, stops), default=0) > MAX_STOP_BYTES:
        raise InvalidArgumentError(
            f"{name} takes at most {MAX_STOPS} strings, of at most {MAX_STOP_BYTES} bytes each"
        )
    return stops


def _regex(name: str, value: Any) -> str:
    return _checks.bounded(name, _checks.text(name, value))


def _choices(name: str, value: Any) -> tuple[str, ...]:
    choices = _checks.texts(name, _checks.items(name, value, "a list of strings"))
    if not _checks.bounded(name, "".join(choices)):
        raise InvalidArgumentError(f"{name} is empty")
    return choices


def _logprobs(name: str, value: Any) -> int | None:
    if isinstance(value, bool):
        return 0 if value else None
    return _checks.integer(name, value, 0, MAX_TOP_LOGPROBS)


def _shown(name: str, value: Any) -> bool | tuple[str, ...]:
    return value if isinstance(value, bool) else _checks.texts(name, value)


def _sampler(name: str, value: Any) -> Sampler | Function:
    if not (isinstance(value, Sampler) or callable(value)):
        raise _checks.invalid(name, "a Sampler, or a function of logits and history", value)
    return value  # type: ignore[no-any-return]


class GenerationOptions(TypedDict, total=False):
    """docs/sampling.md and docs/generation.md say what each does."""

    max_tokens: Annotated[int | None, Integer()]
    stop: Annotated[str | Sequence[str] | None, _stops]
    ignore_eos: Annotated[bool, boolean]
    logprobs: Annotated[int | None, _logprobs]
    context_shift: Annotated[bool | None, boolean]
    keep_tokens: Annotated[int | None, Integer()]
    max_draft: Annotated[int | None, Integer()]
    show_tokens: Annotated[bool | Sequence[str] | None, _shown]
    cache: Annotated[bool, boolean]
    adapters: Annotated[Adapters | None, scaled]
    regex: Annotated[str | None, _regex]
    choices: Annotated[Sequence[str] | None, _choices]
    grammar: Annotated[str | None, grammar_text]
    grammar_triggers: Annotated[Trigger | Sequence[Trigger] | None, trigger_list]
    seed: Annotated[int | None, check_seed]
    sampler: Annotated[Sampler | Function | None, _sampler]
    logit_bias: Annotated[Mapping[int, float] | None, stages.token_biases]
    temperature: Annotated[float | None, non_negative]
    top_k: Annotated[int | None, Integer()]
    top_p: Annotated[float | None, probability]
    min_p: Annotated[float | None, probability]
    typical_p: Annotated[float, probability]
    top_n_sigma: Annotated[float, non_negative]
    xtc_probability: Annotated[float, probability]
    xtc_threshold: Annotated[float, probability]
    dynatemp_range: Annotated[float, non_negative]
    dynatemp_exponent: Annotated[float, non_negative]
    repeat_penalty: Annotated[float, stages.repeat_factor]
    frequency_penalty: Annotated[float, stages.penalty]
    presence_penalty: Annotated[float, stages.penalty]
    penalty_last_n: Annotated[int, window]
    dry_multiplier: Annotated[float, non_negative]
    dry_base: Annotated[float, Number(1, 1e6)]
    dry_allowed_length: Annotated[int, window]
    dry_penalty_last_n: Annotated[int, window]
    dry_sequence_breakers: Annotated[Sequence[str], stages.breaker_texts]
    mirostat: Annotated[Literal[0, 1, 2], Choice({0: 0, 1: 1, 2: 2})]
    mirostat_tau: Annotated[float, non_negative]
    mirostat_eta: Annotated[float, non_negative]
    adaptive_target: Annotated[float, probability]
    adaptive_decay: Annotated[float, Number(0, 0.99)]


_UPSTREAM_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_TRUNCATIONS = ("top_k", "top_p", "min_p")
_RECOMMENDED = {  # option: its key under general.sampling
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    **{
        name: name for name in (*_TRUNCATIONS, "xtc_probability", "xtc_threshold", "penalty_last_n")
    },
    **{name: name for name in ("mirostat", "mirostat_tau", "mirostat_eta")},
}


def defaults_for(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The file's recommendations, where they make sense, over upstream's defaults."""
    defaults: dict[str, Any] = dict(_UPSTREAM_DEFAULTS)
    for name, key in _RECOMMENDED.items():
        value = metadata.get(f"general.sampling.{key}")
        off = name == "top_k" and value == -1
        with contextlib.suppress(InvalidArgumentError):
            defaults |= _checks.checked({name: 0 if off else value}, GenerationOptions)
    return defaults


def make_sampler(given: Mapping[str, Any], defaults: Mapping[str, Any], vocab: Vocab) -> Sampler:
    """A new sampler for one request. A user's own Sampler takes the place of the defaults."""
    custom, seed = given.get("sampler"), given.get("seed")
    own: list[Stage | Function] = [] if custom is None else [custom]
    if isinstance(custom, Sampler):
        own, defaults = list(custom.stages), {}
        seed = custom.seed if seed is None else seed
    options = {**defaults, **given}
    if options.get("mirostat"):  # it truncates by itself
        options = {k: v for k, v in options.items() if k in given or k not in _TRUNCATIONS}

    pickers = list(_pickers(options, vocab))
    if own and isinstance(own[-1], Stage) and own[-1]._selects:
        pickers.append(own.pop())  # type: ignore[arg-type]
    filters = list(_filters(options))
    # These never drop the best token, so at a temperature of 0 only that one matters.
    if options.get("temperature") == 0 and not pickers and all(map(_keeps_the_best, filters)):
        filters, pickers = [], [stages.Greedy()]
    sampler = Sampler(*_edits(options, vocab), *own, *filters, *pickers, seed=seed)
    if sampler._smallest_vocabulary > len(vocab):
        token = sampler._smallest_vocabulary - 1
        raise _checks.invalid("a biased token", f"from 0 to {len(vocab) - 1}", token)
    if sampler._vocab is not None and len(sampler._vocab) != len(vocab):
        raise InvalidArgumentError("the sampler was made for another model's vocabulary")
    return sampler


def _keeps_the_best(stage: Stage) -> bool:
    varies = isinstance(stage, stages.Temperature) and stage.spread
    return not (varies or isinstance(stage, stages.Typical | stages.Xtc))


def _pick(options: Mapping[str, Any], **names: str) -> dict[str, Any]:
    """A stage's arguments, from those of the named options that are set."""
    return {argument: options[name] for argument, name in names.items() if name in options}


def _edits(options: Mapping[str, Any], vocab: Vocab) -> Iterator[Stage]:
    banned = vocab.suppressed_tokens | (vocab.end_tokens if options.get("ignore_eos") else set())
    if biases := {**options.get("logit_bias", {}), **dict.fromkeys(banned, -math.inf)}:
        yield stages.LogitBias(biases)
    amounts = _pick(
        options, repeat="repeat_penalty", frequency="frequency_penalty", presence="presence_penalty"
    )
    if stages.Penalties(**amounts) != stages.Penalties():
        yield stages.Penalties(**amounts, **_pick(options, last_n="penalty_last_n"))
    if options.get("dry_multiplier"):
        settings = _pick(
            options,
            base="dry_base",
            allowed_length="dry_allowed_length",
            last_n="dry_penalty_last_n",
            breakers="dry_sequence_breakers",
        )
        yield stages.Dry(vocab, options["dry_multiplier"], **settings)


def _filters(options: Mapping[str, Any]) -> Iterator[Stage]:
    """In upstream's order."""
    if options.get("top_n_sigma"):
        yield stages.TopNSigma(options["top_n_sigma"])
    if options.get("top_k"):
        yield stages.TopK(options["top_k"])
    if options.get("typical_p", 1) < 1:
        yield stages.Typical(options["typical_p"])
    if options.get("top_p", 1) < 1:
        yield stages.TopP(options["top_p"])
    if options.get("min_p"):
        yield stages.MinP(options["min_p"])
    if options.get("xtc_probability"):
        yield stages.Xtc(options["xtc_probability"], **_pick(options, threshold="xtc_threshold"))
    if "temperature" in options or "dynatemp_range" in options:
        dynamic = _pick(options, spread="dynatemp_range", exponent="dynatemp_exponent")
        yield stages.Temperature(options.get("temperature", 1.0), **dynamic)


def _pickers(options: Mapping[str, Any], vocab: Vocab) -> Iterator[Stage]:
    rates = _pick(options, tau="mirostat_tau", eta="mirostat_eta")
    if options.get("mirostat") == 1:
        yield stages.Mirostat(vocab, **rates)
    if options.get("mirostat") == 2:
        yield stages.MirostatV2(**rates)
    if "adaptive_target" in options:
        yield stages.AdaptiveP(options["adaptive_target"], **_pick(options, decay="adaptive_decay"))
