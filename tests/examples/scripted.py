"""Makes a tiny model say what a test needs, through the real engine."""

import re

from pyllama.llm.runner import Runner


def spell(vocab, text):
    """Markers as their tokens, all else a byte at a time, and then the end token."""
    markers = {vocab.piece(t, special=True).decode(): t for t in vocab.user_defined_tokens}
    tokens = []
    for part in re.split(r"(<[^>]+>)", text):
        tokens += [markers[part]] if part in markers else [3 + byte for byte in part.encode()]
    return [*tokens, vocab.eos]


def scripted(*texts, before_token=lambda request, index: None):
    """A stand-in for `Runner.start` that only adds a sampler, which writes each text in turn."""
    requests, start = enumerate(texts), Runner.start

    def stream(runner, prepare, messages, options):
        request, text = next(requests)
        tokens = spell(runner.model.vocab, text)

        def say(logits, history):
            before_token(request, len(history))
            logits[tokens[len(history)]] = 1000

        return start(runner, prepare, messages, options.updated({"sampler": say}))

    return stream
