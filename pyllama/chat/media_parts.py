"""Media in messages: OpenAI's parts with inline data, and their places in a prompt."""

import base64
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from pyllama._base import checks
from pyllama.core.media.audio import Audio, to_wav
from pyllama.core.media.image import Image, to_png
from pyllama.core.media.media import Media
from pyllama.core.media.projector import Modalities
from pyllama.core.media.video import MAX_FRAMES, RATES, Video
from pyllama.errors import InvalidArgumentError, UnsupportedError

_DATA_URL = re.compile(r"data:[^,]*;base64,", re.IGNORECASE)


class Inline(NamedTuple):
    """One file in base64, or a video's frames."""

    label: str
    files: Sequence[str]
    kind: type[Image | Audio]
    fps: float | None = None

    def decode(self, charge: Callable[[str, int], None]) -> Media:
        """`charge` is told the size of each file's content, and may refuse it."""
        decoded = []
        for text in self.files:
            try:
                start = prefix.end() if (prefix := _DATA_URL.match(text)) else 0
                data = base64.b64decode("".join(text[start:].split()), validate=True)
                decoded.append(self.kind(data))
            except ValueError as error:
                raise InvalidArgumentError(f"{self.label}: {error}") from None
            charge(self.label, size_of(decoded[-1]))
        return decoded[0] if self.fps is None else Video(cast(list[Image], decoded), fps=self.fps)


def from_part(name: str, part: Mapping[str, Any]) -> Inline:
    kind = part["type"]
    if kind == "video":
        frames = checks.items(label := f"{name}.video", part.get(kind), "a list of data: URLs")
        if not 0 < len(frames) <= MAX_FRAMES:
            raise InvalidArgumentError(f"{label} must have 1 to {MAX_FRAMES:,} frames")
        fps = RATES(f"{name}.fps", part.get("fps", 2))
        return Inline(label, [_data_url(label, frame) for frame in frames], Image, fps)
    if kind not in ("image_url", "input_audio"):
        raise UnsupportedError(
            f"{name} is of type {kind!r}, and the types are text, image_url, input_audio and video"
        )
    field, inner = "url" if kind == "image_url" else "data", part.get(kind)
    label, text = (
        f"{name}.{kind}.{field}",
        inner.get(field) if isinstance(inner, Mapping) else inner,
    )
    if kind == "image_url":
        return Inline(label, [_data_url(label, text)], Image)
    return Inline(label, [checks.text(label, text)], Audio)


def to_part(media: Any) -> dict[str, Any]:
    """Without loss, so that it is the same media when it is read again."""
    if isinstance(media, Image):
        return {"type": "image_url", "image_url": {"url": _to_url(media)}}
    if isinstance(media, Video):
        return {"type": "video", "video": list(map(_to_url, media.frames)), "fps": media.fps}
    data = base64.b64encode(to_wav(media)).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def size_of(media: Any) -> int:
    if isinstance(media, Video):
        return sum(map(size_of, media.frames))
    return int((media.pixels if isinstance(media, Image) else media.samples).nbytes)


def _data_url(label: str, given: object) -> str:
    if not _DATA_URL.match(text := checks.text(label, given)):
        raise UnsupportedError(f"{label} must be a base64 data: URL, since pyllama fetches none")
    return text


def _to_url(image: Image) -> str:
    return f"data:image/png;base64,{base64.b64encode(to_png(image)).decode()}"


def why_unseen(media: Media, modalities: Modalities) -> str | None:
    """What a model is told in place of a tool's image or sound that it cannot take."""
    if modalities.audio if isinstance(media, Audio) else modalities.vision:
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
