"""Chat formats and handlers, each of which stands for a template and perhaps a projector."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyllama._base import checks
from pyllama.compat.llama_cpp.loading import downloaded
from pyllama.errors import UnsupportedError

OWN = "chat_template.default"


class Format(NamedTuple):
    template: str | None
    stops: Sequence[str] = ()
    """For a model in whose vocabulary the end of a turn is plain text."""
    stop_tokens: Sequence[int] | None = None
    opens_a_turn: bool = True


_CHATML = Format("chatml", ["<|im_end|>"])
_FORMATS = {
    "chatglm3": Format("chatglm3"),
    "chatml": _CHATML,
    "chatml-function-calling": _CHATML,
    "gemma": Format("gemma", ["<end_of_turn>"]),
    "llama-2": Format("llama2-sys"),
    "llama-3": Format("llama3", ["<|eot_id|>"]),
    "mistral-instruct": Format("mistral-v1"),
    "openchat": Format("openchat", ["<|end_of_turn|>"]),
    "qwen": _CHATML,
    "vicuna": Format("vicuna"),
    "zephyr": Format("zephyr"),
}


@dataclass
class Jinja2ChatFormatter:
    """The template's `eos_token` and `bos_token` are the model's, but this one ends a reply too."""

    template: str
    eos_token: str
    bos_token: str
    add_generation_prompt: bool = True
    stop_token_ids: Sequence[int] | None = None

    def to_chat_handler(self) -> "Jinja2ChatFormatter":
        return self


class MTMDChatHandler:
    """Names a projector. The template is the model's own."""

    fallback: str | None = None
    """The format of a file from before models carried their templates."""

    def __init__(
        self, clip_model_path: str | os.PathLike[str], verbose: bool = True, use_gpu: bool = True
    ) -> None:
        self.clip_model_path, self.use_gpu = clip_model_path, use_gpu

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> "MTMDChatHandler":
        return cls(downloaded(repo_id, filename, local_dir, cache_dir), **kwargs)


class Llava15ChatHandler(MTMDChatHandler):
    fallback = "vicuna"


class Qwen25VLChatHandler(MTMDChatHandler):
    fallback = "chatml"


class Llama3VisionAlphaChatHandler(MTMDChatHandler):
    fallback = "llama-3"


Llava16ChatHandler = Llava15ChatHandler
MiniCPMv26ChatHandler = NanoLlavaChatHandler = Qwen25VLChatHandler
Gemma4ChatHandler = MoondreamChatHandler = ObsidianChatHandler = MTMDChatHandler


def default_name(metadata: Mapping[str, Any]) -> str:
    return OWN if "tokenizer.chat_template" in metadata else "llama-2"


def format_of(name: str | None, handler: object, metadata: Mapping[str, Any]) -> Format:
    if isinstance(handler, Jinja2ChatFormatter):
        stops = [handler.eos_token], handler.stop_token_ids
        return Format(handler.template, *stops, handler.add_generation_prompt)
    if isinstance(handler, MTMDChatHandler):
        name = OWN if default_name(metadata) == OWN else handler.fallback or OWN
    elif not (handler is None or callable(handler)):
        raise checks.invalid(
            "chat_handler", "a handler of llama_chat_format, or a function", handler
        )
    if (name := name or default_name(metadata)) == OWN:
        return Format(None)
    if name.startswith("chat_template.") and (template := metadata.get(f"tokenizer.{name}")):
        return Format(template)
    if name not in _FORMATS:
        raise UnsupportedError(
            f"chat_format={name!r} is not supported: leave it out for the model's own template, "
            f"or pass one of {', '.join(_FORMATS)}"
        )
    return _FORMATS[name]
