"""Renders a chat request into a prompt, and learns the markup in which the reply will come."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from pyllama.chat.markers import sentinel_for
from pyllama.chat.markup import Markup
from pyllama.chat.media_parts import Places
from pyllama.chat.messages import map_strings
from pyllama.chat.prompt import Encoder, Prompt, Raw
from pyllama.chat.templates import Template
from pyllama.core.media import Media
from pyllama.core.model import ModelFile
from pyllama.core.projector import Projection, Projector
from pyllama.core.template import Inputs, Rendering
from pyllama.errors import ContextFullError, UnsupportedError


class Rendered(NamedTuple):
    prompt: Prompt
    syntax: Rendering
    """The grammar, markup and parser of the reply."""


class Renderer:
    def __init__(
        self, model: ModelFile, n_ctx: int, source: str | None, projector: Callable[[], Projector]
    ) -> None:
        self.projector = projector
        self._vocab = model.vocab
        self._n_ctx = n_ctx
        own = model.metadata.get("tokenizer.chat_template")
        for_tools = None if source else model.metadata.get("tokenizer.chat_template.tool_use")
        self._plain = Template(model.vocab, source or own or for_tools)
        self._with_tools = Template(model.vocab, for_tools) if for_tools else self._plain

    @cached_property
    def encoder(self) -> Encoder:
        templates = {self._plain, self._with_tools} if self._vocab.user_defined_tokens else ()
        texts = [text for template in templates for text in (template.source, *template.samples())]
        return Encoder(self._vocab, self._n_ctx, "\n".join(texts))

    def template_for(self, inputs: Inputs) -> Template:
        uses_tools = inputs.tools or any("tool_calls" in message for message in inputs.messages)
        return self._with_tools if uses_tools else self._plain

    def render(self, inputs: Inputs) -> Rendered:
        template, encoder = self.template_for(inputs), self.encoder
        places = Places(inputs.messages)
        inputs = template.showing(inputs._replace(messages=places.messages))
        data = [list(inputs.messages), list(inputs.tools), inputs.variables]
        flat = json.dumps(data, ensure_ascii=False)
        encoder.require_plausible(len(flat))
        sentinel, raw = sentinel_for(flat), []

        def guard(text: str) -> str:
            if isinstance(text, Raw):
                raw.append(text)
                return text
            return encoder.markers.guard(text, sentinel)

        messages, tools, variables = guarded = map_strings(data, guard)
        rendering = template.apply(
            inputs._replace(messages=messages, tools=tools, variables=variables)
        )
        parts = [(text, is_input and not raw) for text, is_input in rendering.parts]
        pieces = encoder.markers.unguard(parts, sentinel)
        if places:
            prompt = self._with_media(places.split(pieces))
        else:
            prompt = Prompt("".join(pieces), encoder.with_bos(encoder.pieces(pieces, special=True)))
        if len(inputs.messages) == 1 and inputs.messages[0]["role"] == "system":
            _require_in(prompt, inputs)
        # Sentinels must not reach a tool's grammar, nor the text that the parser expects first.
        reaches_syntax = guarded[1] != data[1] or (inputs.continues and guarded != data)
        return Rendered(prompt, template.apply(inputs) if reaches_syntax else rendering)

    def project(self, media: Media) -> Projection:
        return self.projector().project(media, self._n_ctx)

    def _with_media(self, runs: list[list[str] | Media]) -> Prompt:
        text, spans = "", []
        tokens: list[int] = []
        for index, run in enumerate(runs):
            if isinstance(run, list):
                text += "".join(run)
                tokens += self.encoder.pieces(run, special=True)
                tokens = tokens if index else self.encoder.with_bos(tokens)
                continue
            if (held := len(tokens)) > self._n_ctx:  # before any more is encoded
                message = f"the prompt is at least {held:,} tokens, and n_ctx is {self._n_ctx}"
                raise ContextFullError(message, held, self._n_ctx)
            projection = self.project(run)
            spans += [span._replace(start=held + span.start) for span in projection.spans]
            text, tokens = text + repr(run), tokens + projection.tokens
        return Prompt(text, tokens, spans, self.projector())

    def markup(self, inputs: Inputs, syntax: Rendering) -> Markup:
        inputs = inputs._replace(messages=Places(inputs.messages).messages)
        return Markup(self.template_for(inputs), self.encoder, self._vocab, inputs, syntax)


def _require_in(prompt: Prompt, inputs: Inputs) -> None:
    """With no system role, upstream puts the text into the next message, or drops it."""
    content = inputs.messages[0]["content"]
    if isinstance(content, str) and content.strip() not in prompt.text:
        raise UnsupportedError("this chat template cannot show a system message on its own")
