"""Perplexity: of a whole text, or over windows as llama.cpp's `llama-perplexity` takes it."""

import math
from collections.abc import Callable

from pyllama._base import checks
from pyllama._base.progress import Report
from pyllama.chat.prompt import PromptLike, Raw
from pyllama.chat.renderer import Renderer
from pyllama.errors import InvalidArgumentError
from pyllama.llm.keywords import CacheOptions
from pyllama.llm.results import Score

Scorer = Callable[[list[list[int]], int, CacheOptions], list[Score]]

_SMALLEST_WINDOW = 3  # a smaller one has no token to score
_LARGEST_EXPONENT = 700  # e to a much larger one is no float


def of_text(
    text: PromptLike,
    window: int | None,
    options: CacheOptions,
    renderer: Renderer,
    score: Scorer,
    report: Report,
) -> float:
    n_ctx, vocab = renderer.traits.positions, renderer.model.vocab
    size = n_ctx if window is None else checks.integer("window", window, _SMALLEST_WINDOW, n_ctx)
    tokens = _tokens(text, renderer)
    if window is None and len(tokens) <= n_ctx:
        whole = renderer.tokenizer.prompt(text) if isinstance(text, str) else tokens
        if len(whole) <= n_ctx:
            [(logprob, each)] = score([whole], 1, options)
            report(1.0)
            return _from_mean(logprob / len(each))
        tokens = whole
    if not (starts := range(0, len(tokens) - size + 1, size)):
        raise InvalidArgumentError(f"the text has {len(tokens)} tokens, and window is {size}")

    # No window is the start of another, so they would only push other prompts out of the cache.
    options = options | {"cache": bool(options.get("cache"))}
    lead = [vocab.bos] if vocab.adds_bos and vocab.bos is not None else []
    total, count, together = 0.0, 0, renderer.traits.n_seq
    for first in range(0, len(starts), together):
        group = starts[first : first + together]
        windows = [lead + tokens[start + len(lead) : start + size] for start in group]
        for logprob, each in score(windows, size // 2 + 1, options):
            total, count = total + logprob, count + len(each)
        report((first + len(group)) / len(starts))
    return _from_mean(total / count)


def _tokens(text: PromptLike, renderer: Renderer) -> list[int]:
    """A prompt's text is bounded, and is cut inside whatever looks like markup. A corpus is neither."""
    if not isinstance(text, str):
        return renderer.tokenizer.prompt(text)
    vocab, is_raw = renderer.model.vocab, isinstance(text, Raw)
    return renderer.tokenizer.with_bos(vocab.encode(text, add_special=False, parse_special=is_raw))


def _from_mean(logprob: float) -> float:
    return math.exp(min(-logprob, _LARGEST_EXPONENT))
