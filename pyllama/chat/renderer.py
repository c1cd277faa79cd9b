"""Renders a chat request into a prompt, and learns the markup in which the reply will come."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pyllama._base import checks
from pyllama.chat.guard import Guard
from pyllama.chat.inputs import Presentation, inputs_for
from pyllama.chat.markup import Markup
from pyllama.chat.media_parts import Placeholders
from pyllama.chat.messages import Message, map_strings
from pyllama.chat.prompt import Projected, Prompt, PromptLike, PromptTokenizer, projected
from pyllama.chat.reshaping import reshaped
from pyllama.chat.templates import Template, TemplateInfo, has_calls
from pyllama.chat.tools import Tool
from pyllama.core.context.traits import Traits
from pyllama.core.media.media import Media
from pyllama.core.media.projector import Projection, Projector
from pyllama.core.model.model import ModelFile
from pyllama.core.text.framing import enclosure_of
from pyllama.core.text.template import Inputs, Rendering
from pyllama.errors import ContextFullError, InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    from pyllama.chat.calls.compiling import CallCompiler
    from pyllama.runtime.constraints.guidance import Compiler

Text = TypeVar("Text", str, list[str])


class Rendered(NamedTuple):
    prompt: Prompt
    syntax: Rendering
    """The grammar, markup and parser of the reply."""


class Renderer:
    def __init__(
        self,
        model: ModelFile,
        traits: Traits,
        source: str | None,
        projector: Callable[[], Projector],
    ) -> None:
        """For one chat template, since that decides which tokens are markers."""
        self.model, self.traits, self.projector = model, traits, projector
        self._vocab, self._n_ctx = model.vocab, traits.positions
        own = model.metadata.get("tokenizer.chat_template")
        for_tools = None if source else model.metadata.get("tokenizer.chat_template.tool_use")
        self._plain = Template(model.vocab, source or own or for_tools)
        self._for_tools = Template(model.vocab, for_tools) if for_tools else self._plain

    @cached_property
    def tokenizer(self) -> PromptTokenizer:
        templates = (
            {self._plain, self._for_tools.with_calls} if self._vocab.user_defined_tokens else ()
        )
        texts = [text for template in templates for text in (template.source, *template.samples())]
        return PromptTokenizer(self._vocab, self._n_ctx, "\n".join(texts))

    @cached_property
    def compiler(self) -> "Compiler":
        from pyllama.runtime.constraints.guidance import Compiler  # slow to import

        return Compiler(self._vocab, self.tokenizer.spell, self.tokenizer.marker_tokens)

    @cached_property
    def call_compiler(self) -> "CallCompiler":
        from pyllama.chat.calls.compiling import CallCompiler  # slow to import

        return CallCompiler(self._vocab, self.tokenizer, self.compiler)

    def inputs(
        self,
        messages: list[Message],
        tools: Mapping[str, Tool],
        options: Presentation,
        schema: object,
    ) -> Inputs:
        inputs = inputs_for(messages, tools, options, schema)
        if inputs.tools and not self.template_for(inputs).compiled.calls_in_parallel:
            if options.parallel_tool_calls:
                raise UnsupportedError("this chat template cannot show parallel tool calls")
            return inputs._replace(parallel_tool_calls=False)
        return inputs

    def template_for(self, inputs: Inputs) -> Template:
        return self._for_tools.with_calls if inputs.tools or has_calls(inputs) else self._plain

    def render(self, inputs: Inputs, salt: str | None = "") -> Rendered:
        template, tokenizer = self.template_for(inputs), self.tokenizer
        places = Placeholders(inputs.messages)
        inputs = template.describing_tools(inputs._replace(messages=places.messages))
        data = [list(inputs.messages), list(inputs.tools), inputs.variables]
        flat = json.dumps(data, ensure_ascii=False)
        tokenizer.require_plausible(len(flat))
        steps = template.steps_for(inputs)

        def apply(messages: Any, tools: Any, variables: Any) -> Rendering:
            messages = reshaped(messages, steps)
            return template.apply(
                inputs._replace(messages=messages, tools=tools, variables=variables)
            )

        guard = Guard(tokenizer.markers, flat)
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
            prompt = self._with_media(
                places.split(pieces), partial(tokenizer.pieces, special=True), salt
            )
        else:
            prompt = Prompt(
                "".join(pieces), tokenizer.with_bos(tokenizer.pieces(pieces, special=True))
            )
        # Sentinels must not reach a tool's grammar, nor the text that the parser expects first.
        reaches_syntax = guarded[1] != data[1] or (inputs.continues and guarded != data)
        syntax = apply(*data) if reaches_syntax else rendering
        return Rendered(replace(prompt, _syntax=syntax) if inputs.opens_reply else prompt, syntax)

    def tokenized(self, prompt: PromptLike, salt: str | None = "") -> Prompt:
        """With no template, and with a list of tokens that is the caller's to change."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            closing = enclosure_of(self._vocab).closing if self.traits.has_encoder else []
            return Prompt(prompt, [*tokenizer.prompt(prompt), *closing])
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | Media):
            for part in (part for part in prompt if not isinstance(part, str | Media)):
                raise checks.invalid(
                    "each part of a prompt", "a str, an Image, an Audio or a Video", part
                )
            return self._with_media(prompt, tokenizer.part, salt)
        if not isinstance(prompt, Prompt):
            return Prompt("", tokenizer.prompt(prompt))
        spans, projector = projected(prompt)
        if spans and projector is not self.projector():
            raise InvalidArgumentError(
                "this Prompt's media were rendered by another LLM or projector"
            )
        return replace(prompt, tokens=(tokenizer.with_media if spans else tokenizer.prompt)(prompt))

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

    def project(self, media: Media, salt: str | None = "") -> Projection:
        return self.projector().project(media, self._n_ctx, salt)

    def _with_media(
        self, runs: Sequence[Text | Media], encode: Callable[[Text], list[int]], salt: str | None
    ) -> Prompt:
        text, spans = "", []
        tokens: list[int] = []
        for index, run in enumerate(runs):
            if not isinstance(run, Media):
                text += "".join(run)
                tokens += encode(run)
                tokens = tokens if index else self.tokenizer.with_bos(tokens)
                continue
            tokens = tokens if index else self.tokenizer.with_bos([])
            if (held := len(tokens)) > self._n_ctx:  # before any more is encoded
                message = f"the prompt is at least {held:,} tokens, and n_ctx is {self._n_ctx}"
                raise ContextFullError(message, held, self._n_ctx)
            projection = self.project(run, salt)
            spans += [span._replace(start=held + span.start) for span in projection.spans]
            text, tokens = text + repr(run), tokens + projection.tokens
        return Prompt(text, tokens, Projected(spans, self.projector() if spans else None))

    def markup(self, inputs: Inputs, syntax: Rendering, last_thought: str = "") -> Markup:
        inputs = inputs._replace(messages=Placeholders(inputs.messages).messages)
        template = self.template_for(inputs)
        return Markup(
            template, self.tokenizer, template.describing_tools(inputs), syntax, last_thought
        )


def _without_end(parts: list[tuple[str, bool]], length: int) -> list[tuple[str, bool]]:
    while length and parts:
        text, is_input = parts.pop()
        if len(text) > length:
            return [*parts, (text[:-length], is_input)]
        length -= len(text)
    return parts
