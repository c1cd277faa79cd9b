"""Prompts and messages. In JavaScript they name media by path, so this opens those files."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

from pyllama._base import checks
from pyllama.chat.prompt import Raw
from pyllama.compat.option import Given, Keywords, local_path, refusal
from pyllama.core.media.audio import Audio
from pyllama.core.media.image import Image
from pyllama.core.media.media import Media
from pyllama.errors import InvalidArgumentError

_MARKER = "<__media__>"
_MEDIA_PARTS: dict[str, type[Image | Audio]] = {
    "image_url": Image,
    "audio_url": Audio,
    "input_audio": Audio,
}


def prompt(value: Any, given: Given) -> Keywords:
    text, paths = checks.text("prompt", given.get("prompt", "")), given.get("media_paths", [])
    paths = [paths] if isinstance(paths, str) else checks.items("media_paths", paths)
    if "messages" in given:
        if text or paths:
            raise InvalidArgumentError("prompt and media_paths cannot be used with messages")
        return {}
    if not paths:
        return {"prompt": Raw(text)}
    first, *rest = (text if _MARKER in text else text + _MARKER * len(paths)).split(_MARKER)
    if len(rest) != len(paths):
        raise InvalidArgumentError(
            f"prompt has {len(rest)} of {_MARKER}, and there are {len(paths)} media_paths"
        )
    parts: list[str | Media] = [Raw(first)]
    for index, (path, following) in enumerate(zip(paths, rest, strict=True)):
        parts += [_either_medium(f"media_paths[{index}]", path), Raw(following)]
    return {"prompt": parts}


def messages(value: Any, given: Given) -> Keywords:
    listed = checks.items("messages", value, "a list of message dicts")
    result = [_message(f"messages[{index}]", message) for index, message in enumerate(listed)]
    prefill = given.get("prefill_text")
    if prefill and result and result[-1].get("role") != "assistant":
        result.append({"role": "assistant", "content": prefill})
    return {"messages": result}


def prefill_text(value: Any, given: Given) -> Keywords:
    if checks.text("prefill_text", value) and "messages" not in given:
        raise refusal("prefill_text", "it needs messages. A prompt can simply end with the text")
    return {"continue_final_message": True} if value else {}


def _message(name: str, message: Any) -> Keywords:
    if not isinstance(message, Mapping):
        raise checks.invalid(name, "a dict with a role and content", message)
    result = {key: value for key, value in message.items() if key != "id"}
    if isinstance(parts := result.get("content"), list):
        result["content"] = [_part(f"{name}.content[{i}]", part) for i, part in enumerate(parts)]
    elif parts is None and not result.get("tool_calls"):
        result["content"] = ""
    return result


def _part(name: str, part: Any) -> Any:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if not (isinstance(kind, str) and kind in _MEDIA_PARTS):
        return part
    inner = part.get(kind)
    if not isinstance(inner, Mapping) or inner.get("url") is None:
        return part
    source = _source(f"{name}.{kind}.url", inner["url"])
    try:
        return _MEDIA_PARTS[kind](source)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None


def _either_medium(name: str, url: Any) -> Media:
    source = _source(name, url)
    with contextlib.suppress(InvalidArgumentError):
        return Audio(source)
    try:
        return Image(source)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name} is not audio, and {error}") from None


def _source(name: str, url: Any) -> Any:
    if not (isinstance(url, str) and url.startswith("data:")):
        return local_path(name, url)
    try:
        return base64.b64decode("".join(url.partition(";base64,")[2].split()), validate=True)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} is not base64: {error}") from None
