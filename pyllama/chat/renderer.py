"""Renders a chat request into a prompt, and learns the markup in which the reply will come."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from pyllama.chat.guard import Guard
from pyllama.chat.markup import Markup
from pyllama.chat.media_parts import Places
from pyllama.chat.messages import map_strings
from pyllama.chat.prompt import Encoder, Prompt
from pyllama.chat.reshaping import reshaped
from pyllama.chat.schema_forms import narrowed, rewritten
from pyllama.chat.templates import Template, TemplateInfo, has_calls
from pyllama.chat.tools import with_parameters
from pyllama.core.media import Media
from pyllama.core.model import ModelFile
from pyllama.core.projector import Projection, Projector
from pyllama.core.template import Inputs, Rendering
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

Text = TypeVar("Text", str, list[str])
_CHAINED_RULE, _LONGEST_CHAIN = "-rest ::=", 64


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
        self._for_tools = Template(model.vocab, for_tools) if for_tools else self._plain

    @cached_property
    def encoder(self) -> Encoder:
        templates = (
            {self._plain, self._for_tools.with_calls} if self._vocab.user_defined_tokens else ()
        )
        texts = [text for template in templates for text in (template.source, *template.samples())]
        return Encoder(self._vocab, self._n_ctx, "\n".join(texts))

    def template_for(self, inputs: Inputs) -> Template:
        return self._for_tools.with_calls if inputs.tools or has_calls(inputs) else self._plain

    def render(self, inputs: Inputs) -> Rendered:
        template, encoder = self.template_for(inputs), self.encoder
        places = Places(inputs.messages)
        inputs = template.describing_tools(inputs._replace(messages=places.messages))
        data = [list(inputs.messages), list(inputs.tools), inputs.variables]
        flat = json.dumps(data, ensure_ascii=False)
        encoder.require_plausible(len(flat))
        steps = template.steps_for(inputs)

        def apply(messages: Any, tools: Any, variables: Any) -> Rendering:
            messages = reshaped(messages, steps)
            return template.apply(
                inputs._replace(messages=messages, tools=tools, variables=variables)
            )

        guard = Guard(encoder.markers, flat)
        rendering = apply(*(guarded := map_strings(data, guard.hiding)))
        if guard.has_hidden_raw and not guard.sees_new_markers(rendering.parts):
            # Templates look for markers too, as to drop earlier reasoning.
            rendering = apply(*(guarded := map_strings(data, guard.sparing_raw)))
            parts = [(text, False) for text, _ in rendering.parts]
        else:
            parts = rendering.parts
        if not inputs.opens_reply:
            parts = _without_end(parts, len(rendering.generation_prompt))
        pieces = guard.pieces(parts)
        if places:
            prompt = self._with_media(places.split(pieces), partial(encoder.pieces, special=True))
        else:
            prompt = Prompt("".join(pieces), encoder.with_bos(encoder.pieces(pieces, special=True)))
        # Sentinels must not reach a tool's grammar, nor the text that the parser expects first.
        reaches_syntax = guarded[1] != data[1] or (inputs.continues and guarded != data)
        syntax = apply(*data) if reaches_syntax else rendering
        if syntax.grammar.count(_CHAINED_RULE) > _LONGEST_CHAIN:
            tools = with_parameters(inputs.tools, partial(rewritten, change=narrowed))
            syntax = apply(data[0], tools, data[2])
        return Rendered(replace(prompt, _syntax=syntax) if inputs.opens_reply else prompt, syntax)

    def joined(self, parts: Sequence[str | Media]) -> Prompt:
        """Text and media with no template around them."""
        return self._with_media(parts, self.encoder.part)

    @property
    def info(self) -> TemplateInfo | None:
        """Tools are those of the template that would render them."""
        try:
            plain, calling = self._plain.info, self._for_tools.with_calls.info
        except (UnsupportedError, InvalidArgumentError):
            return None
        return replace(
            plain,
            tools=calling.tools,
            tool_calls=calling.tool_calls,
            parallel_tool_calls=calling.parallel_tool_calls,
        )

    def project(self, media: Media) -> Projection:
        return self.projector().project(media, self._n_ctx)

    def _with_media(
        self, runs: Sequence[Text | Media], encode: Callable[[Text], list[int]]
    ) -> Prompt:
        text, spans = "", []
        tokens: list[int] = []
        for index, run in enumerate(runs):
            if not isinstance(run, Media):
                text += "".join(run)
                tokens += encode(run)
                tokens = tokens if index else self.encoder.with_bos(tokens)
                continue
            tokens = tokens if index else self.encoder.with_bos([])
            if (held := len(tokens)) > self._n_ctx:  # before any more is encoded
                message = f"the prompt is at least {held:,} tokens, and n_ctx is {self._n_ctx}"
                raise ContextFullError(message, held, self._n_ctx)
            projection = self.project(run)
            spans += [span._replace(start=held + span.start) for span in projection.spans]
            text, tokens = text + repr(run), tokens + projection.tokens
        return Prompt(text, tokens, spans, self.projector() if spans else None)

    def markup(self, inputs: Inputs, syntax: Rendering, last_thought: str = "") -> Markup:
        inputs = inputs._replace(messages=Places(inputs.messages).messages)
        return Markup(
            self.template_for(inputs), self.encoder, self._vocab, inputs, syntax, last_thought
        )


def _without_end(parts: list[tuple[str, bool]], length: int) -> list[tuple[str, bool]]:
    while length and parts:
        text, is_input = parts.pop()
        if len(text) > length:
            return [*parts, (text[:-length], is_input)]
        length -= len(text)
    return parts
