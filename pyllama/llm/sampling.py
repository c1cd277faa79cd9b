"""The stages that a request's sampling options describe."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Set

from pyllama._base import checks
from pyllama.core.sampling import stages
from pyllama.core.sampling.picker import Function, Picker
from pyllama.core.sampling.sampler import Sampler
from pyllama.core.sampling.stages import Stage
from pyllama.core.text.vocab import Vocab
from pyllama.errors import InvalidArgumentError
from pyllama.llm.keywords import SamplingOptions

_UPSTREAMS: SamplingOptions = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_NO_TRUNCATION: SamplingOptions = {"top_k": 0, "top_p": 1, "min_p": 0}
_SAME_KEY = (*_NO_TRUNCATION, "xtc_probability", "xtc_threshold", "penalty_last_n", "mirostat")
_RECOMMENDED = {  # option: its key under general.sampling
    "temperature": "temp",
    "repeat_penalty": "penalty_repeat",
    **{name: name for name in (*_SAME_KEY, "mirostat_tau", "mirostat_eta")},
}


def picker_for(
    given: SamplingOptions, metadata: Mapping[str, object], vocab: Vocab, *, banned: Set[int]
) -> Picker:
    custom, seed = given.get("sampler"), given.get("seed")
    own: list[Stage | Function]
    if isinstance(custom, Sampler):  # it takes the place of the defaults
        own, options, seed = list(custom.stages), given, custom.seed if seed is None else seed
    else:
        own, options = [custom] if custom else [], _recommended(metadata) | given
        if options.get("mirostat"):  # it truncates by itself
            options = options | _NO_TRUNCATION | given

    pickers: list[Stage | Function] = list(_pickers(options, vocab))
    if own and isinstance(own[-1], stages.PICKERS):
        pickers.append(own.pop())
    filters = list(_filters(options))
    # These never drop the best token, so at a temperature of 0 only that one matters.
    if options.get("temperature") == 0 and not pickers and all(map(_keeps_the_best, filters)):
        filters, pickers = [], [stages.Greedy()]
    picker = Picker([*_edits(options, vocab, banned), *own, *filters, *pickers], seed)
    if (token := picker.smallest_vocabulary - 1) >= len(vocab):
        raise checks.invalid("a biased token", f"from 0 to {len(vocab) - 1}", token)
    if picker.vocab is not None and len(picker.vocab) != len(vocab):
        raise InvalidArgumentError("the sampler was made for another model's vocabulary")
    return picker


def _recommended(metadata: Mapping[str, object]) -> SamplingOptions:
    """The file's, where they make sense, over upstream's defaults."""
    options = _UPSTREAMS
    for name, key in _RECOMMENDED.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            with contextlib.suppress(InvalidArgumentError):
                stated = {name: 0 if (name, value) == ("top_k", -1) else value}
                options = options | checks.checked(stated, SamplingOptions)
    return options


def _keeps_the_best(stage: Stage) -> bool:
    varies = isinstance(stage, stages.Temperature) and stage.spread
    return not (varies or isinstance(stage, stages.Typical | stages.Xtc))


def _edits(options: SamplingOptions, vocab: Vocab, banned: Set[int]) -> Iterator[Stage]:
    banned = vocab.suppressed_tokens | banned
    if biases := {**(options.get("logit_bias") or {}), **dict.fromkeys(banned, -math.inf)}:
        yield stages.LogitBias(biases)
    amounts = (
        options.get("repeat_penalty", 1),
        options.get("frequency_penalty", 0),
        options.get("presence_penalty", 0),
    )
    if amounts != (1, 0, 0):
        yield stages.Penalties(*amounts, options.get("penalty_last_n", stages.Penalties.last_n))
    if multiplier := options.get("dry_multiplier"):
        yield stages.Dry(
            vocab,
            multiplier,
            options.get("dry_base", stages.Dry.base),
            options.get("dry_allowed_length", stages.Dry.allowed_length),
            options.get("dry_penalty_last_n", stages.Dry.last_n),
            options.get("dry_sequence_breakers", stages.Dry.breakers),
        )


def _filters(options: SamplingOptions) -> Iterator[Stage]:
    """In upstream's order."""
    if sigmas := options.get("top_n_sigma"):
        yield stages.TopNSigma(sigmas)
    if count := options.get("top_k"):
        yield stages.TopK(count)
    if (typical := options.get("typical_p", 1)) < 1:
        yield stages.Typical(typical)
    if (top := options.get("top_p")) is not None and top < 1:
        yield stages.TopP(top)
    if least := options.get("min_p"):
        yield stages.MinP(least)
    if chance := options.get("xtc_probability"):
        yield stages.Xtc(chance, options.get("xtc_threshold", stages.Xtc.threshold))
    if (temperature := options.get("temperature")) is not None or "dynatemp_range" in options:
        dynamic = options.get("dynatemp_range", 0), options.get("dynatemp_exponent", 1)
        yield stages.Temperature(1 if temperature is None else temperature, *dynamic)


def _pickers(options: SamplingOptions, vocab: Vocab) -> Iterator[Stage]:
    tau = options.get("mirostat_tau", stages.Mirostat.tau)
    eta = options.get("mirostat_eta", stages.Mirostat.eta)
    if version := options.get("mirostat"):
        yield stages.Mirostat(vocab, tau, eta) if version == 1 else stages.MirostatV2(tau, eta)
    if (target := options.get("adaptive_target")) is not None:
        yield stages.AdaptiveP(target, options.get("adaptive_decay", stages.AdaptiveP.decay))
