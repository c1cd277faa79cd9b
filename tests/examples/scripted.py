"""Makes a tiny model say what a test needs, through the real engine."""

from chat.formats import says

from pyllama.llm.runner import Runner


def scripted(*texts, before_token=lambda request, index: None):
    """A stand-in for `Runner.start` that only adds a sampler, which writes each text in turn."""
    requests, start = enumerate(texts), Runner.start

    def stream(runner, prepare, messages, options):
        request, text = next(requests)
        write = says(runner, text)

        def say(logits, history):
            before_token(request, len(history))
            write(logits, history)

        return start(runner, prepare, messages, options.updated({"sampler": say}))

    return stream
