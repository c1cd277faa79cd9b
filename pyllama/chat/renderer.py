"""Renders messages with a model's chat template."""

import contextlib
import json
from functools import cached_property

from pyllama.chat import messages as chat_messages
from pyllama.chat.markers import sentinel_for
from pyllama.chat.messages import Message
from pyllama.chat.prompt import Encoder, Prompt, Raw
from pyllama.core.model import ModelFile
from pyllama.core.template import CompiledTemplate
from pyllama.errors import EngineError, InvalidArgumentError, UnsupportedError

_PROBES = [
    [{"role": role, "content": "x"} for role in roles]
    for roles in (("system", "user"), ("user", "assistant", "user"))
]


class Renderer:
    def __init__(self, model: ModelFile, n_ctx: int, template: str | None) -> None:
        self._vocab = model.vocab
        self._n_ctx = n_ctx
        self._source = template or model.metadata.get("tokenizer.chat_template")

    @cached_property
    def encoder(self) -> Encoder:
        """Templates may build a marker from a role, so their output counts as well as their source."""
        texts = [str(self._source or "")]
        for probe in _PROBES if self._vocab.user_defined_tokens else ():
            with contextlib.suppress(UnsupportedError, EngineError):
                texts.append(self._template.render(probe))
        return Encoder(self._vocab, self._n_ctx, "\n".join(texts))

    def render(self, messages: list[Message]) -> Prompt:
        template, markers = self._template, self.encoder.markers
        flat = json.dumps(messages, ensure_ascii=False)
        self.encoder.require_plausible(len(flat))
        sentinel = sentinel_for(flat)
        guarded = chat_messages.map_strings(
            messages, lambda text: text if isinstance(text, Raw) else markers.guard(text, sentinel)
        )
        try:
            pieces = markers.unguard(template.render(guarded), sentinel)
        except EngineError as error:
            raise InvalidArgumentError(f"the chat template refused the messages: {error}") from None
        return Prompt(
            "".join(pieces), self.encoder.with_bos(self.encoder.pieces(pieces, special=True))
        )

    @cached_property
    def _template(self) -> CompiledTemplate:
        if not self._source or not isinstance(self._source, str):
            raise UnsupportedError(
                "this model has no chat template: pass template= to LLM, or use complete()"
            )
        try:
            return CompiledTemplate(self._vocab, self._source)
        except EngineError as error:
            raise UnsupportedError(f"the chat template does not compile: {error}") from None
