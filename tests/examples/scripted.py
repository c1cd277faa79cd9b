"""Makes a tiny model say what a test needs, through the real engine."""

import re

import pyllama as pl


def spell(vocab, text):
    """Markers as their tokens, all else a byte at a time, and then the end token."""
    markers = {vocab.piece(t, special=True).decode(): t for t in vocab.user_defined_tokens}
    tokens = []
    for part in re.split(r"(<[^>]+>)", text):
        tokens += [markers[part]] if part in markers else [3 + byte for byte in part.encode()]
    return [*tokens, vocab.eos]


def scripted(*texts, before_token=lambda request, index: None):
    """A stand-in for `LLM.stream_chat` that only adds a sampler, which writes each text in turn."""
    requests, stream_chat = enumerate(texts), pl.LLM.stream_chat

    def stream(llm, messages, **options):
        request, text = next(requests)
        tokens = spell(llm.model.vocab, text)

        def say(logits, history):
            before_token(request, len(history))
            logits[tokens[len(history)]] = 1000

        return stream_chat(llm, messages, sampler=say, **options)

    return stream
