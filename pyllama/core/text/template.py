"""A chat template, compiled by upstream's Jinja engine."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pyllama.capi import _native, ffi, lib
from pyllama.core.native import engine
from pyllama.core.text.vocab import Vocab, model_of, text_pointer

Rendering = _native.Rendering


class Inputs(NamedTuple):
    """JSON-like data, in the shapes of OpenAI's API."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str = "auto"
    parallel_tool_calls: bool = False
    thinking: bool = True
    continues: bool = False
    variables: Mapping[str, Any] = {}
    opens_reply: bool = True
    now: datetime | None = None


def built_in_names() -> list[str]:
    names = ffi.new("const char *[]", lib.llama_chat_builtin_templates(ffi.NULL, 0))
    lib.llama_chat_builtin_templates(names, len(names))
    return [engine.string(name) for name in names]


class CompiledTemplate:
    def __init__(self, vocab: Vocab, source: str) -> None:
        """`source` is Jinja, or a built-in name."""
        self._vocab = vocab
        self.is_jinja = source == "chatml" or source not in built_in_names()
        bos, eos = (
            "" if token is None else vocab.decode([token], special=True)
            for token in (vocab.bos, vocab.eos)
        )
        with model_of(vocab).lock:
            self._native = _native.Template(engine.address(text_pointer(vocab)), source, bos, eos)
        abilities = json.loads(self._native.abilities())
        self.calls_tools: bool = self.is_jinja and abilities["supports_tool_calls"]
        self.calls_in_parallel: bool = abilities["supports_parallel_tool_calls"]
        self.has_system_role: bool = abilities["supports_system_role"]

    def apply(self, inputs: Inputs) -> Rendering:
        variables = {name: json.dumps(value) for name, value in inputs.variables.items()}
        with model_of(self._vocab).lock:
            _ = self._vocab.handle
            return self._native.apply(
                json.dumps(inputs.messages),
                json.dumps(inputs.tools),
                inputs.tool_choice,
                inputs.parallel_tool_calls,
                inputs.thinking,
                inputs.continues,
                self.is_jinja,
                variables,
            )
