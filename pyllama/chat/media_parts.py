"""Images and audio in messages: OpenAI's parts with inline data, and their places in a prompt."""

import base64
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pyllama._base import checks
from pyllama.core.media.audio import Audio, to_wav
from pyllama.core.media.image import Image, to_png
from pyllama.core.media.media import Media
from pyllama.core.media.projector import Modalities
from pyllama.errors import InvalidArgumentError, UnsupportedError

_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)


class Inline(NamedTuple):
    label: str
    text: str
    start: int
    is_image: bool

    def decode(self) -> Media:
        try:
            data = base64.b64decode("".join(self.text[self.start :].split()), validate=True)
            return Image(data) if self.is_image else Audio(data)
        except ValueError as error:
            raise InvalidArgumentError(f"{self.label}: {error}") from None


def from_part(name: str, part: Mapping[str, Any]) -> Inline:
    kind = part["type"]
    if kind not in ("image_url", "input_audio"):
        raise UnsupportedError(
            f"{name} is of type {kind!r}, and the types are text, image_url and input_audio"
        )
    field, inner = "url" if kind == "image_url" else "data", part.get(kind)
    label = f"{name}.{kind}.{field}"
    text = checks.text(label, inner.get(field) if isinstance(inner, Mapping) else inner)
    prefix = _DATA_URL.match(text)
    if kind == "image_url" and not prefix:
        raise UnsupportedError(f"{label} must be a base64 data: URL, since pyllama fetches none")
    return Inline(label, text, prefix.end() if prefix else 0, kind == "image_url")


def to_part(media: Any) -> dict[str, Any]:
    """Without loss, so that it is the same media when it is read again."""
    if isinstance(media, Image):
        url = f"data:image/png;base64,{base64.b64encode(to_png(media)).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    data = base64.b64encode(to_wav(media)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def why_unseen(media: Media, modalities: Modalities) -> str | None:
    """What a model is told in place of a tool's image or sound that it cannot take."""
    if modalities.vision if isinstance(media, Image) else modalities.audio:
        return None
    return f"Error: you cannot be shown the {type(media).__name__.lower()} in this result."


class Placeholders:
    """A template is shown a random word for each, which no user's text can have guessed."""

    def __init__(self, messages: Sequence[Mapping[str, Any]]) -> None:
        self._media: dict[str, Media] = {}
        self.messages = [
            {**message, "content": [self._marked(part) for part in message["content"]]}
            if isinstance(message["content"], list)
            else message
            for message in messages
        ]

    def __bool__(self) -> bool:
        return bool(self._media)

    def split(self, pieces: Sequence[str]) -> list[list[str] | Media]:
        """The rendered pieces, in runs between the media."""
        runs: list[Any] = [[]]
        for piece in pieces:
            for text in re.split(f"({'|'.join(self._media)})", piece):
                if text in self._media:
                    runs += [self._media[text], []]
                elif text:
                    runs[-1].append(text)
        if len(runs) // 2 < len(self._media):
            raise UnsupportedError("this chat template leaves out a message's images or audio")
        return runs

    def _marked(self, part: Any) -> Any:
        if not isinstance(part, Media):
            return part
        self._media[word := f"media{secrets.token_hex(16)}"] = part
        return {"type": "media_marker", "text": word}
